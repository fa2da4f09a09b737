"""Names for lines and rows."""

import polars as pl

from tailwatch_pipelines.wording import size_text


def size_label(size_bytes: int | None) -> str:
    return size_text(size_bytes, exact=True) or "no size"


def labelled(rows: pl.DataFrame, keys: tuple[str, ...]) -> pl.DataFrame:
    """Add `series`, made of the keys."""
    if not keys:
        return rows.with_columns(series=pl.lit("all"))
    sizes = {size: size_label(size) for size in rows["bytes"].unique()} if "bytes" in keys else {}
    parts = [pl.col(key).replace_strict(sizes, return_dtype=pl.String) if key == "bytes" else key for key in keys]
    return rows.with_columns(series=pl.concat_str(parts, separator=" ", ignore_nulls=True))
