"""History from the query API of Prometheus, VictoriaMetrics, Thanos or Mimir."""
