"""Check an installed copy that has none of the extras."""

from importlib import resources, util

import linreg_flax as lf

assert "site-packages" in lf.__file__
assert resources.files(lf).joinpath("py.typed").is_file()
assert not any(util.find_spec(extra) for extra in ("sklearn", "pandas", "polars"))
for solve in (lf.fit_closed_form, lf.fit_sgd):
    equation = solve([[0], [1], [2], [3]], [1, 3, 5, 7]).equation()
    assert equation == "y = 1.00 + 2.00*x1", equation
    print(f"{solve.__name__}: {equation}")
