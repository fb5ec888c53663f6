"""The manual's code runs, prints what it shows, and covers every export."""

import inspect
import re
from pathlib import Path

import pytest
from processes import run_python

import linreg_flax as lf
from linreg_flax import plot
from linreg_flax.sklearn import LinearRegressor

ROOT = Path(__file__).parents[1]
PAGES = {
    page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
# A Python block, and the output that may follow it.
BLOCK = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.S)
# A block that opens with a comment like this one quotes that file.
QUOTE = re.compile(r"# (linreg_flax/\S+)\n(.*)", re.S)


def page_name(page):
    return page.name


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(p for p in PAGES if BLOCK.search(PAGES[p])), ids=page_name)
def test_code_blocks(page, tmp_path):
    """A page's blocks run as one script."""
    script = ""
    shown = ""
    for code, output in BLOCK.findall(PAGES[page]):
        if quote := QUOTE.match(code):
            source = (ROOT / quote[1]).read_text(encoding="utf-8")
            assert " ".join(quote[2].split()) in " ".join(source.split())
        elif "nnx" not in code:
            script = script + code
            shown = shown + output
    assert run_python("-c", script, working_directory=tmp_path).split() == shown.split()


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.parametrize("page", ["docs/composing.md", "docs/flax.md", "docs/layers.md"])
def test_the_nnx_block(page, tmp_path):
    """Apart, since NNX imports private parts of JAX and so lags behind its releases."""
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    blocks = (code for code, _ in BLOCK.findall(PAGES[ROOT / page]))
    setup, *others = (code for code in blocks if not QUOTE.match(code))
    (recipe,) = (code for code in others if "nnx" in code)
    run_python("-c", setup + recipe, working_directory=tmp_path)


@pytest.mark.parametrize("page", sorted(PAGES), ids=page_name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", PAGES[page])
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_export_is_documented():
    exports = {name: getattr(lf, name) for name in lf.__all__} | {
        "LinearRegressor": LinearRegressor
    }
    for name, function in inspect.getmembers(plot, inspect.isfunction):
        if function.__module__ == plot.__name__ and not name.startswith("_"):
            exports[name] = function
    for name, export in exports.items():
        assert export.__doc__ and not export.__doc__.startswith(f"{name}("), name
        assert re.search(rf"`(\w+\.)?{name}[(`.]", PAGES[ROOT / "docs/api.md"]), name
