"""The queries behind the dashboards. Each takes a time range and gives a frame of bounded size."""
