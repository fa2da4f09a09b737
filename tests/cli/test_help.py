import pkgutil

from tailwatch.cli import commands
from tailwatch.cli.main import SECTIONS


def test_every_command_is_under_a_heading():
    listed = [name for names in SECTIONS.values() for name in names]
    assert sorted(listed) == [module.name for module in pkgutil.iter_modules(commands.__path__)]
