//! `consumer`, and `read --consumer`.

use std::fs::File;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::process::{Process, eventually, numbered};
use crate::logs::{in_every_mode, with_log};

in_every_mode!(a_consumer_goes_on_where_it_stopped);

/// It is null if there is none.
fn position(cluster: &Cluster) -> Value {
    cluster.json("consumer list a")["consumers"][0]["next_lsn"].clone()
}

fn a_consumer_goes_on_where_it_stopped(mode: &str) {
    let cluster = with_log(mode, "");
    let read = |options: &str| cluster.run(&format!("read a --consumer c {options}")).quiet();
    assert_eq!(read(""), "");
    cluster.pipe("append a", numbered(1..=3)).ok();
    cluster.pipe("append a --atomic", numbered(4..=6)).ok();
    assert_eq!([read("--to 2"), read("--to 5"), read(""), read("")], ["1\n2\n", "3\n4\n5\n", "4\n5\n6\n", ""]);

    let (mut writer, follower) = (cluster.spawn("append a --acks"), cluster.spawn("read a --consumer c --follow"));
    for lsn in 7..=9 {
        assert_eq!((writer.commit(&lsn.to_string()), follower.line()), (lsn, lsn.to_string()));
        if lsn == 8 {
            eventually("an idle follower has saved", || position(&cluster) == 9);
        }
    }
    assert_eq!(follower.stop(Signal::TERM).quiet(), "");
    assert_eq!(position(&cluster), 10);
}

#[test]
fn a_key_that_only_reads_can_keep_consumers() {
    let cluster = Cluster::in_memory(Setup::AUTO.secure());
    cluster.run("key issue --secret secret --prefix a --rights read --out reader").ok();
    cluster.run("create a").ok();
    cluster.pipe("append a", numbered(1..=5)).ok();
    let run = |command: &str| cluster.run(&format!("{command} --key reader"));
    assert_eq!(run("consumer list a").quiet(), "");
    run("consumer show a c").exits(3, "no consumer \"c\"");
    run("consumer save a c --at 4 --expire 1h").quiet();
    run("consumer save a é/.. --at 2").quiet();
    let before = run("consumer show a c --json").json();
    assert_eq!(run("read a --consumer c").quiet(), "4\n5\n");
    let after = run("consumer show a c --json").json();
    assert!(after["next_lsn"] == 6 && after["expires_at"].as_str() > before["expires_at"].as_str(), "{after}");
    let listed = run("consumer list a").quiet();
    assert!(listed.lines().count() == 3 && listed.contains("é/..") && listed.ends_with("never\n"), "{listed}");
    run("consumer remove a c").quiet();
    assert_eq!(run("consumer list a --json").json()["consumers"][0]["consumer"], "é/..");

    run("consumer save a brief --at 1 --expire 1ms").quiet();
    eventually("it has expired", || run("consumer show a brief").code == Some(3));
    run(&format!("read a --consumer {}", "x".repeat(65))).exits(2, "1 to 64 bytes");
    cluster.run("trim a --before 3").ok();
    run("read a --consumer é/..").exits(7, "btrlog consumer save");
}

#[test]
fn an_idle_follower_puts_off_its_expiry() {
    let cluster = with_log("bucket", "");
    cluster.run("consumer save a c --at 1 --expire 1h").ok();
    let saved_at = || cluster.json("consumer show a c")["saved_at"].take();
    let (before, _follower) = (saved_at(), cluster.spawn("read a --consumer c --follow"));
    eventually("it has saved", || saved_at() != before);
}

#[test]
fn a_consumer_never_passes_what_was_written() {
    let cluster = with_log("bucket", "");
    cluster.pipe("append a", numbered(1..=50_000)).ok();
    let command = || cluster.command("read a --consumer c");
    let closed = std::io::pipe().unwrap().1;
    Process::spawn_into(&mut command(), closed.into()).wait().quiet();
    let full = File::options().write(true).open("/dev/full").unwrap();
    Process::spawn_into(&mut command(), full.into()).wait().exits(1, "stdout cannot be written");
    assert_eq!(position(&cluster), json!(null));

    // The pipe takes some, and then the command is stuck.
    let (mut reader, writer) = std::io::pipe().unwrap();
    let stuck = Process::spawn_into(&mut command(), writer.into());
    let mut printed = vec![0; 100_000];
    std::io::Read::read_exact(&mut reader, &mut printed).unwrap();
    eventually("it is stuck", || stuck.is_writing());
    stuck.stop(Signal::TERM).ends_by(Signal::TERM);
    let printed = String::from_utf8(printed).unwrap() + &std::io::read_to_string(reader).unwrap();
    let next = position(&cluster).as_u64().unwrap();
    assert!(next > 1 && printed.starts_with(&numbered(1..=next - 1)), "it is at {next}");

    cluster.pipe("append a --format raw", "two\nlines").ok();
    assert!(cluster.run("read a --consumer c").exits(2, "has a newline") == numbered(next..=50_000));
    assert_eq!(position(&cluster), 50_001);
}
