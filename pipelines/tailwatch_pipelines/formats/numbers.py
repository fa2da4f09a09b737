"""Numbers as people and spreadsheets write them: decimal commas, thousands marks, units, words for "missing"."""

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
        decimal = _decimal_mark({name: text for name, text in texts.items() if name not in typed}, types)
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
    # Accounting formats write a negative number as (2.5) or 2.5-.
    return text.str.replace(" %$", "%").str.replace(r"^\(([0-9.,]+)\)$|^([0-9.,]+)-$", "-${1}${2}")


def _decimal_mark(texts: dict[str, pl.Series], types: dict[str, pl.DataType]) -> DecimalMark:
    """The decimal mark that most of the unambiguous cells use."""
    points = commas = 0
    points_group = False
    for text in texts.values():
        with_point, with_comma = text.str.contains(_WITH_POINT), text.str.contains(_WITH_COMMA)
        points += int((with_point & ~with_comma).sum())
        commas += int((with_comma & ~with_point).sum())
        points_group |= (with_comma & ~with_point & text.str.contains(".", literal=True)).any()
    for name, text in texts.items():
        is_real = types[name].is_float()
        if is_real and commas > points and not points_group:
            # One stray "1,5" must not turn every 30.975 into thirty thousand.
            _refuse_doubt(text, ".")
        elif is_real and points == commas == 0:
            _refuse_doubt(text, ",")
        elif points == commas == 0 and not text.str.contains("^[0-9]{4}").any():
            _refuse_doubt(text, ".")
    return "comma" if commas > points else "point"


def _refuse_doubt(text: pl.Series, mark: str) -> None:
    doubtful = text.filter(text.str.contains(rf"^[+-]?[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}$"))
    if len(doubtful):
        fix = how_to_set("decimal", "point or comma")
        raise AmbiguousError(doubtful[0], f"is ambiguous: the mark may set off decimals or thousands; {fix}")


def _read(text: pl.Series, dtype: pl.DataType, decimal: DecimalMark) -> pl.Series:
    if dtype == pl.Boolean or text.name == "link_up":
        text = text.replace(_TRUTH_WORDS)
    cell = pl.col(text.name)
    spelling, thousands = (_WITH_COMMA, ".") if decimal == "comma" else (_WITH_POINT, ",")
    plain = pl.when(cell.str.contains(spelling)).then(
        cell.str.replace_all(rf"[{thousands}' \u2019]", "").str.replace(",", ".")
    )
    return text.to_frame().select(plain).select(_convert(cell, dtype).alias(text.name)).to_series()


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
