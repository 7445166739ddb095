//! Standbys and queues of `append`. A lease that must not run out lasts an hour, so that no test depends on speed.

use std::time::Duration;

use btrlog_mock::{Burst, Latency, Mishap, MockStore, Quirks};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::process::{Process, eventually, is_running, numbered};

macro_rules! in_both_modes {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            #[test]
            fn quorum() {
                super::$scenario(&super::with_log("quorum"));
            }

            #[test]
            fn bucket() {
                super::$scenario(&super::with_log("bucket"));
            }
        }
    )*};
}

in_both_modes!(
    one_standby_wins_after_each_kill,
    a_signal_ends_a_standby_and_makes_a_holder_hand_over,
    a_paused_holder_finds_out_without_any_input,
    queued_appends_all_get_through_in_one_piece,
    a_takeover_can_depend_on_the_epoch,
);

fn with_log(mode: &str) -> Cluster {
    let cluster = Cluster::start_with(Setup::AUTO, if mode == "quorum" { 3 } else { 0 }, "--memory-only");
    cluster.run(&format!("create a --mode {mode}")).quiet();
    cluster
}

fn holder(cluster: &Cluster) -> Value {
    cluster.json("info a")["holder"].take()
}

/// Starts an `append`, and returns once it has said whom it waits for.
#[track_caller]
fn waiting(cluster: &Cluster, arguments: &str) -> Process {
    let process = cluster.spawn(&format!("append a {arguments}"));
    eventually("it says that it waits", || process.stderr().contains("waiting until"));
    process
}

/// The holder under test has the short lease. Whoever takes over with the long one stays, however slow the machine.
fn one_standby_wins_after_each_kill(cluster: &Cluster) {
    let mut acked = Vec::new();
    for round in 0..3 {
        let mut victim = cluster.spawn("append a --acks --standby --lease 300ms");
        acked.push((victim.commit(&format!("victim {round}")), format!("victim {round}")));
        let mut standbys: Vec<_> = (0..3)
            .map(|number| {
                let name = format!("standby-{round}-{number}");
                let mut standby = cluster.spawn(&format!("append a --acks --standby --lease 1h --name {name}"));
                standby.send(&format!("{name}\n"));
                (name, standby)
            })
            .collect();
        // On a machine that stalls the victim for its lease, one may win without a word.
        eventually("they wait", || {
            standbys.iter().all(|it| it.1.stderr().contains("waiting")) || !is_running(victim.pid())
        });
        victim.signal(Signal::KILL);

        let mut place = None;
        eventually("a standby holds the log", || {
            let holder = holder(cluster);
            place = standbys.iter().position(|(name, _)| holder["name"] == **name);
            place.is_some()
        });
        let (name, mut winner) = standbys.swap_remove(place.unwrap());
        acked.push((winner.line().parse().unwrap(), name.clone()));
        for count in 0..10 {
            acked.push((winner.commit(&format!("{name} {count}")), format!("{name} {count}")));
        }
        for (_, loser) in standbys {
            let outcome = loser.stop(Signal::TERM);
            assert_eq!((outcome.code, &*outcome.stdout), (None, &b""[..]), "{}", outcome.stderr);
        }
        winner.finish("").ok();
    }
    // So nothing is lost, and no loser has appended.
    let log = cluster.run("read a").quiet();
    assert_eq!((1..).zip(log.lines().map(String::from)).collect::<Vec<(u64, _)>>(), acked);
}

fn a_signal_ends_a_standby_and_makes_a_holder_hand_over(cluster: &Cluster) {
    let mut first = cluster.spawn("append a --acks --standby --lease 1h --name first");
    assert_eq!(first.commit("1"), 1);
    for (signal, flag) in [(Signal::INT, "--standby"), (Signal::TERM, "--wait")] {
        // What it leaves in the pipe shows that it has read nothing.
        let (stdin, mut feed) = std::io::pipe().unwrap();
        std::io::Write::write_all(&mut feed, b"unread\n").unwrap();
        let mut command = cluster.command(&format!("append a {flag}"));
        let standby = Process::spawn_from(&mut command, stdin.try_clone().unwrap().into());
        eventually("it says that it waits", || standby.stderr().ends_with('\n'));
        let note = "log \"a\": waiting until \"first\" closes it, or is silent for its lease of 3600s\n";
        assert_eq!(standby.stop(signal).ends_by_saying(signal, note), "");
        drop(feed);
        assert_eq!(std::io::read_to_string(stdin).unwrap(), "unread\n");
    }

    let mut second = waiting(cluster, "--acks --standby");
    assert_eq!(first.commit("2"), 2);
    assert_eq!(first.stop(Signal::TERM).code, None);
    assert_eq!(second.commit("3"), 3);
    let holder = holder(cluster);
    assert!(holder["name"].as_str().unwrap().ends_with(&format!(":{}", second.pid())), "{holder}");
    assert_eq!(holder["lease_ms"], 3000);
    second.finish("").ok();
    assert_eq!(cluster.run("read a").quiet(), numbered(1..=3));
}

