"""The docs' examples run, and their commands, links and file names are real.

The examples that need a model server run in serving/test_commands.py, and the commands of documents.md in
models/test_batch_commands.py.
"""

import re
import shlex
import sys

import pytest
import typer
from support import PAGES, ROOT, examples, run

from treedecode import serve
from treedecode.cli.main import app

EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}", marks=[pytest.mark.gpu] if "import cupy" in code else [])
    for page in PAGES
    for index, code in enumerate(examples(page, "python"))
    if "import openai" not in code
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code, tmp_path):
    if "import transformers" in code:
        pytest.importorskip("transformers")
    assert not re.search(r"\wWarning", run([sys.executable, "-c", code], tmp_path))


def test_every_command_has_the_flags_that_it_is_shown_with():
    blocks = [block for page in PAGES for language in ("sh", "console") for block in examples(page, language)]
    shown = re.findall(r"(?:^|\$ |-m )treedecode(\.serve)? ([^#<>|&\n]*)", "".join(blocks).replace("\\\n", ""), re.M)
    assert len(shown) > 20
    for is_service, line in shown:
        command, words = typer.main.get_command(serve.app if is_service else app), shlex.split(line)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        known = {name for flag in command.params for name in (*flag.opts, *flag.secondary_opts)}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known, line


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {path}#{anchor}"


def test_the_architecture_names_files_that_exist():
    files = [str(path) for folder in ("treedecode", "tests") for path in (ROOT / folder).rglob("*.*")]
    named = re.findall(r"`([\w/]+\.(?:py|h|c|cu|cuh))`", (ROOT / "docs" / "architecture.md").read_text())
    assert named
    assert not [name for name in named if not any(file.endswith(f"/{name}") for file in files)]
