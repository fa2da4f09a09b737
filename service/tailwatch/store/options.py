"""How long and how much the store keeps."""

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from tailwatch_pipelines.options import Options


class StoreOptions(Options):
    raw_days: PositiveFloat = 14
    """Days that samples and rejected input are kept after they arrive. Two weeks cover an incident's review."""
    results_days: PositiveFloat = 400
    """Days that rollups, incidents, verdicts and alerts are kept: enough to compare with last year."""
    max_disk_gb: PositiveFloat = 200
    """The disk budget. Past it, the samples that arrived first are dropped before their time."""
    min_free_mb: NonNegativeInt = 512
    """With less free disk, input is pushed back. It leaves DuckDB room to finish a checkpoint."""
    memory_mb: PositiveInt = 1024
    """DuckDB's cache and working memory. Its own default, 80% of the machine, would starve the analyses."""
    max_series: PositiveInt = 2_000_000
    """Distinct ports and hosts. Rows of further ones are rejected; 100,000 GPUs have about 700,000."""
