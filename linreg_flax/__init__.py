"""Linear regression for JAX, on Flax and Optax."""

from linreg_flax._src.datasets import make_regression
from linreg_flax._src.export import register_for_export
from linreg_flax._src.inference.influence import compute_leverage, predict_leave_one_out
from linreg_flax._src.inference.summarize import summarize
from linreg_flax._src.inference.summary import Summary
from linreg_flax._src.inputs.training_loop import (
    Batch,
    create_train_state,
    inverse_time_decay,
    make_optimizer,
    train_epoch,
    train_step,
)
from linreg_flax._src.metrics import mse, r2_score, rmse
from linreg_flax._src.migrations import register_migrations
from linreg_flax._src.online.posterior import Posterior
from linreg_flax._src.online.rolling import fit_rolling
from linreg_flax._src.online.sufficient_stats import SufficientStats, sufficient_stats
from linreg_flax._src.polynomial import polynomial_features, polynomial_names
from linreg_flax._src.result import Fit
from linreg_flax._src.runtime.compute_dtype import use_compute_dtype
from linreg_flax._src.runtime.status import ConvergenceWarning, Status
from linreg_flax._src.solvers.closed_form import fit_closed_form
from linreg_flax._src.solvers.lasso.cv import LassoCV, fit_lasso_cv
from linreg_flax._src.solvers.lasso.fit import fit_lasso
from linreg_flax._src.solvers.ridge_cv import RidgeCV, fit_ridge_cv
from linreg_flax._src.solvers.sgd.batches import make_batches
from linreg_flax._src.solvers.sgd.fit import fit_sgd
from linreg_flax._src.standardizer import Standardizer
from linreg_flax.layers import LinearProbe, RidgeHead
from linreg_flax.model import LinearRegression

__all__ = [
    "Batch",
    "ConvergenceWarning",
    "Fit",
    "LassoCV",
    "LinearProbe",
    "LinearRegression",
    "Posterior",
    "RidgeCV",
    "RidgeHead",
    "Standardizer",
    "Status",
    "SufficientStats",
    "Summary",
    "compute_leverage",
    "create_train_state",
    "fit_closed_form",
    "fit_lasso",
    "fit_lasso_cv",
    "fit_ridge_cv",
    "fit_rolling",
    "fit_sgd",
    "inverse_time_decay",
    "make_batches",
    "make_optimizer",
    "make_regression",
    "mse",
    "polynomial_features",
    "polynomial_names",
    "predict_leave_one_out",
    "r2_score",
    "rmse",
    "sufficient_stats",
    "summarize",
    "train_epoch",
    "train_step",
    "use_compute_dtype",
]

register_for_export()
register_migrations(globals())
