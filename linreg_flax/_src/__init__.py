"""The implementation. Only the names that `linreg_flax` exports are public."""
