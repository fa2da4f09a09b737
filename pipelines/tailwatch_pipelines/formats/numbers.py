"""Numbers as people and spreadsheets write them: decimal commas, thousands marks, units, words for "missing"."""

from collections.abc import Iterable

import polars as pl

from tailwatch_pipelines.formats.options import DecimalMark, how_to_set
from tailwatch_pipelines.formats.times import AmbiguousError

MISSING_WORDS = ("", "-", "--", "n/a", "na", "#n/a", "[n/a]", "nan", "null", "none", "<na>", "\\n")
_TRUTH_WORDS = {"true": "1", "yes": "1", "up": "1", "false": "0", "no": "0", "down": "0"}
# A column's name ends in its unit, which a cell may repeat.
_UNITS = {
    "us": "us|μs",
    "bytes": "b|bytes",
    "gbps": "g|gbps|gb/s|gbit/s",
    "w": "w",
    "mhz": "mhz",
    "dbm": "dbm",
    "c": "°?c",
}
_EXACT_IN_A_FLOAT = 2**53
_EITHER_WAY = r"^[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}$"


def _spelling(decimal: str, thousands: str) -> str:
    grouped = rf"[1-9][0-9]{{0,2}}(?:(?:[{thousands}][0-9]{{2}})*(?:[{thousands}' \u2019][0-9]{{3}})+)"
    return rf"^[+-]?(?:{grouped}|[0-9]*)(?:[{decimal}][0-9]*)?(?:e[+-]?[0-9]+)?%?$"


_WITH_POINT, _WITH_COMMA = _spelling(".", ","), _spelling(",", ".")


def parse_numbers(
    cells: pl.DataFrame, types: dict[str, pl.DataType], decimal: DecimalMark = "auto"
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Read the columns named in `types`. Also gives, for each column that has any, a mask of its unreadable cells.

    The decimal mark is settled once for all the columns. Raises AmbiguousError where nothing settles it.
    """
    read = cells.select(_cast(name, cells.schema[name], dtype) for name, dtype in types.items())
    troubled = [name for name in types if read[name].null_count() > cells[name].null_count()]
    if not troubled and decimal != "comma":
        return read, pl.DataFrame()
    texts = {
        name: _tidy(cells[name]) for name in types if name in troubled or _may_hold_marks(cells[name], types[name])
    }
    typed = [name for name in texts if cells.schema[name] != pl.String]
    if decimal == "auto":
        decimal = _decimal_mark(text for name, text in texts.items() if name not in typed)
    reread = [_read(text, types[name], "point" if name in typed else decimal) for name, text in texts.items()]
    unreadable = [column.is_null() & texts[column.name].is_not_null() for column in reread]
    return read.with_columns(reread), pl.DataFrame([mask for mask in unreadable if mask.any()])


def _may_hold_marks(column: pl.Series, dtype: pl.DataType) -> bool:
    return column.dtype == pl.String and dtype.is_float()


def _cast(name: str, source: pl.DataType, target: pl.DataType) -> pl.Expr:
    """Convert plainly written cells, and leave the others null."""
    cell = pl.col(name)
    if target == pl.Boolean:
        return cell if source == pl.Boolean else pl.repeat(None, pl.len(), dtype=target).alias(name)
    if target.is_float():
        number = cell.cast(target, strict=False)
        return pl.when(number.is_finite()).then(number)
    if source.is_float() or source.is_decimal():
        return pl.when(cell == cell.floor()).then(cell.cast(target, strict=False))
    return cell.cast(target, strict=False)


def _tidy(column: pl.Series) -> pl.Series:
    text = column.cast(pl.String).str.normalize("NFKC").str.strip_chars().str.to_lowercase()
    text = text.set(text.is_in(MISSING_WORDS).fill_null(False), None).str.replace("\N{MINUS SIGN}", "-", literal=True)
    if unit := _UNITS.get(column.name.rpartition("_")[2]):
        text = text.str.replace(rf"([0-9]) ?(?:{unit})$", "$1")
    return text.str.replace(" %$", "%")


def _decimal_mark(texts: Iterable[pl.Series]) -> DecimalMark:
    """The mark that most cells with only one reading use, or "auto" where none has."""
    points = commas = 0
    for text in texts:
        with_point, with_comma = text.str.contains(_WITH_POINT), text.str.contains(_WITH_COMMA)
        points += int((with_point & ~with_comma).sum())
        commas += int((with_comma & ~with_point).sum())
    if points == commas == 0:
        return "auto"
    return "comma" if commas > points else "point"


def _read(text: pl.Series, dtype: pl.DataType, decimal: DecimalMark) -> pl.Series:
    if dtype == pl.Boolean or text.name == "link_up":
        text = text.replace(_TRUTH_WORDS)
    if decimal == "auto":
        _refuse_doubt(text, dtype)
    cell = pl.col(text.name)
    if decimal == "comma":
        plain = pl.when(cell.str.contains(_WITH_COMMA)).then(
            cell.str.replace_all(r"[.' \u2019]", "").str.replace(",", ".")
        )
    else:
        plain = pl.when(cell.str.contains(_WITH_POINT)).then(cell.str.replace_all(r"[,' \u2019]", ""))
    return text.to_frame().select(plain).select(_convert(cell, dtype).alias(text.name)).to_series()


def _refuse_doubt(text: pl.Series, dtype: pl.DataType) -> None:
    """A point is a decimal point and a whole number has no decimals, unless something says otherwise."""
    doubtful = text.filter(text.str.contains(_EITHER_WAY) & text.str.contains("," if dtype.is_float() else r"\."))
    if len(doubtful):
        fix = how_to_set("decimal", "point or comma")
        raise AmbiguousError(doubtful[0], f"is ambiguous: the mark may set off decimals or thousands; {fix}")


def _convert(plain: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    real = plain.cast(pl.Float64, strict=False)
    if dtype.is_float():
        number = real.fill_null(plain.str.extract("^(.+)%$").cast(pl.Float64, strict=False) / 100)
        return pl.when(number.is_finite()).then(number)
    if dtype == pl.Boolean:
        return pl.when(real.is_in([0.0, 1.0])).then(real == 1)
    exact = plain.str.replace(r"\.0*$", "").cast(dtype, strict=False)
    whole = plain.str.contains("e") & (real == real.floor()) & (real.abs() <= _EXACT_IN_A_FLOAT)
    return exact.fill_null(pl.when(whole).then(real.cast(dtype, strict=False)))
