"""The commands of a shell block, and what their comments promise.

A comment that starts with `exit N` gives the exit code, which is otherwise 0. One that starts with `prints`, or is what
`append` prints, gives a part of the output, in which `…` stands for anything. Any other comment is prose.
"""

import re
import subprocess
from dataclasses import dataclass

COMMENT = re.compile(r"(?:^|\s)# (.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Command:
    text: str

    @property
    def code(self) -> str:
        return COMMENT.sub("", self.text).strip()

    @property
    def is_background(self) -> bool:
        return self.code.endswith("&")

    @property
    def exit_code(self) -> int:
        stated = (re.match(r"exits? (\d+)", comment) for comment in COMMENT.findall(self.text))
        return next((int(it[1]) for it in stated if it), 0)

    def missing_from(self, output: str) -> list[str]:
        stated = (re.match(r"prints:? (.*)|(committed \d+\.\.\d+)", comment) for comment in COMMENT.findall(self.text))
        return [text for text in (it[1] or it[2] for it in stated if it) if not has(output, text)]


def has(output: str, text: str) -> bool:
    """Only whole words count, so that 7 is not found in 17."""
    pattern = ".*".join(map(re.escape, text.split("…")))
    return re.search(rf"(?<!\w){pattern}(?!\w)", output) is not None


def is_complete(text: str) -> bool:
    # An unfinished here-document is only a warning.
    parsed = subprocess.run(["bash", "-n"], input=text, text=True, capture_output=True)
    return not text.endswith("\\") and parsed.returncode == 0 and not parsed.stderr


def split(block: str) -> list[Command]:
    commands: list[Command] = []
    lines: list[str] = []
    for line in block.splitlines():
        lines.append(line)
        if is_complete(text := "\n".join(lines)):
            commands.append(Command(text))
            lines = []
    if lines:
        raise ValueError(f"this is no whole command: {lines[0]}")
    return [command for command in commands if command.code]
