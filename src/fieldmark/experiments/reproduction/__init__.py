"""The parts of `reproduce`. The plans themselves are the TOML files in `experiments/plans`."""
