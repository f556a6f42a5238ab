"""The manual's pages, their code blocks and the trainers' commands in those."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("packages/*/README.md")])
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_HERE_DOCUMENT = re.compile(r"^cat > (\S+) <<'EOF'\n(.*?)^EOF$", re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(r"^(?:exec |uv run )?(?:apps/)?train[-_](llm|swarm)(?:\.py)?(?= |$)(.*)", re.MULTILINE)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page):
    """The language and the text of each."""
    return _BLOCK.findall(page.read_text())


def prose(page):
    return _BLOCK.sub("", page.read_text())


def files_made_by(language, text):
    """A block is a file if its first line is a comment that names one. A shell block may write several."""
    if language == "sh":
        return _HERE_DOCUMENT.findall(text)
    named = re.match(r"# (\S+\.(?:py|yaml))\n", text)
    return [(named[1], text)] if named else []


def commands(text):
    """Each trainer's name and arguments. Variables stand for this machine."""
    lines = re.sub(r"\$\w+", "127.0.0.1", text.replace("\\\n", " "))
    return [(app, shlex.split(arguments, comments=True)) for app, arguments in _COMMAND.findall(lines)]
