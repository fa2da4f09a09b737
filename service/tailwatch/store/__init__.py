"""The store: DuckDB for recent rows and results, sealed Parquet for older rows."""
