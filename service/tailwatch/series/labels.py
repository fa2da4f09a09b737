"""Names for lines and rows."""

import polars as pl

UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def size_label(size_bytes: int | None) -> str:
    """Exact, so that two sizes never share a name."""
    if size_bytes is None:
        return "no size"
    power = max(power for power in range(len(UNITS)) if power == 0 or (size_bytes and size_bytes % 1024**power == 0))
    return f"{size_bytes // 1024**power} {UNITS[power]}"


def labelled(rows: pl.DataFrame, keys: tuple[str, ...]) -> pl.DataFrame:
    """Add `series`, made of the keys."""
    if not keys:
        return rows.with_columns(series=pl.lit("all"))
    sizes = {size: size_label(size) for size in rows["bytes"].unique()} if "bytes" in keys else {}
    parts = [pl.col(key).replace_strict(sizes, return_dtype=pl.String) if key == "bytes" else key for key in keys]
    return rows.with_columns(series=pl.concat_str(parts, separator=" ", ignore_nulls=True))
