"""The types of public arguments. Aliases are evaluated on demand, so they import nothing."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike
lazy from narwhals.typing import IntoDataFrame, IntoSeries

# Numbers: a scalar, a JAX or NumPy array, nested lists, or a pandas or Polars frame or series.
type ArrayOrFrame = ArrayLike | Sequence[Any] | IntoDataFrame | IntoSeries
# One label for each row. Traced labels must be integer ids from 0.
type RowLabels = jax.Array | np.ndarray | Sequence[Hashable] | IntoSeries
