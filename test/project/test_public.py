"""The code offers what `docs/api.md` says, and the manual's links lead somewhere."""

import importlib
import re
import shlex
from pathlib import Path

import pytest

import praxis_ros
from praxis_ros import cli

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/*.md")])
PAGE = (ROOT / "docs/api.md").read_text()
NAMES = {
    module: set(re.findall(r"`(\w+)`", names))
    for module, names in re.findall(r"^\| `((?:praxis_ros|export_tools)[\w.]*)` \|(.*)", PAGE, re.M)
}


@pytest.mark.parametrize("name", NAMES)
def test_a_public_module_offers_just_the_listed_names(name):
    module = importlib.import_module(name)
    assert {item for item in NAMES[name] if not hasattr(module, item)} == set()
    if hasattr(module, "__path__"):  # of a plain module, only the listed names are public
        assert set(module.__all__) == NAMES[name]


def test_the_page_lists_every_command():
    assert "praxis_ros" in NAMES
    assert set(re.findall(r"^\| `praxis ([\w-]+)`", PAGE, re.M)) == set(cli.COMMANDS)


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_help_explains_every_option_and_has_an_example_that_parses(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([name, "--help"])
    examples = capsys.readouterr().out.partition("example:")[2].replace("\\\n", "")
    lines = [shlex.split(line, comments=True) for line in examples.splitlines()]
    parser = cli.argparse.ArgumentParser()
    importlib.import_module(cli.COMMANDS[name][0]).add_arguments(parser)
    assert [parser.parse_args(words[2:]) for words in lines if words[:2] == ["praxis", name]]
    assert [action.dest for action in parser._actions if not action.help] == []


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"praxis {praxis_ros.__version__}\n"


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_the_commands_in_the_manual_parse(name):
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
    parser = cli.argparse.ArgumentParser()
    importlib.import_module(cli.COMMANDS[name][0]).add_arguments(parser)
    for arguments in re.findall(rf"(?:^|uv run |&& )praxis {name}( [^&`\n]*)", text, re.M):
        parser.parse_args(shlex.split(arguments, comments=True))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    def exists(file, _, anchor):
        target = page.parent / file if file else page
        if not (target.exists() and anchor):
            return target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
        return anchor in {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}

    links = re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text())
    assert [link for link in links if not exists(*link.partition("#"))] == []
