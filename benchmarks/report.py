"""Write the benchmark's table and chart into the docs."""

import json
import re
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parents[1] / "docs"
RESULTS = Path(__file__).with_name("results.json")
HEADLINE = [
    ("fit_closed_form", "1M × 20"),
    ("fit_closed_form", "200k × 1000"),
    ("wide data", "200 × 100k"),
    ("one call, NumPy float64", "100 × 3"),
    ("vmap of 10,000 fits", "200 × 5"),
    ("gradient of 32 ridge heads", "50 × 32"),
    ("first call under jit", "1000 × 8"),
    ("fit_ridge_cv, 2,000 targets", "10k × 500"),
    ("fit_lasso_cv, 100 penalties", "200k × 100"),
    ("fits of 10,000 groups", "1M × 5"),
    ("fit_rolling, window 252", "200k × 5"),
    ("fit_sgd at its defaults", "100k × 20"),
]


def compute_ratio(record):
    return record["peer_ms"] / record["ours_ms"]


def format_number(value):
    return np.format_float_positional(value, 2 if value < 100 else 3, fractional=False, trim="-")


def format_line(r):
    return (
        f"{r['feature']:30} {r['size']:13} {r['ours_ms']:8.2f} ms (first {r['first_s']:.1f} s)  "
        f"{compute_ratio(r):6.2f}× {r['peer']}{'' if r['peer_is_right'] else ', which is wrong'}"
    )


def format_markdown(rows):
    rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def replace_section(page, name, text):
    """Rewrite what stands between a page's two `<!-- name -->` marks."""
    mark = f"<!-- {name} -->"
    content = (DOCS / page).read_text(encoding="utf-8")
    content = re.sub(f"{mark}.*?{mark}", lambda _: f"{mark}\n{text}\n{mark}", content, flags=re.S)
    (DOCS / page).write_text(content, encoding="utf-8")


def load_results():
    return json.loads(RESULTS.read_text(encoding="utf-8"))


def save_results(records):
    """Rewrite the page's two tables and its chart."""
    RESULTS.write_text(json.dumps(records, separators=(",", ":")) + "\n", encoding="utf-8")

    def format_table(records):
        rows = [["Work", "Size", "Ours (ms)", "Against", "Ratio"]]
        last = None
        for r in records:
            case = [r["feature"], r["size"], format_number(r["ours_ms"])]
            peer = r["peer"] + " †" * (not r["peer_is_right"])
            rows.append(
                [
                    *(["", "", ""] if case == last else case),
                    peer,
                    f"{format_number(compute_ratio(r))}×",
                ]
            )
            last = case
        return format_markdown(rows)

    def against_the_fastest(work):
        return min((r for r in records if (r["feature"], r["size"]) == work), key=compute_ratio)

    headline = list(map(against_the_fastest, HEADLINE))
    replace_section("benchmarks.md", "headline", format_table(headline))
    replace_section(
        "benchmarks.md", "others", format_table(r for r in records if r not in headline)
    )
    draw_chart([r for r in records if r["group"] == "solver"], jax.__version__)


def draw_chart(records, version):
    sizes = list(dict.fromkeys(r["size"] for r in records))
    fig, axes = plt.subplots(1, len(sizes), figsize=(11, 2.8), sharey=True, layout="constrained")
    for ax, size in zip(axes, sizes, strict=True):
        peers = [r for r in records if r["size"] == size]
        times = [peers[0]["ours_ms"], *(r["peer_ms"] for r in peers)]
        names = ["linreg_flax", *(r["peer"] for r in peers)]
        bars = ax.barh(names, times, color=["tab:orange"] + ["0.7"] * len(peers))
        ax.bar_label(bars, map(format_number, times), padding=2)
        ax.set(title=size, xticks=[], xlim=(0, 1.25 * max(times)))
        ax.spines[["top", "right", "bottom"]].set_visible(False)
    axes[0].invert_yaxis()
    fig.suptitle(f"Milliseconds for one float32 fit (jax {version}; shorter is better)")
    fig.savefig(DOCS / "benchmarks.png", dpi=100)
