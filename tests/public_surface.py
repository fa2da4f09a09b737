"""Every name that users' programs may rely on. Run this module to record additions; it never forgets a name."""

import inspect
from pathlib import Path

import tailwatch
from docs.generate import commands, openapi
from tailwatch.config import RETIRED, setting_names
from tailwatch_pipelines.formats import registry
from tailwatch_pipelines.records import RECORDS

RECORDED = Path(__file__).with_name("public_surface.txt")


def surface():
    names = {"settings " + " ".join(name.rsplit(".", 1)) for name in (*setting_names(), *RETIRED)}
    names |= {f"format {format.name}" for format in registry.FORMATS}
    names |= {f"record {name} {column}" for name, record in RECORDS.items() for column in record.schema}
    for name in tailwatch.__all__:
        value = getattr(tailwatch, name)
        parameters = inspect.signature(value).parameters if inspect.isfunction(value) else ()
        names |= {f"python {name}", *(f"python {name} {parameter}" for parameter in parameters)}
    for name, command in commands():
        flags = (flag for parameter in command.params for flag in parameter.opts if flag.startswith("-"))
        names |= {f"command {name}", *(f"command {name} {flag}" for flag in flags)}
    api = openapi()
    for path, methods in api["paths"].items():
        for method, operation in methods.items():
            route = f"route {method.upper()} {path}"
            names |= {route, *(f"{route} {parameter['name']}" for parameter in operation.get("parameters", []))}
    for model, schema in api["components"]["schemas"].items():
        for field, kind in schema.get("properties", {}).items():
            names |= {f"fields {model} {field}", *(f"values {model}.{field} {value}" for value in kind.get("enum", []))}
    return names


def recorded():
    """A line is a subject, a tab, and that subject's members."""
    names = set()
    for line in RECORDED.read_text().splitlines():
        subject, _, members = line.partition("\t")
        names |= {f"{subject} {member}" for member in members.split()}
    return names


if __name__ == "__main__":
    members = {}
    for name in sorted(surface() | recorded()):
        subject, _, member = name.rpartition(" ")
        members.setdefault(subject, []).append(member)
    RECORDED.write_text("".join(f"{subject}\t{' '.join(names)}\n" for subject, names in sorted(members.items())))
