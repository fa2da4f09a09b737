"""Rewrites the parts of the manual that are made from the code: `make docs`. A test fails when they are stale."""

import json
import tempfile
from collections import Counter
from pathlib import Path

from pydantic import BaseModel
from pydantic_core import to_jsonable_python
from typer.main import get_command

from tailwatch.api.app import create_app
from tailwatch.cli.main import app
from tailwatch.config import RETIRED, Settings, section_of
from tailwatch.service import Service

DOCS = Path(__file__).parent
MARK = "<!-- Everything below is written by `make docs`. -->\n"


def settings_reference(model=Settings, title="Top level", prefix=""):
    rows, sections = [], []
    for name, field in model.model_fields.items():
        section = section_of(field.annotation)
        if field.annotation is not section:
            if not field.description:
                raise ValueError(f"{prefix}{name} has no docstring")
            rows.append((f"`{field.alias or name}`", _default(field), field.description))
        if section:
            heading = f"`[{prefix}{name}]`" if field.annotation is section else f"Each entry of `{prefix}{name}`"
            sections.append(settings_reference(section, heading, f"{prefix}{name}."))
    own = f"\n## {title}\n\n{_table(('key', 'default', 'meaning'), rows)}" if rows else ""
    return own + "".join(sections)


def openapi():
    with tempfile.TemporaryDirectory() as folder, Service(Settings(data=folder)) as service:
        return create_app(service).openapi()


def route_reference():
    groups = {}
    for path, methods in openapi()["paths"].items():
        for method, operation in methods.items():
            parameters = [f"`{one['name']}`" for one in operation.get("parameters", []) if one["in"] == "query"]
            row = (
                f"`{method.upper()} {path}`",
                operation.get("description", operation["summary"]).split("\n\n")[0],
                " ".join(parameters),
            )
            groups.setdefault(operation["tags"][0], []).append(row)
    return "".join(
        f"\n### {tag.capitalize()}\n\n{_table(('route', 'does', 'parameters'), rows)}" for tag, rows in groups.items()
    )


def commands(group=None, prefix=""):
    for name, command in (group or get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def command_reference():
    """A flag that means the same in several commands is explained once."""
    flags = {name: [(f"`{one.opts[0]}`", one.help) for one in c.params if _is_flag(one)] for name, c in commands()}
    counts = Counter(flag for own in flags.values() for flag in own)
    shared = dict(reversed([flag for flag, count in counts.most_common() if count > 1]))
    text = f"\n## Shared flags\n\n{_table(('flag', 'meaning'), sorted(shared.items()))}"
    for name, command in commands():
        arguments = "".join(f" {(one.metavar or one.name).upper()}" for one in command.params if not _is_flag(one))
        text += f"\n## `tailwatch {name}{arguments}`\n\n{command.help}\n\n"
        text += "".join(f"- {flag}: {meaning}\n" for flag, meaning in flags[name] if shared.get(flag) != meaning)
        if common := [flag for flag, meaning in flags[name] if shared.get(flag) == meaning]:
            text += f"- Shared: {', '.join(common)}\n"
    return text


def _is_flag(parameter):
    return parameter.opts[0].startswith("-")


def _default(field):
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value is None or isinstance(value, BaseModel):
        return ""
    return f"`{json.dumps(to_jsonable_python(value))}`"


def _table(columns, rows):
    lines = [columns, ["---"] * len(columns), *rows]
    return "".join(
        "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in line) + " |\n" for line in lines
    )


def configuration_reference():
    retired = _table(("key", "why"), [(f"`{name}`", reason) for name, reason in RETIRED.items()])
    heading = "\n## Retired settings\n\nThese are accepted, and ignored with a warning.\n\n"
    return settings_reference() + (heading + retired if RETIRED else "")


REFERENCES = {"configuration.md": configuration_reference, "api.md": route_reference, "commands.md": command_reference}


def current(page):
    return (DOCS / page).read_text().partition(MARK)[0] + MARK + REFERENCES[page]()


if __name__ == "__main__":
    for page in REFERENCES:
        (DOCS / page).write_text(current(page))
