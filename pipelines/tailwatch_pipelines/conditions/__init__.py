"""Conditions on ports and GPUs, whether or not a job suffers: one module a kind, listed in `registry`."""
