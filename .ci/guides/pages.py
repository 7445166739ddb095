"""Reading Markdown: a page's code blocks, and the prose around them."""

import re
import subprocess
import textwrap
from dataclasses import dataclass
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
CODE_SPAN = re.compile(r"`([^`]+)`")


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str

    @property
    def is_shell(self) -> bool:
        return self.language in ("sh", "bash", "shell", "console")

    def __str__(self) -> str:
        return f"{self.page}:{self.line}"


@cache
def files() -> list[str]:
    """Those that are tracked, or about to be."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")
    return sorted({name for name in names if (ROOT / name).is_file()})


def pages() -> list[str]:
    return [name for name in files() if name.endswith(".md")]


def guides() -> list[str]:
    return [page for page in pages() if page == "README.md" or page.startswith(("docs/using/", "docs/operating/"))]


@cache
def read(page: str) -> str:
    return (ROOT / page).read_text(encoding="utf-8")


def line_of(match: re.Match[str]) -> int:
    return match.string.count("\n", 0, match.start()) + 1


def blank(match: re.Match[str]) -> str:
    """Stands in for what is left out, and keeps the numbers of the lines."""
    return "\n" * match[0].count("\n")


def blocks(page: str) -> list[Block]:
    return [Block(page, line_of(it), it[1], textwrap.dedent(it[2])) for it in FENCED.finditer(read(page))]


def prose(page: str) -> str:
    return FENCED.sub(blank, read(page))
