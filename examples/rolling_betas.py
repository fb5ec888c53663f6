"""Follow a stock's betas on two factors through a change of regime, and past one bad price."""

import matplotlib.pyplot as plt
import numpy as np
from saving import save_figure

import linreg_flax as lf

DAYS = 2000
CHANGE = 1000
WINDOW = 126

rng = np.random.default_rng(0)
factors = rng.normal(scale=0.01, size=(DAYS, 2))
betas = np.where(np.arange(DAYS)[:, None] < CHANGE, [0.8, 0.3], [1.5, -0.4])
returns = (factors * betas).sum(1) + rng.normal(scale=0.004, size=DAYS)
returns[400] = np.nan  # Only the windows that hold this day fail.

rolling = lf.fit_rolling(factors, returns, WINDOW)
expanding = lf.fit_rolling(factors, returns, None, weights=np.isfinite(returns), min_rows=WINDOW)

for day in (CHANGE - 1, DAYS - 1):
    print(
        "day {}: rolling {:.2f}, {:.2f}; expanding {:.2f}, {:.2f}".format(
            day, *rolling.coef[day], *expanding.coef[day]
        )
    )

figure, axes = plt.subplots(2, figsize=(9, 5), sharex=True, layout="constrained")
for j, (name, ax) in enumerate(zip(("market", "value"), axes, strict=True)):
    ax.plot(betas[:, j], "k:", label="true")
    ax.plot(rolling.coef[:, j], label=f"last {WINDOW} days")
    ax.plot(expanding.coef[:, j], label="all days so far")
    ax.set_ylabel(f"{name} beta")
axes[0].legend()
axes[1].set_xlabel("day")
save_figure(figure, "rolling_betas")
