"""The manual is true, and what has been released stays."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest

from docs import generate
from tailwatch.config import Settings
from tests import public_surface

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for language, text in found if language in languages]


def test_no_public_name_has_gone_and_each_new_one_is_recorded():
    now, released = public_surface.surface(), public_surface.recorded()
    assert not released - now, "programs written against these would break"
    assert not now - released, "record these with `python -m tests.public_surface`"


@pytest.mark.parametrize("page", generate.REFERENCES)
def test_every_setting_route_and_flag_is_documented(page):
    assert (generate.DOCS / page).read_text() == generate.current(page), "run `make docs`"


def test_every_command_has_an_example_in_its_help():
    assert [name for name, command in generate.commands() if f"tailwatch {name}" not in command.help] == []


def test_every_command_in_the_manual_parses():
    commands, checked = dict(generate.commands()), 0
    for page in PAGES:
        script = "\n".join(blocks(page, "sh", "console")).replace("\\\n", " ")
        examples = re.findall(r"Examples?: `(.*?)`", page.read_text())
        for line in re.split(r"\n|\$\((?=tailwatch)|\) &&", "\n".join([script, *examples])):
            if call := re.search(r"(?<!exec)(?:^|[ /])tailwatch ([a-z].*?)(?: [|>&#].*)?$", line):
                name, *arguments = shlex.split(call[1])
                parser = commands[name].make_context(name, [], resilient_parsing=True)
                flags = {flag for one in commands[name].get_params(parser) for flag in one.opts + one.secondary_opts}
                assert {word.partition("=")[0] for word in arguments if word.startswith("--")} <= flags, line
                checked += 1
    assert checked > 20


def test_every_configuration_in_the_manual_is_valid(tmp_path):
    examples = [text for page in PAGES for text in blocks(page, "toml") if page.name != "reports.md"]
    assert len(examples) > 3
    (tmp_path / "file").write_text("https://hooks.example/secret")
    for text in examples:
        Settings(**tomllib.loads(re.sub(r'((?:_file|tls_\w+) = )".*?"', rf'\1"{tmp_path / "file"}"', text)))


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings], anchor


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []
