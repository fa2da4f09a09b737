"""Beyond one machine: workers write Parquet to a shared folder or bucket, and one service follows and keeps it."""
