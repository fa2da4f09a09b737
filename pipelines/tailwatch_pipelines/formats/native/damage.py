"""Values that a spreadsheet has changed on its way to a file. They cannot be restored, only pointed out."""

import polars as pl

from tailwatch_pipelines.records import PORT_COUNTERS

# A spreadsheet treats a whole column alike, so its first rows tell.
_ROWS_LOOKED_AT = 200
_MONTH = "(?:Jan|Feb|Mar|Apr|Ma[iy]|Jun|Jul|Aug|Sep|O[ck]t|Nov|De[cz])"
_DAMAGE = (
    (("time", "start", "end", *PORT_COUNTERS), r"^\d(?:[.,]\d{1,5})?E\+[12]\d$", "rounded it to six digits"),
    (("port", "a_port", "b_port"), rf"^\d\d?[-. ]+{_MONTH}$|^{_MONTH}-\d\d$", "taken it for a date"),
)


def spreadsheet_damage(frame: pl.DataFrame, source: str) -> list[str]:
    suspects = {name: (pattern, what) for names, pattern, what in _DAMAGE for name in names if name in frame.columns}
    found = frame.head(_ROWS_LOOKED_AT).select(
        pl.col(name).filter(pl.col(name).str.contains(pattern)).first() for name, (pattern, _) in suspects.items()
    )
    return [
        f"{source}: {cells.name} is {cells[0]!r}, so a spreadsheet may have {suspects[cells.name][1]}; "
        "format the column as text and fill it again"
        for cells in found
        if cells[0] is not None
    ]
