//! Stores that misbehave, and writers that stall in them.

use std::fs;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Instant;

use btrlog_mock::{MockStore, Quirks};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::process::Signal;

use crate::harness::cluster::{Cluster, JOURNAL_SIZE, Setup};
use crate::harness::process::{PATIENCE, Process, eventually, is_running, numbered};
use crate::stores::check::command;

#[test]
fn a_store_that_ignores_conditions_is_refused_before_any_data() {
    // Deletions are ignored, so that they hide nothing.
    let keeping = Quirks { ignores_deletes: true, ..Quirks::default() };
    for (quirks, feature) in [
        (
            Quirks { ignores_if_none_match: true, ignores_if_match: true, ..keeping },
            "create-only writes (If-None-Match)",
        ),
        (Quirks { ignores_if_match: true, ..keeping }, "compare-and-swap (If-Match)"),
    ] {
        let assert_only_checked = |mock: &MockStore| {
            let keys = mock.keys();
            assert!(keys.len() == 2 && keys.iter().all(|key| key.contains("/check-")), "{keys:?}");
        };
        for mode in ["bucket", "chain"] {
            let mock = MockStore::with(quirks);
            let mut create = command(btrlog_mock::URL, &format!("create a --mode {mode}"));
            assert_eq!(Process::spawn(create.envs(mock.variables())).wait().exits(2, &format!("lacks {feature}")), "");
            assert_only_checked(&mock);
        }
        let mock = MockStore::with(quirks);
        let cluster = Cluster::start_with(Setup::AUTO, 0, "--store s3://bucket/wal");
        let node = Process::spawn(cluster.node_command(0).envs(mock.variables()));
        assert_eq!(node.wait().exits(2, &format!("lacks {feature}")), "");
        assert_only_checked(&mock);
        assert!(!cluster.node_directory(0).join("journal").exists());
    }
}

fn entries(directory: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// A swap writes the next version's body, and then renames the head.
fn has_unfinished_swap(document: &Path) -> bool {
    let names: Vec<_> = entries(document).map(|path| path.file_name().unwrap().display().to_string()).collect();
    let newest =
        |kind| names.iter().filter_map(|name| name.strip_prefix(kind)?.split_once('-')?.0.parse::<u64>().ok()).max();
    newest("head-").zip(newest("body-")).is_some_and(|(head, body)| body > head)
}

/// Pauses the process when a swap shows. Returns whether that caught it in the middle; if not, it runs on.
fn pause_in_swap(process: &Process, document: &Path, is_too_late: impl Fn() -> bool) -> bool {
    let (began, pid) = (Instant::now(), process.pid());
    while !has_unfinished_swap(document) {
        if is_too_late() || !is_running(pid) {
            return false;
        }
        assert!(began.elapsed() < PATIENCE, "the writer is stuck: {}", process.stderr());
    }
    process.signal(Signal::STOP);
    let is_still = |task: PathBuf| {
        fs::read_to_string(task.join("stat")).map_or(true, |stat| stat.contains(") T ") || stat.contains(") Z "))
    };
    eventually("all its threads have stopped", || entries(format!("/proc/{pid}/task")).all(is_still));
    // Nodes swap manifests too, so the process must be the one that has the folder open.
    let is_inside = entries(format!("/proc/{pid}/fd")).any(|fd| fs::read_link(fd).is_ok_and(|path| path == document));
    let is_caught = is_inside && has_unfinished_swap(document);
    if !is_caught {
        process.signal(Signal::CONT);
    }
    is_caught
}

#[test]
fn a_writer_paused_in_a_manifest_write_does_not_block_a_takeover() {
    let cluster = Cluster::in_memory(Setup::AUTO);
    cluster.run("create a").ok();
    let document = Path::new(&cluster.store).join("logs/a@log/.manifest.doc").canonicalize().unwrap();
    let mut lsn = 0;
    let mut commit = |writer: &mut Process| {
        lsn += 1;
        assert_eq!(writer.commit(&lsn.to_string()), lsn);
    };

    for is_closing in [false, true] {
        let mut caught = None;
        eventually("a writer is caught in a swap", || {
            let before: Vec<_> = entries(&document).filter(|path| path.to_str().unwrap().contains("/head-")).collect();
            let mut writer = cluster.spawn("append a --acks");
            if is_closing {
                commit(&mut writer);
                drop(writer.take_stdin());
            }
            if pause_in_swap(&writer, &document, || !is_closing && !before.iter().any(|head| head.exists())) {
                caught = Some(writer);
            } else if is_closing {
                writer.wait().ok();
            } else {
                writer.finish("").ok();
            }
            caught.is_some()
        });

        let mut successor = cluster.spawn("append a --acks --take-over");
        commit(&mut successor);
        let epoch = cluster.json("info a")["epoch"].clone();
        // One that had not opened yet finds the log in use.
        let (code, message) = if is_closing { (5, "fenced") } else { (4, "log \"a\"") };
        assert_eq!(caught.unwrap().stop(Signal::CONT).exits(code, message), "");
        commit(&mut successor);
        assert_eq!(cluster.json("info a")["epoch"], epoch);
        successor.finish("").ok();
    }
    assert_eq!(cluster.run("read a").quiet(), numbered(1..=lsn));
    assert_eq!(cluster.json("verify a")["ok"], true);
}

#[test]
fn status_names_a_log_that_cannot_be_archived_until_it_can() {
    const RECORD_SIZE: u64 = 1 << 20;
    let cluster = Cluster::start(Setup::AUTO);
    cluster.run("create quiet").ok();
    cluster.run("create stuck --segment-size 1M").ok();
    cluster.pipe("append stuck", "first\n").ok();
    let mut folders = entries(Path::new(&cluster.store).join("logs/stuck@log")).map(|folder| folder.join("seg"));
    let (segments, aside) = (folders.find(|it| it.exists()).unwrap(), cluster.directory.path().join("aside"));
    let mut writer = cluster.spawn(&format!("append stuck --acks --timeout {}", PATIENCE.as_secs()));
    assert_eq!(writer.commit("second"), 2);
    // A file in place of the folder for its segments makes their uploads fail.
    fs::rename(&segments, &aside).unwrap();
    fs::write(&segments, "").unwrap();

    let count = 2 * JOURNAL_SIZE / RECORD_SIZE;
    let writer = thread::spawn(move || writer.finish(("x".repeat(RECORD_SIZE as usize) + "\n").repeat(count as usize)));
    eventually("the log is throttled", || cluster.status_of(0)["throttled_log"] == "stuck");
    eventually("the table says so", || cluster.run("status").ok().contains("up, throttles \"stuck\""));
    assert_eq!(cluster.status_of(0)["refuses_logs"], false);
    assert_eq!(cluster.pipe("append quiet", "1\n").ok(), "committed 1..1\n");

    // In one step, or an upload could make a new folder in between.
    renameat_with(CWD, &aside, CWD, &segments, RenameFlags::EXCHANGE).unwrap();
    assert_eq!(writer.join().unwrap().ok(), numbered(3..=count + 2));
    assert_eq!(cluster.json("verify stuck")["last_lsn"], count + 2);
    eventually("the throttling is over", || cluster.status_of(0)["throttled_log"].is_null());
}
