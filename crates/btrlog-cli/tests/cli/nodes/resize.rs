//! Restarting a node with another number of threads, or another size of journal.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use btrlog_mock::{Burst, MockStore, Quirks};
use rustix::process::Signal;
use serde_json::Value;

use crate::harness::cluster::{Cluster, Setup, private_address};
use crate::harness::disks::SmallDisk;
use crate::harness::files::{self, BLOCK};
use crate::harness::load::Load;
use crate::harness::process::{BINARY, Outcome, Process, numbered};

crate::end_to_end!(nodes_are_resized_in_turn_under_load);

const TWO: &str = "--threads 2 --journal-size 128M";

fn threads(cluster: &Cluster, index: usize) -> usize {
    cluster.nodes[index].ready["ports"].as_array().unwrap().len()
}

/// The peers remember each region's position throughout, and the writer and the follower each thread's port.
fn nodes_are_resized_in_turn_under_load(setup: Setup) {
    let mut cluster = Cluster::start_with(setup, 0, "--restless");
    cluster.journal_size = None;
    let places = [0, 1, 2].map(|host| format!("--listen {}", private_address(host)));
    places.iter().for_each(|place| _ = cluster.add(None, &format!("{place} {TWO}")));
    let mut load = Load::start(&cluster, 1, "");
    let writer = load.writer(&cluster, "");
    for (index, count) in [(0, 1), (1, 3), (2, 1), (0, 2)] {
        let id = cluster.nodes[index].id();
        cluster.kill([index]);
        // From the second turn on, these need the node that has just been resized.
        writer.await_commits();
        cluster.set_arguments(index, &format!("{} --threads {count} --journal-size {}M", places[index], 64 * count));
        cluster.restart([index]);
        assert_eq!((cluster.nodes[index].id(), threads(&cluster, index)), (id, count));
    }
    writer.await_commits();
    writer.finish();
    load.check(&cluster);
}

/// One node, whose store is down, with the only copy of the log `a`.
struct Alone {
    writer: Process,
    records: String,
    id: String,
    cluster: Cluster,
    store: MockStore,
}

impl Alone {
    fn start(arguments: &str) -> Alone {
        Alone::start_after(arguments, |_| {})
    }

    fn start_after(arguments: &str, prepare: impl FnOnce(&Cluster)) -> Alone {
        let store = MockStore::with(Quirks::default());
        let mut cluster =
            Cluster::start_with(Setup::PORTABLE, 0, &format!("--listen {}", private_address(0))).on_mock(&store);
        cluster.journal_size = None;
        prepare(&cluster);
        cluster.add(None, arguments);
        cluster.run("create a --replicas 1").ok();
        let (writer, id) = (cluster.spawn("append a --acks --timeout 10min"), cluster.nodes[0].id());
        let mut alone = Alone { writer, records: String::new(), id, cluster, store };
        (1..=20).for_each(|number| alone.commit(&format!("record {number:02}")));
        alone.store.set(Quirks { burst: Some(Burst { period: 1, length: 1 }), ..Quirks::default() });
        alone
    }

    fn commit(&mut self, record: &str) {
        self.records += &format!("{record}\n");
        assert_eq!(self.writer.commit(record), self.records.lines().count() as u64);
    }

    fn path(&self, name: &str) -> PathBuf {
        self.cluster.node_directory(0).join(name)
    }

    fn command(&mut self, arguments: &str) -> Command {
        self.cluster.kill([0]);
        self.cluster.set_arguments(0, &format!("--timeout 20ms {arguments}"));
        self.cluster.node_command(0)
    }

    /// For a start that does not get as far as serving.
    fn fail(&mut self, arguments: &str) -> Outcome {
        Process::spawn(&mut self.command(arguments)).wait()
    }

    #[track_caller]
    fn assert_refused(&mut self, mut command: Command, code: i32, message: &str) {
        let before = files::fingerprint(self.path(""));
        Process::spawn(&mut command).wait().exits(code, message);
        assert_eq!(files::fingerprint(self.path("")), before);
    }

    /// It comes back as the same node, with a journal of `count` regions and `mebibytes`, and nothing left over.
    #[track_caller]
    fn assert_restarts(&mut self, arguments: &str, count: usize, mebibytes: u64) {
        self.command(arguments);
        self.cluster.restart([0]);
        assert_eq!((&self.cluster.nodes[0].id(), threads(&self.cluster, 0)), (&self.id, count));
        // Or a log could slip from a region that is still to be read into one that has been.
        self.cluster.pause(0);
        assert_eq!(self.inspect()["size"], mebibytes << 20);
        self.cluster.resume(0);
        assert!(!self.path("journal.resize").exists());
    }

    /// Also checks that the directory has every record.
    #[track_caller]
    fn inspect(&self) -> Value {
        assert!(self.cluster.run("inspect node-0 --records --log a").ok() == self.records, "records are missing");
        self.cluster.json("inspect node-0")
    }

