//! Commands that are stopped halfway, or whose output nobody reads.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;

use rustix::process::Signal;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::process::{Process, eventually, numbered};
use crate::kv::local::entries;

/// The commands that take stdin, each on a log of the same name.
const IMPORTS: [(&str, &str); 3] =
    [("bucket", "append bucket"), ("chain", "append chain"), ("kv", "kv --db db --log kv import")];

fn with_logs() -> Cluster {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    for (name, mode) in [("bucket", "bucket"), ("chain", "chain"), ("kv", "bucket")] {
        cluster.run(&format!("create {name} --mode {mode}")).ok();
    }
    cluster
}

fn committed(cluster: &Cluster, log: &str) -> u64 {
    cluster.json(&format!("info {log}"))["committed_lsn"].as_u64().unwrap()
}

#[test]
fn an_import_closes_and_then_ends_by_its_signal() {
    let cluster = with_logs();
    for signal in [Signal::INT, Signal::TERM] {
        for (log, command) in IMPORTS {
            let mut import = cluster.spawn(&format!("{command} --acks"));
            import.commit("whole\tline");
            import.send("half\ta li");
            assert_eq!(import.stop(signal).ends_by(signal), "");
            assert_eq!(cluster.json(&format!("info {log}"))["open"], false);
        }
    }
    assert_eq!(cluster.run("read chain").quiet(), "whole\tline\n".repeat(2));
}

#[test]
fn an_import_whose_reader_leaves_exits_0_only_with_all_of_its_input() {
    let cluster = with_logs();
    for (log, command) in IMPORTS {
        let (reader, writer) = std::io::pipe().unwrap();
        let mut import = Process::spawn_into(&mut cluster.command(&format!("{command} --acks")), writer.into());
        import.send("k\tv\n");
        assert_eq!(BufReader::new(reader).lines().next().unwrap().unwrap(), "1");
        import.wait().ends_by(Signal::PIPE);
        assert_eq!(cluster.json(&format!("info {log}"))["open"], false);

        let mut command = cluster.command(&format!("{command} --acks"));
        let status = command.stdin(std::process::Stdio::null()).stdout(std::io::pipe().unwrap().1).status().unwrap();
        assert_eq!((status.code(), status.signal()), (Some(0), None));
    }
}

#[test]
fn acknowledgements_wait_for_a_late_reader_and_commits_do_not() {
    let cluster = with_logs();
    for (log, command) in IMPORTS {
        let (mut import, reader) = Process::spawn_unread(&mut cluster.command(&format!("{command} --acks")));
        for round in 0..3 {
            let before = committed(&cluster, log);
            import.send(&entries(round + 1..=round + 1));
            eventually("it commits", || committed(&cluster, log) > before);
        }
        import.take_stdin().write_all(entries(4..=20).as_bytes()).unwrap();
        eventually("it closes", || cluster.json(&format!("info {log}"))["open"] == false);
        let printed = std::io::read_to_string(reader).unwrap();
        assert_eq!(printed.trim_start_matches('\0'), numbered(1..=20));
        import.wait().ok();
    }
}

#[test]
fn a_signal_ends_a_command_whose_output_is_stuck() {
    let cluster = with_logs();
    for ((log, command), option) in IMPORTS.into_iter().flat_map(|import| [(import, "--acks"), (import, "--json")]) {
        let before = committed(&cluster, log);
        let (mut import, _reader) = Process::spawn_unread(&mut cluster.command(&format!("{command} {option}")));
        import.send("k\tv\n");
        eventually("it commits", || committed(&cluster, log) > before);
        import.stop(Signal::TERM).ends_by(Signal::TERM);
        assert_eq!(cluster.json(&format!("info {log}"))["open"], false);
    }
    for command in ["read chain --follow", "status --watch --interval 1ms"] {
        let (watcher, _reader) = Process::spawn_unread(&mut cluster.command(command));
        eventually("it is stuck", || watcher.is_writing());
        let outcome = watcher.stop(Signal::TERM);
        if command.starts_with("read") {
            outcome.ends_by(Signal::TERM)
        } else {
            outcome.ok()
        };
    }
}

#[test]
fn a_follower_that_has_not_reached_its_end_does_not_exit_0() {
    let cluster = with_logs();
    cluster.pipe("append chain", "1\n").ok();
    let follower = cluster.spawn("read chain --follow --to 2");
    assert_eq!(follower.line(), "1");
    follower.stop(Signal::TERM).ends_by(Signal::TERM);
}

#[test]
fn nodes_serve_and_stop_with_both_outputs_stuck() {
    for command in ["node --memory-only --exit-with-stdin --dir node", "dev --nodes 1 --memory-only"] {
        let cluster = Cluster::start_with(Setup::AUTO, 0, "");
        let (service, _reader) = Process::spawn_unread(&mut cluster.command(command));
        eventually("it serves", || cluster.json("status")["nodes_up"] == 1);
        cluster.run("create a --replicas 1").ok();
        cluster.pipe("append a", numbered(1..=3)).ok();
        service.stop(Signal::TERM).ok();
    }
}
