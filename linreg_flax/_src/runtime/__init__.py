"""What depends on XLA or a device: the compute dtype, sharding, control flow and reductions."""
