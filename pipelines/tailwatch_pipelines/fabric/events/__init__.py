"""Conditions on ports and GPUs, whether or not a job suffers."""
