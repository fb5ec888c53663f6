"""Predict California house prices from raw columns, in float32, with both solvers."""

import argparse

import matplotlib.pyplot as plt
import pandas as pd
from saving import save_figure
from sklearn.model_selection import train_test_split

import linreg_flax as lf
from linreg_flax import plot

TARGET = "median_house_value"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv", help="such as california_housing_train.csv")
try:
    houses = pd.read_csv(parser.parse_args().csv)
    if missing := sorted({TARGET, "longitude", "latitude"} - set(houses)):
        raise ValueError(
            f"the file lacks the columns {missing}: its first line gives {list(houses)}. "
            "It must be comma-separated, with the column names first."
        )
    X = houses.drop(columns=TARGET)
    y = houses[TARGET]
    lf.sufficient_stats(X, y)  # Before the split, so that a bad cell is named by its own row.
except (OSError, TypeError, ValueError) as error:
    parser.error(str(error))

X_train, X_new, y_train, y_new = train_test_split(X, y, random_state=42)

exact = lf.fit_closed_form(X_train, y_train)
descent = lf.fit_sgd(X_train, y_train)
for name, fit in (("closed form", exact), ("SGD", descent)):
    guess = fit.predict(X_new)
    rmse = lf.rmse(y_new, guess)
    r2 = lf.r2_score(y_new, guess)
    print(f"{name:>11}: validation RMSE {rmse:,.2f}, R² {r2:.6f}")
print(lf.summarize(X_train, y_train, cov="HC3"))

figure, ((on_map, heat), (first, loss)) = plt.subplots(2, 2, figsize=(13, 10), layout="constrained")
dots = on_map.scatter(houses["longitude"], houses["latitude"], c=y, s=4, linewidths=0)
on_map.set(title="Prices", xlabel="longitude", ylabel="latitude", aspect=1.25)
figure.colorbar(dots, label=TARGET)

figure.colorbar(heat.imshow(houses.corr(), cmap="RdBu_r", vmin=-1, vmax=1))
places = range(houses.shape[1])
heat.set_xticks(places, houses.columns, rotation=45, ha="right", parse_math=False)
heat.set_yticks(places, houses.columns, parse_math=False)
heat.set_title("Correlations")

first.plot(y_new[:50].to_numpy(), "o-", label="actual")
first.plot(exact.predict(X_new[:50]), "s--", label="predicted")
first.set(title="The first 50 validation rows", xlabel="row", ylabel=TARGET)
first.legend()
plot.loss_history(descent, ax=loss).set_title("Gradient descent")
save_figure(figure, "california")
save_figure(plot.residual_diagnostics(exact, X_new, y_new)[0].figure, "california_residuals")
