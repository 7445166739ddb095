"""Relative links and their anchors resolve, and the index lists every page."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from urllib.parse import unquote

from pages import CODE_SPAN, blank, files, line_of, pages, prose

INDEX = "docs/README.md"
# Inline, as a reference's definition, or in HTML.
LINK = re.compile(r"""\]\(([^)\s]+)(?: "[^"]*")?\)|^\[[^]]+\]: +(\S+)|\b(?:href|src)="([^"]+)\"""", re.MULTILINE)


def anchors(page: str) -> set[str]:
    """As GitHub makes them."""
    headings = re.findall(r"^#+ +(.*?) *$", prose(page), re.MULTILINE)
    titles = (re.sub(r"\]\([^)]*\)", "", heading).lower() for heading in headings)
    counts = Counter(re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles)
    return {f"{name}-{index}" if index else name for name, count in counts.items() for index in range(count)}


def links(page: str) -> Iterator[tuple[int, str, str]]:
    """The line, the path from the root, and the anchor."""
    for match in LINK.finditer(CODE_SPAN.sub(blank, prose(page))):
        target = match[1] or match[2] or match[3]
        if not re.match(r"[a-z]+:", target):
            path, _, anchor = unquote(target).partition("#")
            resolved = posixpath.normpath(posixpath.join(posixpath.dirname(page), path)) if path else page
            yield line_of(match), resolved, anchor


def problems() -> Iterator[str]:
    known = {".", *files()} | {name[: slash.start()] for name in files() for slash in re.finditer("/", name)}
    for page in pages():
        for line, path, anchor in links(page):
            if path not in known:
                yield f"{page}:{line}: the repository has no {path}"
            elif anchor and path.endswith(".md") and anchor not in anchors(path):
                yield f"{page}:{line}: {path} has no heading #{anchor}"

    listed = {path for _, path, _ in links(INDEX)} if INDEX in known else set()
    if missing := [page for page in pages() if page.startswith("docs/") and page not in {INDEX, *listed}]:
        yield f"{INDEX} does not list {', '.join(missing)}"
