"""Finds the code blocks of the release's documentation, and makes programs of those in Rust."""

import re
from dataclasses import dataclass
from pathlib import Path

PUBLIC_CRATES = ("btrlog", "btrlog-kv", "btrlog-slatedb")


@dataclass(frozen=True)
class Block:
    file: str
    line: int
    code: str

    @property
    def name(self) -> str:
        return re.sub(r"\W", "_", f"{self.file}_{self.line}").lower()


def _fenced(file: str, lines: list[str], language: str) -> list[Block]:
    blocks, start = [], None
    for index, line in enumerate(lines):
        if not line.startswith("```"):
            continue
        if start is None:
            start = index
            continue
        if lines[start] == f"```{language}":
            blocks.append(Block(file, start + 1, "\n".join(lines[start + 1 : index])))
        start = None
    return blocks


def in_pages(source: Path, language: str) -> list[Block]:
    pages = [source / "README.md", *sorted((source / "docs").rglob("*.md"))]
    return [
        it for page in pages for it in _fenced(str(page.relative_to(source)), page.read_text().split("\n"), language)
    ]


def in_rustdoc(source: Path) -> list[Block]:
    blocks = []
    for file in sorted(file for crate in PUBLIC_CRATES for file in (source / "crates" / crate / "src").rglob("*.rs")):
        comments = (re.match(r"\s*//[/!] ?(?:# |#$)?(.*)", line) for line in file.read_text().split("\n"))
        blocks += _fenced(str(file.relative_to(source)), [it[1] if it else "" for it in comments], "")
    return blocks


def _doctest(block: Block) -> str:
    """As rustdoc wraps it."""
    if "fn main" in block.code:
        return f"{block.code}\npub fn run() {{ main().unwrap() }}"
    if block.code.endswith("(())"):
        return f"fn main() -> Result<(), impl std::fmt::Debug> {{\n{block.code}\n}}\npub fn run() {{ main().unwrap() }}"
    return f"pub fn run() {{\n{block.code}\n}}"


def _excerpt(block: Block) -> str:
    """A page leaves out what surrounds its lines. Only the places that it names are changed."""
    code = block.code.replace('"s3://bucket/wal"', "cluster.store()")
    # Each mention is on a machine of its own.
    code = re.sub('"/var/lib/shop"', lambda match: f'"shop-{match.start()}"', code)
    return f"""
        fn redo(_: btrlog::Lsn, _: &[u8]) {{}}
        #[tokio::main]
        async fn main() -> Result<(), Box<dyn std::error::Error>> {{
            let cluster = btrlog::testing::Cluster::start()?;
            let object_store = std::sync::Arc::new(slatedb::object_store::memory::InMemory::new());
            {code}
            Ok(())
        }}
        pub fn run() {{ main().unwrap() }}"""


def rust_modules(source: Path) -> dict[str, str]:
    return {it.name: _excerpt(it) for it in in_pages(source, "rust")} | {
        it.name: _doctest(it) for it in in_rustdoc(source)
    }


def rust_program(source: Path) -> str:
    """One program for all, which runs the block that its argument names."""
    modules = rust_modules(source)
    bodies = "".join(f"mod {name} {{\n{code}\n}}\n" for name, code in modules.items())
    arms = "".join(f'"{name}" => {name}::run(),\n' for name in modules)
    choice = f'match &*std::env::args().nth(1).unwrap() {{\n{arms}other => panic!("no block {{other}}"),\n}}'
    return f"#![allow(unused)]\n{bodies}fn main() {{\n{choice}\n}}\n"
