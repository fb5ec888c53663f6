"""Where the examples put their pictures."""

from pathlib import Path


def save_figure(figure, name):
    """Write plots/<name>.png under the working directory."""
    path = Path("plots", f"{name}.png")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=110)
    print(f"saved {path}")
