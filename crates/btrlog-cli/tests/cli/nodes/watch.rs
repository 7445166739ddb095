//! `status --watch`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};

use btrlog_mock::{Burst, MockStore, Quirks};
use rustix::process::Signal;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use serde_json::Value;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::process::{Process, eventually};
use crate::stores::check::command;

#[track_caller]
fn await_round(watcher: &Process, what: &str, condition: impl Fn(&Value) -> bool) {
    eventually(what, || {
        let round = watcher.json_line();
        assert!(round["unix_ms"].is_u64(), "{round}");
        condition(&round)
    });
}

#[test]
fn it_follows_nodes_and_outlasts_the_store() {
    let mut cluster = Cluster::in_memory(Setup::AUTO);
    let watcher = cluster.spawn("status --watch --interval 20ms --json");
    await_round(&watcher, "all are up", |round| round["nodes_up"] == 3 && round["tolerates"] == 1);
    cluster.kill([0, 1]);
    await_round(&watcher, "two are down", |round| round["nodes_up"] == 1 && round["has_quorum"] == false);

    let aside = cluster.directory.path().join("aside");
    fs::rename(&cluster.store, &aside).unwrap();
    await_round(&watcher, "the outage shows", |round| round["error"].is_string() && round["nodes"].is_null());
    fs::rename(&aside, &cluster.store).unwrap();
    await_round(&watcher, "the store is back", |round| round["nodes_up"] == 1);
    watcher.stop(Signal::INT).quiet();
}

#[test]
fn it_waits_for_a_bucket_that_is_down_but_not_for_credentials() {
    let mock = MockStore::with(Quirks { denies_access: true, ..Quirks::default() });
    let watch = || {
        Process::spawn(
            command(btrlog_mock::URL, "status -w --interval 20ms --json --timeout 1h").envs(mock.variables()),
        )
    };
    watch().wait().exits(9, "");

    mock.set(Quirks { burst: Some(Burst { period: 1, length: 1 }), ..Quirks::default() });
    let (watcher, impatient) = (watch(), watch());
    for watcher in [&watcher, &impatient] {
        assert!(watcher.json_line()["error"].as_str().unwrap().contains("has not answered"));
    }
    impatient.stop(Signal::INT).quiet();
    mock.set(Quirks::default());
    await_round(&watcher, "the store answers", |round| round["nodes_up"] == 0);
    watcher.stop(Signal::TERM).quiet();
}

#[test]
fn it_appends_to_a_pipe_and_ends_with_its_reader() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    cluster.run("status --interval 1s").exits(2, "--watch");
    cluster.run("status --watch --interval 0").exits(2, "--interval");
    // The long interval shows that it notices without writing.
    for (interval, rounds) in [("10ms", 3), ("1h", 1)] {
        let (reader, writer) = std::io::pipe().unwrap();
        let watcher =
            Process::spawn_into(&mut cluster.command(&format!("status --watch --interval {interval}")), writer.into());
        let lines = BufReader::new(reader).lines().map(Result::unwrap).inspect(|line| assert!(!line.contains('\x1b')));
        assert_eq!(lines.filter(|line| line.ends_with(" UTC")).take(rounds).count(), rounds);
        watcher.wait().quiet();
    }
}

#[test]
fn it_redraws_a_terminal() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let terminal = openpt(flags).unwrap();
    unlockpt(&terminal).unwrap();
    let stdout = ioctl_tiocgptpeer(&terminal, flags).unwrap();
    let watcher = Process::spawn_into(&mut cluster.command("status --watch --interval 10ms"), stdout.into());
    let lines: Vec<_> = BufReader::new(File::from(terminal)).lines().take(4).map(Result::unwrap).collect();
    assert!(lines[0].starts_with("\x1b[H\x1b[J") && lines[2].starts_with("\x1b[H\x1b[J"), "{lines:?}");
    drop(watcher);
}
