"""`tailwatch ship`. It runs beside training jobs, so nothing here imports the decoders, polars or DuckDB."""
