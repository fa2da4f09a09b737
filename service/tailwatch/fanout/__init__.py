"""Runs the analyses' pure functions on a Ray cluster."""
