"""What a plan is made of. It names a block, or a command in one, by a fragment of its text."""

from dataclasses import dataclass, field

from pages import Block, blocks


class Failure(Exception):
    pass


@dataclass(frozen=True)
class Named:
    page: str
    fragment: str

    def block(self) -> Block:
        found = [block for block in blocks(self.page) if block.is_shell and self.fragment in block.text]
        if len(found) != 1:
            raise Failure(f"{self.page}: {len(found)} shell blocks have `{self.fragment}`, and the plan needs one")
        return found[0]


@dataclass(frozen=True)
class Run(Named):
    """Runs a block. The keys of these tables are fragments of its commands."""

    # It does not end by itself. Once it has printed this, it is stopped.
    until: dict[str, str] = field(default_factory=dict)
    # The same, but it goes on, as in another terminal.
    serves: dict[str, str] = field(default_factory=dict)
    # What the page's reader does before it.
    before: dict[str, str] = field(default_factory=dict)
    # It is not run, for this reason.
    without: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class NotRun(Named):
    reason: str
    # The file of a check that takes those steps, though perhaps in other words.
    covered_by: str | None


@dataclass(frozen=True)
class Ends:
    """The oldest background command with this fragment ends by itself. All others must last to the story's end."""

    fragment: str
    exit_code: int


# A string is a shell block of the plan's own: what a page takes for granted, or a look at the outcome.
Step = Run | Ends | str