    /// Kills the node in a resize, when its journal is wiped and not filled yet.
    fn interrupt(&mut self, arguments: &str) {
        assert_eq!(self.fail(&format!("{arguments} --crash-in-resize 8")).code, None);
        let journal = self.inspect()["identity"]["journal"].take();
        assert!(journal["resize"].is_object());
        let journal = journal["path"].as_str().map_or(self.path("journal"), PathBuf::from);
        assert!(!fs::read(journal).unwrap()[..1 << 20].windows(6).any(|bytes| bytes == b"record"));
    }

    /// The store comes back, and gets the log from the node.
    fn finish(mut self) {
        self.commit("last");
        drop(self.writer);
        self.store.set(Quirks::default());
        self.cluster.run("fence a").ok();
        self.cluster.kill([0]);
        assert!(self.cluster.run("read a").quiet() == self.records, "records are missing");
    }

    /// For a node that must take a new id, which needs the store. Returns its warnings, and stops it before anybody
    /// closes the log.
    fn restart_as_new(&mut self, arguments: &str) -> String {
        self.writer.signal(Signal::KILL);
        self.store.set(Quirks::default());
        self.cluster.set_arguments(0, arguments);
        self.cluster.restart([0]);
        assert_ne!(self.cluster.nodes[0].id(), self.id);
        assert!(!self.path("journal.resize").exists());
        self.cluster.terminate(0).stderr
    }

    fn held(&self) -> Value {
        self.cluster.json("inspect node-0")["logs"][0]["held"].take()
    }
}

#[test]
fn the_only_copy_survives_while_the_store_is_down_and_its_writer_goes_on() {
    let mut alone = Alone::start(&format!("{TWO} --restless"));
    alone.commit(&"large ".repeat(500_000));
    for (arguments, count, mebibytes) in [
        ("--threads 3 --journal-size 192M --restless", 3, 192),
        ("", 3, 192),
        ("--threads 1", 1, 192),
        ("--threads 2 --restless", 2, 192),
        ("--journal-size 128M", 2, 128),
        // Too small for the threads that it had.
        ("--journal-size 64M", 1, 64),
    ] {
        alone.assert_restarts(arguments, count, mebibytes);
        alone.commit(arguments);
    }
    alone.finish();
}

#[test]
fn a_kill_or_a_torn_write_at_any_step_loses_nothing() {
    let mut alone = Alone::start("--threads 1 --journal-size 64M");
    let (mut undone, mut resumed) = (0, 0);
    for writes in 1.. {
        let node = Process::spawn(&mut alone.command(&format!("{TWO} --crash-in-resize {writes}")));
        if node.next_line().is_some() {
            break;
        }
        assert_eq!(node.wait().code, None);
        let journal = alone.inspect()["identity"]["journal"].take();
        // A power cut may also have garbled whatever was being written.
        let garble = |name| (1..4).for_each(|block| files::alter(&alone.path(name), block * BLOCK, |it| it.fill(7)));
        if journal["resize"].is_object() {
            garble("journal");
            resumed += 1;
        } else if alone.path("journal.resize").exists() {
            garble("journal.resize");
        }
        if journal["resize"].is_null() && journal["size"] == 64 << 20 {
            alone.assert_restarts("", 1, 64);
            undone += 1;
        } else if writes % 2 == 0 {
            alone.assert_restarts("", 2, 128);
        }
        // After the other kills, this turns back a resize that is half done.
        alone.assert_restarts("--threads 1 --journal-size 64M", 1, 64);
    }
    assert!(undone >= 5 && resumed >= 9, "{undone} kills came before the journal was given up, and {resumed} after");
    alone.assert_restarts("", 2, 128);
    alone.finish();
}

#[test]
fn records_that_do_not_fit_are_refused_with_a_size_that_does() {
    let mut alone = Alone::start("--threads 1 --journal-size 128M");
    (0..9).for_each(|_| alone.commit(&"x".repeat(4 << 20)));
    let command = alone.command("--threads 2");
    let advice = "raise --journal-size to 256MiB, or start it with --threads 1 --journal-size 128MiB";
    alone.assert_refused(command, 2, advice);
    alone.assert_restarts("--threads 2 --journal-size 256MiB", 2, 256);
    alone.finish();
}

