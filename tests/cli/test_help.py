import importlib
import inspect
import pkgutil

from tailwatch import cli
from tailwatch.cli.main import SECTIONS


def test_every_command_is_under_a_heading():
    modules = [importlib.import_module(f"tailwatch.cli.{found.name}") for found in pkgutil.iter_modules(cli.__path__)]
    functions = {function for module in modules for _, function in inspect.getmembers(module, inspect.isfunction)}
    # A command is a function whose help has an example of it.
    commands = {function for function in functions if f"`tailwatch {function.__name__}" in (function.__doc__ or "")}
    listed = [command for section in SECTIONS.values() for command in section]
    assert set(listed) == commands
    assert len(listed) == len(commands)
