"""Numbers, equations and tables as text."""

from collections.abc import Sequence

import numpy as np

from linreg_flax._src.inputs.labels import Labels


def get_feature_names(labels: Labels, d: int, given: Sequence[str] | None = None) -> list[str]:
    """The given names, else the data frame's, else x1, x2, ..."""
    if given is None:
        return list(labels.features or (f"x{j + 1}" for j in range(d)))
    if isinstance(given, str) or len(given) != d:
        raise ValueError(f"names must list one name for each of the {d} features: got {given!r}.")
    return [str(name) for name in given]


def get_target_names(labels: Labels, k: int) -> list[str]:
    return list(labels.targets or (["y"] if k == 1 else (f"y{j + 1}" for j in range(k))))


def format_significant(value: float, digits: int) -> str:
    """`value` to significant digits, with an exponent only when it is very large or small.

    >>> [format_significant(value, 3) for value in (5, 0.00104, 12345, 2e-7)]
    ['5.00', '0.00104', '12300', '2.00e-07']
    """
    scientific = f"{value:.{digits - 1}e}"
    if not np.isfinite(value):
        return scientific
    exponent = int(scientific.partition("e")[2])
    if not -5 < exponent < 7:
        return scientific
    return f"{float(scientific):.{max(digits - 1 - exponent, 0)}f}"


def format_probability(value: np.floating) -> str:
    """A p value, or a bound on one that its type cannot hold.

    >>> format_probability(np.float32(0)), format_probability(np.float32(0.25))
    ('<1e-37', '0.2500')
    """
    least = 10.0 ** -np.floor(-np.log10(np.finfo(value.dtype).tiny))
    return f"<{least:.0e}" if value < least else format_significant(float(value), 4)


def format_equation(
    target: str, intercept: float | None, coef: Sequence[float], names: Sequence[str], digits: int
) -> str:
    terms = [] if intercept is None else [(intercept, "")]
    for value, name in zip(coef, names, strict=True):
        terms.append((value, f"*[{name}]" if name[:1].isdigit() else f"*{name}"))
    parts = [
        f"{'-' if v < 0 else '+'} {format_significant(abs(v), digits)}{tail}" for v, tail in terms
    ]
    first = parts[0].replace(" ", "", 1).removeprefix("+")
    return " ".join([target, "=", first, *parts[1:]])


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns: the first to the left, the rest to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    )
