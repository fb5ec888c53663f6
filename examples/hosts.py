"""One fit across several hosts. Start this on each, with the same address and its own number."""

import argparse

import jax
import numpy as np

import linreg_flax as lf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("address", help="host:port of process 0, which listens there")
parser.add_argument("processes", type=int)
parser.add_argument("number", type=int, help="of this process, from 0")
options = parser.parse_args()
jax.distributed.initialize(
    options.address, options.processes, options.number, coordinator_bind_address=options.address
)

# Each process loads only its own rows. All must have equally many: pad with rows of weight 0.
rng = np.random.default_rng(options.number)
own_X = rng.normal(size=(10_000 * jax.local_device_count(), 2)).astype(np.float32)
own_y = own_X @ np.float32([2, -3]) + 5

by_rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), jax.P("rows"))
X, y = (jax.make_array_from_process_local_data(by_rows, own) for own in (own_X, own_y))
print(lf.fit_closed_form(X, y).equation())
jax.distributed.shutdown()
