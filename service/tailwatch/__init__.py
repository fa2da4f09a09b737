"""Tailwatch finds the port, rank or rollout that slows GPU training jobs."""
