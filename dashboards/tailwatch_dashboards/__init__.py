"""Grafana dashboards as code, and their provisioner."""