#[test]
fn a_start_that_cannot_work_is_refused_before_the_resize() {
    let mut alone = Alone::start(TWO);
    let elsewhere = alone.cluster.directory.path().join("elsewhere");
    for (arguments, code, message) in [
        ("--threads 22", 2, "lower --threads"),
        ("--threads 3 --journal-size 192M --thread-ports 65535", 2, "lower --thread-ports"),
        ("--threads 1 --journal node-0/journal.resize", 2, "give another --journal"),
    ] {
        let command = alone.command(arguments);
        alone.assert_refused(command, code, message);
    }
    alone.cluster.set_arguments(0, &format!("--threads 1 --store {}", elsewhere.display()));
    alone.assert_refused(alone.cluster.node_command(0), 4, "belongs to another store");

    // The limit stops first the copy, and then the journal's growth.
    for kibibytes in [4, 130 << 10] {
        let node = alone.command("--threads 3 --journal-size 192M --log-level error");
        let mut limited = Command::new("bash");
        limited.args(["-c", &format!("ulimit -f {kibibytes}; exec \"$@\""), "bash", BINARY]).args(node.get_args());
        limited.env_clear().envs(node.get_envs().filter_map(|(name, value)| Some((name, value?))));
        alone.assert_refused(limited, 1, "free some space, or start it with --threads 2 --journal-size 128MiB");
    }
    alone.assert_restarts("", 2, 128);
    alone.finish();
}

#[test]
#[ignore = "needs root, mkfs.ext4 and a loop device"]
fn a_resize_is_refused_on_a_full_disk_and_needs_room_only_for_the_records() {
    for disk in [SmallDisk::tmpfs(140), SmallDisk::ext4(170)] {
        let mut alone = Alone::start_after(TWO, |cluster| symlink(&disk.path, cluster.node_directory(0)).unwrap());
        let command = alone.command("--journal-size 256M");
        alone.assert_refused(command, 1, "has only");
        disk.fill();
        let command = alone.command("--threads 1");
        alone.assert_refused(command, 1, "free some space");
        alone.assert_restarts("", 2, 128);

        // Once it has begun, it needs no more.
        fs::remove_file(disk.path.join("filler")).unwrap();
        alone.interrupt("--threads 1");
        disk.fill();
        alone.assert_restarts("", 1, 128);
        alone.finish();
    }
}

#[test]
fn damage_costs_the_identity_and_no_more_records_than_without_a_resize() {
    let mut alone = Alone::start(TWO);
    alone.cluster.terminate(0).ok();
    files::flip(&alone.path("journal"), files::locate(&alone.path("journal"), "record 05"), 1);
    assert!(alone.restart_as_new("--threads 1").contains("damaged"));
    let lsns = |first: u64, last: u64| serde_json::json!({ "first_lsn": first, "last_lsn": last });
    assert_eq!(alone.held(), Value::from(vec![lsns(1, 4), lsns(6, 20)]));
}

#[test]
fn an_interrupted_resize_needs_its_copy_but_not_the_journal_or_the_identity() {
    let outside = crate::harness::process::scratch();
    let journal = outside.path().join("journal");
    let mut alone = Alone::start(&format!("{TWO} --journal {}", journal.display()));
    alone.interrupt("--threads 1");
    assert!(alone.cluster.run("inspect node-0/journal.resize --records").ok() == alone.records);
    let (copy, aside) = (alone.path("journal.resize"), outside.path().join("aside"));
    fs::rename(&copy, &aside).unwrap();
    let command = alone.command("");
    alone.assert_refused(command, 4, "put it back");
    fs::rename(&aside, &copy).unwrap();
    // The path has come to mean another disk.
    fs::write(&journal, [7; 8192]).unwrap();
    alone.fail("").exits(4, "not this node's journal");
    fs::write(&journal, "").unwrap();
    alone.assert_restarts("", 1, 128);
    alone.finish();

    let mut alone = Alone::start(TWO);
    alone.interrupt("--threads 1");
    let held = alone.held();
    fs::remove_file(alone.path("identity")).unwrap();
    assert!(alone.restart_as_new("").contains("identity file is missing"));
    assert_eq!(alone.held(), held);
}

#[test]
fn a_copy_that_is_damaged_or_emptied_costs_the_identity() {
    for (is_emptied, warning) in [(false, "damaged"), (true, "cut short")] {
        let mut alone = Alone::start(TWO);
        alone.interrupt("--threads 1");
        let copy = alone.path("journal.resize");
        if is_emptied {
            files::truncate(&copy, 0)
        } else {
            files::flip(&copy, files::locate(&copy, "record 05"), 1)
        }
        alone.cluster.run("inspect node-0").exits(8, "");
        assert!(alone.restart_as_new("").contains(warning));
    }
}

#[test]
fn a_machine_with_fewer_cores_changes_nothing_unasked() {
    let mut cluster = Cluster::start_with(Setup::AUTO, 0, "");
    cluster.journal_size = None;
    cluster.add(None, TWO);
    // The node inherits this thread's one core.
    btrlog_io::pin_thread(btrlog_io::allowed_cores().unwrap()[0]).unwrap();
    cluster.set_arguments(0, "--pin");
    cluster.restart([0]);
    let stderr = cluster.nodes[0].process().stderr();
    assert!(threads(&cluster, 0) == 2 && stderr.contains("none is pinned") && !stderr.contains("resizing"), "{stderr}");
    cluster.run("create a --replicas 1").ok();
    cluster.pipe("append a", numbered(1..=3)).ok();
    assert_eq!(cluster.run("read a").quiet(), numbered(1..=3));
}
