//! `append` and `read` as parts of pipelines.

use btrlog::RECORD_SIZE_MAX;
use rustix::process::Signal;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::files;
use crate::harness::process::{Process, eventually, numbered};

crate::end_to_end!(formats_round_trip, a_follower_sees_each_commit_of_each_writer, the_record_limit_is_exact);

fn with_log(setup: Setup) -> Cluster {
    let cluster = Cluster::in_memory(setup);
    cluster.run("create a").ok();
    cluster
}

fn formats_round_trip(setup: Setup) {
    let cluster = with_log(setup);
    let binary: Vec<u8> = (0..=255).cycle().take(100_000).collect();
    assert_eq!(cluster.pipe("append a", b"\xef\xbb\xbfone\r\n\n\xff\0\nlast").quiet(), "committed 1..4\n");
    assert_eq!(cluster.run("read a").stdout, b"one\n\n\xff\0\nlast\n");
    assert_eq!(cluster.pipe("append a", "a\rb\r").exits(2, "carriage return"), "committed nothing\n");
    assert_eq!(cluster.pipe("append a --format raw --json", &binary).json()["last_lsn"], 5);
    assert!(cluster.run("read a --format raw --from 4").stdout == [&b"last"[..], &binary].concat());
    for command in ["read a --from 4", "read a --from 4 --follow"] {
        assert_eq!(cluster.run(command).exits(2, "stopped before record 5, which has a newline"), "last\n");
    }

    let jsonl = cluster.run("read a --format jsonl").quiet();
    assert!(jsonl.starts_with(r#"{"lsn":1,"data":"b25l","time":"2"#) && jsonl.contains("}\n{\"lsn\":2,\"data\":\"\","));
    cluster.run("create copy").ok();
    assert_eq!(cluster.pipe("append copy --format jsonl --acks --json", &jsonl).quiet(), numbered(1..=5));
    // The copy has had one writer.
    assert!(cluster.run("--json read copy").quiet() == jsonl.replace(r#""epoch":3"#, r#""epoch":1"#));
}

fn a_follower_sees_each_commit_of_each_writer(setup: Setup) {
    let cluster = with_log(setup);
    let (endless, mut bounded) = (cluster.spawn("read a --follow"), None);
    for lsns in [1..=2, 3..=4] {
        let mut writer = cluster.spawn("append a --acks");
        for lsn in lsns {
            assert_eq!(writer.commit(&lsn.to_string()), lsn);
            assert_eq!(endless.line(), lsn.to_string());
            bounded.get_or_insert_with(|| cluster.spawn("read a --follow --from 2 --to 3"));
        }
        writer.finish("").quiet();
    }
    assert_eq!(bounded.unwrap().wait().quiet(), numbered(2..=3));
    assert_eq!(endless.stop(Signal::INT).quiet(), "");
    assert_eq!(cluster.spawn("read a --follow --last 1").line(), "4");
}

fn the_record_limit_is_exact(setup: Setup) {
    let (cluster, largest) = (with_log(setup), "x".repeat(RECORD_SIZE_MAX));
    let outcome = cluster.pipe("append a --acks", format!("1\n{largest}\r\n{largest}x\nnever\n"));
    assert_eq!(outcome.exits(1, "log \"a\": line 3 of the input is over the limit of 8 MiB"), numbered(1..=2));
    cluster.pipe("append a --format raw", format!("{largest}x")).exits(2, "8 MiB");
    assert_eq!(cluster.json("info a")["open"], false);
    assert!(cluster.run("read a").quiet() == format!("1\n{largest}\n"));
}

#[test]
fn inspect_prints_no_record_that_would_read_back_as_another() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    cluster.run("create a").ok();
    cluster.pipe("append a", "1\n2\r\r\n3\n").ok();
    let inspect = format!("inspect {} --records", files::find(&cluster.store, "/seg/")[0].display());
    assert_eq!(cluster.run(&inspect).exits(2, "record 2, which ends in a carriage return"), "1\n");
    assert_eq!(cluster.run(&format!("{inspect} --json")).quiet(), cluster.run("read a --json").quiet());
}

#[test]
fn ranges_are_inclusive() {
    let cluster = with_log(Setup::AUTO);
    assert_eq!(cluster.run("read a --last 3").quiet(), "");
    assert_eq!(cluster.run("append a").quiet(), "committed nothing\n");
    assert!(cluster.pipe("append a --acks", numbered(1..=50_000)).quiet() == numbered(1..=50_000));
    for (options, lsns) in [
        ("--from 3 --to 5", 3..=5),
        ("--from 0 --to 1", 1..=1),
        ("--last 2", 49_999..=50_000),
        ("--last 2 --to 9", 8..=9),
        ("--last 99 --from 7 --to 9", 7..=9),
        ("--from 50000 --to 18446744073709551615", 50_000..=50_000),
    ] {
        assert_eq!(cluster.run(&format!("read a {options}")).quiet(), numbered(lsns), "{options}");
    }
    assert_eq!(cluster.run("read a --last 0").quiet(), "");
    assert_eq!(cluster.run("read a --from 50001").quiet(), "");
}

#[test]
fn a_writer_opens_before_any_input_and_closes_on_a_signal() {
    let cluster = with_log(Setup::AUTO);
    for (lsn, signal) in [(1, Signal::INT), (2, Signal::TERM)] {
        let mut writer = cluster.spawn("append a --acks");
        eventually("the log is open", || cluster.json("info a")["open"] == true);
        assert_eq!(writer.commit("whole"), lsn);
        writer.send("half a li");
        assert_eq!(writer.stop(signal).ends_by(signal), "");
        let info = cluster.json("info a");
        assert!(info["open"] == false && info["archived_lsn"] == lsn, "{info}");
    }
}

#[test]
fn a_wrong_expectation_disturbs_nobody() {
    let cluster = with_log(Setup::AUTO);
    cluster.pipe("append a --expect-lsn 2", "x\n").exits(4, "next LSN is 1, not 2");
    let mut writer = cluster.spawn("append a --acks --expect-lsn 1");
    assert_eq!(writer.commit("1"), 1);
    eventually("the commit shows", || cluster.json("info a")["committed_lsn"] == 1);
    cluster.pipe("append a --take-over --expect-lsn 1", "x\n").exits(4, "next LSN is 2, not 1");
    assert_eq!(writer.finish("2\n").quiet(), "2\n");
    assert_eq!(cluster.run("read a").quiet(), numbered(1..=2));
}

#[test]
fn an_open_log_without_nodes_is_read_in_part_and_closed_by_force() {
    let mut cluster = with_log(Setup::AUTO);
    cluster.pipe("append a", "1\n").ok();
    let mut writer = cluster.spawn("append a --acks");
    assert_eq!(writer.commit("2"), 2);
    cluster.kill(0..3);
    drop(writer);
    for options in ["", "--last 5"] {
        assert!(cluster.run(&format!("read a --partial {options}")).exits(0, "may be incomplete").starts_with("1\n"));
    }
    cluster.run("fence a --timeout 1s").exits(6, "log \"a\"");
    assert_eq!(cluster.json("force-close a --yes --timeout 2s")["loss_possible"], true);
    assert_eq!(cluster.json("info a")["forced_ends"].as_array().unwrap().len(), 1);
}

#[test]
fn closed_outputs_end_commands_quietly() {
    let cluster = with_log(Setup::AUTO);
    cluster.pipe("append a", numbered(1..=100)).ok();
    let closed = || std::io::pipe().unwrap().1;
    for arguments in ["read a", "read a --follow --from 101", "info a", "status", "list", "--help"] {
        Process::spawn_into(&mut cluster.command(arguments), closed().into()).wait().quiet();
    }
    for (arguments, code) in [("read missing", 3), ("nonsense", 2)] {
        assert_eq!(cluster.command(arguments).stderr(closed()).status().unwrap().code(), Some(code));
    }
}
