"""One of the two processes of `test_two_processes`. It makes only its own rows."""

import json
import sys

import jax
import numpy as np
from reference import make_problem

import linreg_flax as lf


def main(address, rank):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    rows = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
    local_X, local_y = make_problem(rank, 500)
    X, y = (jax.make_array_from_process_local_data(rows, part) for part in (local_X, local_y))
    fits = {"closed form": lf.fit_closed_form(X, y), "sgd": lf.fit_sgd(X, y, batch_size=200)}
    report = {
        "coef": {name: np.asarray(fit.coef).tolist() for name, fit in fits.items()},
        "prediction": float(fits["closed form"].predict(X).addressable_shards[0].data[0]),
    }
    local_X = local_X.copy()
    local_X[7, 1] = np.nan if rank == 1 else 0
    try:
        lf.fit_closed_form(jax.make_array_from_process_local_data(rows, local_X), y)
    except ValueError as error:
        report["error"] = str(error)
    jax.distributed.shutdown()
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
