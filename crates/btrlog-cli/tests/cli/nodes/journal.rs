//! What a node makes of junk, of restarts, and of a journal that is damaged or fails.

use std::fs::{self, File};
use std::net::UdpSocket;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use btrlog_proto::Rng;
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::harness::cluster::{Cluster, JOURNAL_SIZE, Setup};
use crate::harness::process::{Process, eventually, numbered};

crate::end_to_end!(
    junk_is_dropped_and_counted,
    only_a_node_that_may_have_forgotten_gets_a_new_id,
    a_failed_journal_write_stops_that_node_alone,
);

/// A genuine datagram, which `status` sends to a node that advertises our socket.
fn capture_datagram(socket: &UdpSocket) -> Vec<u8> {
    let arguments = format!("--memory-only --advertise {}", socket.local_addr().unwrap());
    let decoy = Cluster::start_with(Setup::AUTO, 1, &arguments);
    let _status = decoy.spawn("status");
    let (mut buffer, mut size) = ([0; 2048], 0);
    // Polled, since any child's exit may interrupt a receive that has a timeout.
    socket.set_nonblocking(true).unwrap();
    eventually("a datagram arrives", || socket.recv(&mut buffer).map(|received| size = received).is_ok());
    socket.set_nonblocking(false).unwrap();
    buffer[..size].to_vec()
}

fn junk_is_dropped_and_counted(setup: Setup) {
    const SEED: u8 = 7;
    println!("seed {SEED}");
    let mut rng = Rng::from_entropy([SEED; 32]);
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let genuine = capture_datagram(&socket);
    let truncated = (1..genuine.len()).map(|size| genuine[..size].to_vec());
    let random = [1, 31, 100, 1472, 9000].map(|size| (0..size).map(|_| rng.word() as u8).collect());
    let junk: Vec<Vec<u8>> = truncated.chain(random).collect();

    let cluster = Cluster::in_memory(setup);
    cluster.run("create a --write-quorum 3").ok();
    let mut writer = cluster.spawn("append a --acks");
    assert_eq!(cluster.status_of(0)["junk_datagrams"], 0);
    // A commit needs this node too, so its socket's buffer is empty after each.
    for (lsn, datagrams) in (1..).zip(junk.chunks(16)) {
        for datagram in datagrams {
            socket.send_to(datagram, cluster.nodes[0].address()).unwrap();
        }
        assert_eq!(writer.commit(&lsn.to_string()), lsn);
    }
    eventually("all junk is counted", || cluster.status_of(0)["junk_datagrams"] == junk.len());
    writer.finish("").quiet();
    assert_eq!(cluster.run("read a").quiet(), numbered(1..=junk.len().div_ceil(16) as u64));
}

fn only_a_node_that_may_have_forgotten_gets_a_new_id(setup: Setup) {
    let mut cluster = Cluster::start(setup);
    cluster.run("create a --write-quorum 3").ok();
    let mut writer = cluster.spawn("append a --acks");
    let records: Vec<_> = (1..=20).map(|lsn| format!("record {lsn:02}")).collect();
    (1..).zip(&records).for_each(|(lsn, record)| assert_eq!(writer.commit(record), lsn));
    let ids: Vec<_> = cluster.nodes.iter().map(|node| node.id()).collect();
    cluster.kill(0..3);
    drop(writer);

    let journal = |index| File::options().read(true).write(true).open(cluster.node_directory(index).join("journal"));
    let mut start = vec![0; 1 << 20];
    journal(1).unwrap().read_exact_at(&mut start, 0).unwrap();
    let offset = start.windows(9).position(|bytes| bytes == b"record 05").unwrap();
    journal(1).unwrap().write_all_at(b"X", offset as u64).unwrap();
    journal(2).unwrap().set_len(offset as u64).unwrap();

    cluster.restart(0..3);
    assert_eq!(cluster.nodes[0].id(), ids[0]);
    for (index, warning) in [(1, "damaged"), (2, "cut short")] {
        assert_ne!(cluster.nodes[index].id(), ids[index]);
        assert!(cluster.nodes[index].process().stderr().contains(warning));
    }
    assert_eq!(cluster.json("fence a")["end_lsn"], 20);
    assert_eq!(cluster.run("read a").quiet(), records.join("\n") + "\n");

    let mut forgetful = Cluster::start_with(setup, 1, "--memory-only");
    let id = forgetful.nodes[0].id();
    forgetful.restart([0]);
    assert_ne!(forgetful.nodes[0].id(), id);
    assert_eq!(forgetful.json("status")["nodes"].as_array().unwrap().len(), 1);
}

