"""Libraries that the default install leaves out."""

from importlib.util import find_spec

from tailwatch_pipelines.errors import InputError


def require_scale_extra(module: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise InputError(f"{purpose} needs {module}; in Tailwatch's checkout, run: pip install '.[scale]'")
