//! What a node writes on stderr.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use btrlog_mock::{MockStore, Quirks};
use serde_json::Value;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::process::{Process, eventually, full_pipe, numbered};

fn json_lines(stderr: &str) -> Vec<Value> {
    stderr.lines().map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("no JSON: {line}"))).collect()
}

#[test]
fn json_lines_tell_a_life_from_recovery_to_stop() {
    let mut cluster = Cluster::start_with(Setup::AUTO, 1, "--log-format json");
    cluster.run("create a --replicas 1").ok();
    let mut writer = cluster.spawn("append a --acks");
    writer.commit("a record");
    cluster.restart([0]);
    let lines = json_lines(&cluster.terminate(0).stderr);
    let infos: Vec<_> = lines.iter().filter(|line| line["level"] == "info").collect();
    let messages: Vec<_> = infos.iter().map(|line| &line["message"]).filter(|it| *it != "the store is back").collect();
    assert_eq!(messages, ["starting", "read the journal", "ready", "stopping", "stopped"]);
    assert!(infos[1..].iter().all(|line| line["node_id"] == cluster.nodes[0].id()));
    assert!(infos.iter().all(|line| line["time"].as_str().unwrap().ends_with('Z')));
    assert_eq!(infos[1]["logs"], 1);
}

#[test]
fn the_level_decides_what_is_written() {
    for (arguments, levels) in [("--log-level WARN", ""), ("", "INFO"), ("--log-level debug", "DEBUG INFO")] {
        let mut cluster = Cluster::start_with(Setup::AUTO, 1, &format!("--memory-only {arguments}"));
        let stderr = cluster.terminate(0).stderr;
        assert!(!stderr.contains('\x1b'));
        let found: std::collections::BTreeSet<_> = stderr.lines().flat_map(|it| it.split_whitespace().nth(1)).collect();
        assert_eq!(Vec::from_iter(found).join(" "), levels);
    }
}

#[test]
fn a_fatal_error_is_a_json_line_and_a_path_stays_text() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    let path = "/dev/null/a\n\x1b[31m";
    let outcome = Process::spawn(cluster.command("node --log-format json --dir").arg(path)).wait();
    let lines = json_lines(&outcome.stderr);
    assert_eq!((outcome.code, lines.len(), &lines[0]["dir"]), (Some(2), 2, &path.into()));
    assert!(lines[1]["level"] == "error" && lines[1]["exit_code"] == 2);
    assert!(lines[1]["message"].as_str().unwrap().contains(path));

    let stderr = Process::spawn(cluster.command("node --dir").arg(path)).wait().stderr;
    assert!(stderr.lines().count() == 2 && stderr.contains("\nerror: ") && !stderr.contains('\x1b'), "{stderr}");
}

#[test]
fn no_line_holds_a_credential() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "--memory-only --log-level debug --timeout 300ms");
    let mock = MockStore::with(Quirks { denies_access: true, ..Quirks::default() });
    let with_user = |endpoint: &str| endpoint.replace("//", "//me:hunter2@");
    for (store, variable, value) in [
        ("s3://me:hunter2@bucket/wal", "A", String::new()),
        ("s3://bucket/wal", "AWS_SECRET_ACCESS_KEY", "hunter2".into()),
        ("s3://bucket/wal", "AWS_ENDPOINT_URL", with_user(&mock.endpoint())),
        ("az://bucket/wal?sig=hunter2", "A", String::new()),
    ] {
        let mut command = cluster.node_command(0);
        let outcome =
            Process::spawn(command.args(["--store", store]).envs(mock.variables()).env(variable, value)).wait();
        assert!(outcome.stderr.contains("error: ") && !outcome.stderr.contains("hunter2"), "{}", outcome.stderr);
    }
}

#[test]
fn a_blocked_stderr_stops_neither_commits_nor_the_exit() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "--memory-only --log-level debug");
    let (_reader, writer) = full_pipe();
    let mut node = cluster.node_command(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(writer).spawn().unwrap();
    assert!(BufReader::new(node.stdout.take().unwrap()).lines().next().unwrap().unwrap().contains("ready"));
    cluster.run("create a --mode quorum --replicas 1").ok();
    cluster.pipe("append a", numbered(1..=3)).ok();
    drop(node.stdin.take());
    eventually("it exits", || node.try_wait().unwrap().is_some());
    assert!(node.wait().unwrap().success());
}