fn a_failed_journal_write_stops_that_node_alone(setup: Setup) {
    let mut cluster = Cluster::start(setup);
    cluster.run("create a").ok();
    let mut writer = cluster.spawn("append a --acks");
    (1..=10).for_each(|lsn| assert_eq!(writer.commit(&lsn.to_string()), lsn));

    // The limit also stops overwrites. It leaves room for stderr, which is a file, but for none of the journal's ring.
    let pid = Pid::from_raw(cluster.nodes[0].process().pid() as i32).unwrap();
    prlimit(Some(pid), Resource::Fsize, Rlimit { current: Some(4096), maximum: Some(4096) }).unwrap();
    assert_eq!(writer.commit("11"), 11);
    cluster.await_exit(0).exits(1, "a write to the journal failed");
    (12..=20).for_each(|lsn| assert_eq!(writer.commit(&lsn.to_string()), lsn));

    // With its disk back in order, it makes up a quorum again.
    cluster.restart([0]);
    cluster.kill([1]);
    assert_eq!(writer.commit("21"), 21);
    writer.finish("").ok();
    assert_eq!(cluster.run("read a").quiet(), numbered(1..=21));
}

/// The path of a loop device, which is detached on drop.
struct Attached(String);

impl Attached {
    fn new(image: &Path) -> Attached {
        File::create(image).and_then(|file| file.set_len(2 * JOURNAL_SIZE)).unwrap();
        let losetup = Command::new("losetup").arg("--show").arg("--find").arg(image).output().unwrap();
        assert!(losetup.status.success(), "{losetup:?}");
        Attached(String::from_utf8_lossy(losetup.stdout.trim_ascii()).into_owned())
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        let _ = Command::new("losetup").args(["--detach", &self.0]).status();
    }
}

#[test]
#[ignore = "needs root, losetup and io_uring"]
fn a_journal_on_a_block_device_survives_a_crash_and_a_resize() {
    let scenario: fn(Setup) = |setup| {
        let images = crate::harness::process::scratch();
        let device = Attached::new(&images.path().join("image"));
        let mut cluster = Cluster::start_with(setup, 1, &format!("--journal {}", device.0));
        cluster.run("create a --replicas 1").ok();
        let mut writer = cluster.spawn("append a --acks");
        (1..=50).for_each(|lsn| assert_eq!(writer.commit(&lsn.to_string()), lsn));
        let id = cluster.nodes[0].id();
        cluster.kill([0]);
        drop(writer);
        cluster.restart([0]);
        assert_eq!(cluster.nodes[0].id(), id);
        cluster.kill([0]);
        cluster.journal_size = Some(3 * JOURNAL_SIZE);
        Process::spawn(&mut cluster.node_command(0)).wait().exits(2, "give a smaller --journal-size");
        cluster.journal_size = Some(2 * JOURNAL_SIZE);
        cluster.set_arguments(0, "--threads 2 --crash-in-resize 8");
        assert_eq!(Process::spawn(&mut cluster.node_command(0)).wait().code, None);
        cluster.set_arguments(0, "");
        cluster.restart([0]);
        assert_eq!((cluster.nodes[0].id(), cluster.nodes[0].ready["ports"].as_array().unwrap().len()), (id, 2));
        assert!(!fs::exists(cluster.node_directory(0).join("journal")).unwrap());
        assert_eq!(cluster.json("fence a")["end_lsn"], 50);
        assert_eq!(cluster.run("read a").quiet(), numbered(1..=50));
    };
    scenario(Setup::PORTABLE);
    scenario(Setup::URING);
}
