"""Audit, bottleneck, acceptance and coverage reports."""
