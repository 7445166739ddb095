//! Mistakes and damage get a clear message and their exit code.

use std::net::TcpListener;
use std::path::{Path, PathBuf};

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::process::{Process, numbered};

crate::end_to_end!(bad_and_missing_names, a_node_directory_serves_one_node_of_one_store);

fn bad_and_missing_names(setup: Setup) {
    let cluster = Cluster::in_memory(setup);
    for name in ["..", "", &"x".repeat(256), "a//b", "../a", "a\x1b[2J"] {
        for command in ["create", "append", "read", "verify"] {
            let outcome = Process::spawn(cluster.command(command).arg(name)).finish("");
            assert_eq!(outcome.exits(2, "not a valid log name"), "");
            assert!(!outcome.stderr.contains('\x1b'));
        }
    }
    let commands =
        ["append", "read", "fence", "info", "trim --before 1", "delete --yes", "verify", "tidy", "hold list"];
    for command in commands.into_iter().chain(["force-close --yes"]) {
        assert_eq!(cluster.run(&format!("--json {command} nope")).exits(3, "log \"nope\": not found"), "");
    }
    cluster.run("create a").ok();
    cluster.run("create a").exits(4, "exists already");
}

fn a_node_directory_serves_one_node_of_one_store(setup: Setup) {
    let mut cluster = Cluster::start_with(setup, 1, "");
    let id = cluster.nodes[0].id();
    Process::spawn(&mut cluster.node_command(0)).wait().exits(4, "in use by another node");
    cluster.terminate(0).ok();
    Process::spawn(cluster.node_command(0).args(["--store", "other"])).wait().exits(4, "belongs to another store");
    cluster.restart([0]);
    assert_eq!(cluster.nodes[0].id(), id);
}

#[test]
fn bad_usage_exits_2() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    for (arguments, message) in [
        ("", "Usage"),
        ("create a --mode tape", "choose quorum, bucket or chain"),
        ("create a --mode chain --fallback bucket", "nothing to fall back from"),
        ("create a --shards 1025", "choose 1 to 1024"),
        ("create a --puts-in-flight 0", "choose 1 to 64"),
        ("create a/@1", "those of shards"),
        ("create a --segment-size -1M", "negative"),
        ("create a --segment-size 99999999999T", "too large"),
        ("create a --replicas 2 --write-quorum 3", "quorum"),
        ("status --timeout 0", "above zero"),
        ("status --store ftp://x", "invalid store URL"),
        ("delete a", "--yes"),
        ("force-close a", "--yes"),
        ("read a --from 2 --to 1", "after --to"),
        ("read a --since 1h --until 2h", "after --until"),
        ("read a --since 2026-03-01T14:30:00", "without a zone is ambiguous"),
        ("read a --consumer c --from 2", "cannot be used with"),
        ("create a --retain-age 7", "needs a unit"),
        ("create a --retain-size 100", "needs a unit"),
        ("create a --retain-age 6M", "minutes or months"),
        ("create a --compression gzip", "choose zstd or none"),
        ("read a --json --format raw", "--json means"),
        ("node --dir n --journal-size 1M", "64 MiB"),
        ("dev --journal-size 1M", "64 MiB"),
        ("bench append --logs 0", "--logs"),
        ("bench append --size 9M", "8 MiB"),
        ("bench append --size 8M --in-flight 1000", "1 GiB"),
        ("bench append --max-datagram 10", "1024"),
        ("\x1b[2Jstatus", "unrecognized"),
    ] {
        let outcome = cluster.run(arguments);
        assert_eq!(outcome.exits(2, message), "", "{arguments}");
        assert!(!outcome.stderr.contains('\x1b'));
    }
}

#[test]
fn create_says_how_to_start_nodes() {
    Cluster::start_with(Setup::AUTO, 0, "").run("create a --mode quorum").exits(6, "btrlog dev");
    Cluster::start_with(Setup::AUTO, 2, "--memory-only").run("create a").exits(0, "only 2 nodes");
}

#[test]
fn an_unreachable_store_exits_6() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let running = ["create a", "append a", "read a", "list", "status", "node --dir n --memory-only"].map(|arguments| {
        let mut command = cluster.command(&format!("{arguments} --store s3://bucket/wal --timeout 500ms"));
        command.env("AWS_ENDPOINT_URL", format!("http://{}", silent.local_addr().unwrap()));
        Process::spawn(command.envs([("AWS_ACCESS_KEY_ID", "dummy"), ("AWS_SECRET_ACCESS_KEY", "dummy")]))
    });
    for process in running {
        assert_eq!(process.wait().exits(6, "store"), "");
    }
}

fn children(directory: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

#[test]
fn a_corrupt_or_missing_segment_exits_8() {
    let mut cluster = Cluster::in_memory(Setup::AUTO);
    cluster.run("create a --segment-size 8K").ok();
    cluster.pipe("append a", numbered(1..=5000)).ok();
    cluster.run("tidy a").ok();
    cluster.kill(0..3);
    let folders = children(&Path::new(&cluster.store).join("logs/a@log"));
    let segments = children(&folders.iter().map(|it| it.join("seg")).find(|it| it.exists()).unwrap());
    let victim = &segments[1];
    let lsns: Vec<u64> =
        victim.file_name().unwrap().to_str().unwrap().split('-').map(|it| it.parse().unwrap()).collect();
    let (first, last) = (lsns[1], lsns[0]);

    let check = || {
        let printed = cluster.run("read a").exits(8, "log \"a\"");
        assert!(numbered(1..=last - 1).starts_with(&printed) && printed.starts_with(&numbered(1..=first - 1)));
        cluster.run("verify a").exits(8, &format!("records {first}..{last}"));
        assert_eq!(cluster.run(&format!("read a --from {}", last + 1)).quiet(), numbered(last + 1..=5000));
    };
    let mut bytes = std::fs::read(victim).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    std::fs::write(victim, bytes).unwrap();
    check();
    std::fs::remove_file(victim).unwrap();
    check();
}
