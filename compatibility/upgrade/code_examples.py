"""The release's examples in Rust and C, on the new libraries."""

import re
from pathlib import Path

from . import blocks
from .builds import Version
from .process import Process, demand
from .site import NODES, Site


def rust(site: Site) -> None:
    """That they compile is part of the build. The example `counter` runs with the shell's blocks."""
    names = list(blocks.rust_modules(site.old.source))
    demand(names, "the release has no block of Rust")
    for name in names:
        site.start(site.new, [site.new.built / "blocks", name]).wait(0)
    print(f"  {len(names)} blocks of Rust run", flush=True)

    mock = site.start(site.old, [site.old.built / "examples/latency-store"])
    mock.await_output()

    def latency(program: str) -> Process:
        keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_ENDPOINT_URL": mock.lines[0]}
        settings = {"BTRLOG_TEST_S3": f"s3://bucket/{program}", "LATENCY_TURN_SECONDS": "0"}
        return site.start(site.new, [site.new.built / program], **keys, **settings).wait()

    # It relies on the library's TLS provider, which the changelog lists as a break.
    unchanged = latency("latency")
    demand(unchanged.code != 0 and "provider" in unchanged.errors, f"that break is none: {unchanged.describe()}")
    latency("latency-amended").wait(0)


def _compile(site: Site, version: Version, sources: list[Path], program: str) -> str:
    flags = ["-pthread", "-Wall", "-Werror", f"-I{version.prefix}/include", f"-L{version.prefix}/lib"]
    site.start(version, ["cc", *sources, *flags, "-lbtrlog", "-o", program]).wait(0)
    return f"./{program}"


def _tally(site: Site, version: Version, program: str, numbers: range) -> None:
    tally = site.start(version, [program, site.store, "sums"])
    tally.input.write("".join(f"{number}\n" for number in numbers).encode())
    tally.input.close()
    earlier = range(1, numbers.start)
    expected = [f"recovered {len(earlier)} numbers with sum {sum(earlier)}", f"acknowledged {numbers[-1]}"]
    demand([tally.wait(0).lines[0], tally.lines[-1]] == expected, f"{tally.title} printed {tally.output}")


def c(site: Site) -> None:
    old, new = site.old, site.new
    header = (old.prefix / "include/btrlog.h").read_text()
    exports = site.start(new, ["nm", "--dynamic", "--defined-only", new.prefix / "lib/libbtrlog.so.0"]).wait(0)
    gone = set(re.findall(r"\b(btrlog_\w+)\(", header)) - set(exports.output.split())
    demand(not gone, f"the new library lacks {gone}")

    source = [old.source / "crates/btrlog-c/examples/tally.c"]
    built_before, built_after = _compile(site, old, source, "tally-old"), _compile(site, new, source, "tally-new")
    site.start_nodes(old, *NODES)
    _tally(site, old, built_before, range(1, 1001))
    site.upgrade_nodes(*NODES)
    _tally(site, new, built_before, range(1001, 2001))
    _tally(site, new, built_after, range(2001, 3001))

    # The release's own tests make every call, also with bad arguments.
    tests = _compile(site, old, sorted((old.source / "crates/btrlog-c/tests").glob("*.c")), "tests-old")
    site.start(new, [tests], BTRLOG_TEST_NODES=" ".join(str(node.pid) for node in site.nodes.values())).wait(0)

    for node in site.nodes.values():
        node.stop()
    site.make_keys()
    site.upgrade_nodes(*NODES)
    for block in blocks.in_pages(old.source, "c"):
        code = block.code.replace("s3://bucket/wal", "store")
        program = (
            f"#include <btrlog.h>\nint main(void) {{\nbtrlog_client *client = NULL;\n{code}\nreturn !client;\n}}\n"
        )
        file = site.folder / f"{block.name}.c"
        file.write_text(program)
        site.start(new, [_compile(site, new, [file], block.name)]).wait(0)
