"""A tqdm bar that compiled code advances."""

from typing import Any

import jax
from jax import lax
from jaxtyping import Array, Bool, Float, Int
lazy from tqdm.auto import tqdm

from linreg_flax._src.runtime.dataset import Dataset

_bars: dict[int, Any] = {}  # By the most epochs of the run. It may span several compiled calls.


def show_progress(
    epochs: Int[Array, ""],
    max_epochs: int,
    loss: Float[Array, ""],
    is_active: Bool[Array, ""],
    dataset: Dataset,
) -> None:
    def update_bar(device_index: Any, epochs: Any, loss: Any, is_active: Any) -> None:
        if device_index != 0:
            return
        # Under `vmap` each element calls, and all share the first one's bar.
        if epochs == 1 and (
            max_epochs not in _bars or _bars[max_epochs].disable or _bars[max_epochs].n > 1
        ):
            _bars[max_epochs] = tqdm(total=max_epochs, desc="fit_sgd", unit="epoch")
        bar = _bars[max_epochs]
        bar.set_postfix(loss=f"{float(loss):.6g}", refresh=False)
        bar.update(int(epochs) - bar.n)
        if not is_active:
            bar.total = bar.n  # Stopping early completes the bar.
            bar.close()

    # Under a `shard_map` every device calls. JAX can order callbacks on a single device only, but
    # a loop's come in order anyway.
    axes = jax.sharding.get_abstract_mesh().manual_axes
    jax.debug.callback(
        update_bar, lax.axis_index(axes) if axes else dataset.device_index, epochs, loss, is_active
    )
