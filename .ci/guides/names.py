"""Each `btrlog` command in a guide, in a block or in the prose, has only commands and flags that `--help` knows."""

import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from commands import COMMENT
from pages import CODE_SPAN, blocks, guides, line_of, prose

CALL = re.compile(r"(?:^|^\$|[|;&(]|\s--|\bdo) *(?:\w+=\S+ )*btrlog +(?=([^|;&()<>\n]*))", re.MULTILINE)
# The quotes around a substitution stay, since it may hold a call of its own.
QUOTED = re.compile(r"""'[^'\n]*'|"(?:[^"$\n]|\$(?!\())*\"""")


@dataclass(frozen=True)
class Help:
    commands: set[str]
    takes_value: dict[str, bool]


@cache
def help_of(binary: Path, path: tuple[str, ...]) -> Help:
    text = subprocess.check_output([binary, *path, "--help"], text=True, env={}, timeout=60)
    listed = text.partition("\nCommands:\n")[2].partition("\n\n")[0]
    flags = re.findall(r"^ {2,6}(?:(-\w), )?(--[\w-]+)( <)?", text, re.MULTILINE)
    return Help(
        set(re.findall(r"^  (\S+)", listed, re.MULTILINE)),
        {name: bool(value) for short, long, value in flags for name in (short, long) if name},
    )


def mistake(binary: Path, arguments: str) -> str | None:
    path: tuple[str, ...] = ()
    words = iter(arguments.split())
    for word in words:
        known = help_of(binary, path)
        flag, has_value, _ = word.partition("=")
        if word in ("--", "help"):
            break
        if re.match(r"--?[a-z]", flag):
            if flag not in known.takes_value:
                return f"`{' '.join(('btrlog', *path))}` has no flag {flag}"
            if known.takes_value[flag] and not has_value:
                next(words, None)
        elif word in known.commands:
            path += (word,)
        elif known.commands and re.fullmatch(r"[a-z-]+", word):
            return f"`{' '.join(('btrlog', *path))}` has no command {word}"
    return None


def snippets(binary: Path, page: str) -> Iterator[tuple[int, str]]:
    for block in blocks(page):
        if block.is_shell or block.text.startswith("$ "):
            yield block.line, COMMENT.sub("", block.text).replace("\\\n", " ")
    for span in CODE_SPAN.finditer(prose(page)):
        text = span[1].replace("\n", " ")
        # The prose often leaves the program's name out, as in `pg prune --force`.
        is_short = " --" in text and text.partition(" ")[0] in help_of(binary, ()).commands
        yield line_of(span), f"btrlog {text}" if is_short else text


def problems(binary: Path) -> Iterator[str]:
    for page in guides():
        for line, text in snippets(binary, page):
            for call in CALL.finditer(QUOTED.sub("QUOTED", text)):
                if found := mistake(binary, call[1]):
                    yield f"{page}:{line}: {found}"