fn a_paused_holder_finds_out_without_any_input(cluster: &Cluster) {
    let mut first = cluster.spawn("append a --acks --lease 300ms");
    assert_eq!(first.commit("1"), 1);
    first.signal(Signal::STOP);
    eventually("its silence shows", || holder(cluster)["silence_ms"].as_u64().is_some_and(|ms| ms > 300));
    assert_eq!(cluster.pipe("append a --wait", "2\n").ok(), "committed 2..2\n");
    let outcome = first.stop(Signal::CONT);
    assert_eq!(outcome.exits(5, "fenced"), "");
    assert_eq!(outcome.stderr.lines().count(), 1, "{}", outcome.stderr);
    assert_eq!(cluster.run("read a").quiet(), numbered(1..=2));
}

fn queued_appends_all_get_through_in_one_piece(cluster: &Cluster) {
    let mut dead = cluster.spawn("append a --acks");
    assert_eq!(dead.commit("first"), 1);
    dead.signal(Signal::KILL);
    cluster.pipe("append a", "x\n").exits(4, "--wait or --standby");

    let queue: Vec<_> = (0..4)
        .map(|number| {
            let input = numbered(number * 1000..=number * 1000 + 499);
            let mut append =
                cluster.spawn(if number == 0 { "append a --wait --json --atomic" } else { "append a --wait --json" });
            append.send(&input);
            drop(append.take_stdin());
            (append, input)
        })
        .collect();
    for (append, _) in &queue {
        eventually("it says why it may wait for ever", || append.stderr().contains("no lease, so it is never evicted"));
    }
    assert_eq!(cluster.json("fence a")["end_lsn"], 1);
    for (append, input) in queue {
        let outcome = append.wait();
        let (first, last) = (&outcome.json()["first_lsn"], &outcome.json()["last_lsn"]);
        assert_eq!(outcome.stderr.lines().count(), 1, "{}", outcome.stderr);
        assert_eq!(cluster.run(&format!("read a --from {first} --to {last}")).quiet(), input);
    }
    assert_eq!(cluster.json("info a")["committed_lsn"], 2001);
}

fn a_takeover_can_depend_on_the_epoch(cluster: &Cluster) {
    let stale = cluster.json("info a")["epoch"].take();
    let mut first = cluster.spawn("append a --acks --lease 300ms");
    assert_eq!(first.commit("1"), 1);
    cluster.pipe(&format!("append a --take-over --if-epoch {stale}"), "x\n").exits(4, "epoch");
    assert_eq!(first.commit("2"), 2);
    let epoch = cluster.json("info a")["epoch"].take();
    assert_eq!(cluster.pipe(&format!("append a --take-over --if-epoch {epoch}"), "3\n").quiet(), "committed 3..3\n");
    first.wait().exits(5, "fenced");
}

#[test]
fn a_store_outage_alone_moves_nobody() {
    let mock = MockStore::start(Latency::None);
    let cluster = Cluster::start_with(Setup::AUTO, 0, "").on_mock(&mock);
    cluster.run("create a --mode bucket").ok();
    let mut first = cluster.spawn("append a --acks --standby --lease 1s --name first");
    assert_eq!(first.commit("1"), 1);
    let standby = waiting(&cluster, "--acks --standby --lease 1s");
    let epoch = cluster.json("info a")["epoch"].take();

    mock.set(Quirks { burst: Some(Burst { period: 1, length: 1 }), ..Quirks::default() });
    first.send("2\n");
    // The sleeps let the outage outlast the lease, and give a standby that had counted it the time to strike.
    std::thread::sleep(Duration::from_millis(1500));
    assert!(mock.statistics().put_off > 0);
    mock.set(Quirks::default());
    assert_eq!(first.line(), "2");
    std::thread::sleep(Duration::from_millis(1200));
    assert_eq!(first.commit("3"), 3);
    let info = cluster.json("info a");
    assert!(info["epoch"] == epoch && info["holder"]["name"] == "first", "{info}");
    assert_eq!(standby.stop(Signal::TERM).code, None);
    first.finish("").ok();
}

