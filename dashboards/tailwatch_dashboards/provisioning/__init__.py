"""Installs the data source, the folder and the dashboards: through Grafana's API, or as its provisioning files."""
