"""Printing. Names come from other people's systems, so they are never taken for markup or terminal codes."""

import re
import sys
from collections.abc import Callable, Iterable, Sequence

from pydantic_core import to_json
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

# Piped output is for other programs and for tickets, where a wrapped cell is a broken one.
PIPED_WIDTH = 240
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(value: object, style: str = "") -> Text:
    if isinstance(value, Text):
        return value
    return Text("" if value is None else _CONTROL.sub("\N{REPLACEMENT CHARACTER}", str(value)), style)


def console(stderr: bool = False) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr, markup=False, emoji=False, highlight=False, width=None if is_terminal else PIPED_WIDTH
    )


def say(text: object = "", style: str = "") -> None:
    console().print(plain(text, style), soft_wrap=True)


def warn(text: object) -> None:
    console(stderr=True).print(plain(f"warning: {text}", "yellow"), soft_wrap=True)


def print_json(value: object) -> None:
    """Takes pydantic models, dataclasses, times and plain containers."""
    print(to_json(value, indent=2, inf_nan_mode="null").decode())


def show(result: object, as_json: bool, print_text: Callable[..., None], *arguments: object) -> None:
    if as_json:
        print_json(result)
    else:
        print_text(result, *arguments)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[str] = ()) -> None:
    """`right` names the columns of numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in columns:
        table.add_column(plain(name), justify="right" if name in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    console().print(table)