/// Otherwise it would hold the log without a lease, and nobody in the queue would ever get it.
#[test]
fn a_signal_in_the_middle_of_its_claim_leaves_the_log_free() {
    let mock = MockStore::start(Latency::None);
    let cluster = Cluster::start_with(Setup::AUTO, 0, "").on_mock(&mock);
    cluster.run("create a --mode bucket").ok();
    mock.set(Quirks { mishap: Some((1, Mishap::AnswerLate(Duration::from_millis(200)))), ..Quirks::default() });
    let append = cluster.spawn("append a --wait");
    eventually("its claim has landed", || cluster.json("info a")["open"] == true);
    assert_eq!(append.stop(Signal::TERM).code, None);
    assert_eq!(cluster.json("info a")["open"], false);
}

#[test]
fn info_shows_the_holder_and_keeps_its_name_as_text() {
    let cluster = with_log("quorum");
    assert_eq!(holder(&cluster), Value::Null);
    assert!(!cluster.run("info a").quiet().contains("holder"));
    let name = "zürich \"1\"\\ \u{202e}";
    let mut command = cluster.command("append a --acks --lease 90s --address http://a:80/?b");
    let mut writer = Process::spawn(command.args(["--name", name]));
    writer.commit("1");
    let mut shown = holder(&cluster);
    assert!(shown["silence_ms"].take().is_u64());
    assert_eq!(shown, json!({ "name": name, "address": "http://a:80/?b", "lease_ms": 90_000, "silence_ms": null }));
    let text = cluster.run("info a").quiet();
    for part in [r#""zürich \"1\"\\ \u{202e}" at "http://a:80/?b""#, "90s; silent for "] {
        assert!(text.contains(part), "{text}");
    }
    writer.finish("").quiet();
    assert_eq!(holder(&cluster), Value::Null);
}

#[test]
fn what_cannot_work_is_refused_and_fences_nobody() {
    let cluster = with_log("bucket");
    cluster.run("create chain --mode chain").ok();
    cluster.run("create wide --mode bucket --shards 2").ok();
    let mut writer = cluster.spawn("append a --acks");
    assert_eq!(writer.commit("1"), 1);
    for (arguments, message) in [
        ("a --standby --take-over", "cannot be used with"),
        ("a --wait --take-over", "cannot be used with"),
        ("a --wait --standby", "cannot be used with"),
        ("a --standby --atomic", "use --wait --lease"),
        ("a --wait --if-epoch 1", "add --take-over"),
        ("a --take-over --lease 10ms", "lease"),
        ("a --standby --lease 2h", "lease"),
        ("a --take-over --name=", "name"),
        ("a --take-over --address \u{1b}[2J", "address"),
        ("chain --wait", "drop --wait"),
        ("chain --standby", "drop --standby"),
        ("chain --lease 1s --atomic", "drop --lease"),
        ("wide --standby", "choose one with --shard"),
    ] {
        // Its input stays open, so none of them waits for that.
        assert_eq!(cluster.spawn(&format!("append {arguments}")).wait().exits(2, message), "", "{arguments}");
    }
    // The holder may still get to a later LSN, but not back to an earlier one.
    cluster.pipe("append a --wait --expect-lsn 1", "x\n").exits(4, "next LSN is 2, not 1");
    let next = waiting(&cluster, "--wait --expect-lsn 3");
    assert_eq!(writer.finish("2\n").quiet(), "2\n");
    assert_eq!(next.finish("3\n").ok(), "committed 3..3\n");
    assert_eq!(cluster.pipe("append wide --shard 1 --standby", "1\n").ok(), "committed 1..1\n");
}
