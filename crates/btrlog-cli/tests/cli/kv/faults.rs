//! `kv` under crashes, full disks and damage.

use std::io::Write;
use std::thread::JoinHandle;

use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};

use crate::harness::cluster::Cluster;
use crate::harness::disks::SmallDisk;
use crate::harness::files;
use crate::harness::process::{Outcome, Process};
use crate::kv::local::{entries, noise, without_nodes};

/// Sends `entries` from 1 on, until the process ends.
pub fn feed(importer: &mut Process) -> JoinHandle<()> {
    let mut stdin = importer.take_stdin();
    std::thread::spawn(move || _ = (1..1_000_000).try_for_each(|line| stdin.write_all(entries(line..=line).as_bytes())))
}

/// The last line that an import has acknowledged, given the last that the test has already read.
pub fn last_ack(outcome: &Outcome, seen: u64) -> u64 {
    String::from_utf8_lossy(&outcome.stdout).lines().last().map_or(seen, |line| line.parse().unwrap())
}

/// Checks that a database holds the first few `entries` and nothing else, and returns how many.
#[track_caller]
pub fn count_entries(cluster: &Cluster, options: &str) -> u64 {
    let scanned = cluster.run(&format!("kv {options} scan")).quiet();
    let count = scanned.lines().count() as u64;
    assert!(scanned == entries(1..=count), "these are not the first {count} entries");
    count
}

#[test]
fn a_killed_import_loses_no_acknowledged_line() {
    let cluster = without_nodes();
    for (name, options) in [("a", ""), ("b", "--checkpoint-size 16K"), ("c", "--sync-interval 1h")] {
        let mut importer = cluster.spawn(&format!("kv --db {name} import --acks {options}"));
        let feeder = feed(&mut importer);
        (1..=200).for_each(|line| assert_eq!(importer.line(), line.to_string()));
        let acked = last_ack(&importer.stop(Signal::KILL), 200);
        feeder.join().unwrap();
        let count = count_entries(&cluster, &format!("--db {name}"));
        assert!((acked..=acked + 1).contains(&count), "{count} are left of {acked}");
        assert_eq!(cluster.json(&format!("kv --db {name} check"))["entries"], count);
    }
}

/// Imports until the disk is full, and returns the last line that is said to be committed.
fn fill(mut importer: Process) -> u64 {
    let feeder = feed(&mut importer);
    let outcome = importer.wait();
    feeder.join().unwrap();
    outcome.exits(1, "the disk is full");
    let (_, rest) = outcome.stderr.split_once("everything up to line ").expect(&outcome.stderr);
    rest.split(' ').next().unwrap().parse().unwrap()
}

#[test]
fn a_file_size_limit_is_a_full_disk() {
    let cluster = without_nodes();
    let importer = cluster.spawn("kv --db a import");
    let (pid, size) = (Pid::from_raw(importer.pid() as i32), Some(4 << 20));
    prlimit(pid, Resource::Fsize, Rlimit { current: size, maximum: size }).unwrap();
    let committed = fill(importer);
    assert_eq!(count_entries(&cluster, "--db a"), committed);
    cluster.run("kv --db a put more room").quiet();
    assert_eq!(cluster.json("kv --db a check")["entries"], committed + 1);
}

#[test]
#[ignore = "needs root, mkfs.ext4 and a loop device"]
fn a_full_file_system_can_still_be_read() {
    ["packed", "sparse"].into_iter().for_each(fill_a_file_system);
}

fn fill_a_file_system(layout: &str) {
    let (disk, cluster) = (SmallDisk::ext4(16), without_nodes());
    std::os::unix::fs::symlink(&disk.path, cluster.directory.path().join("a")).unwrap();
    let committed = fill(cluster.spawn(&format!("kv --db a --layout {layout} import")));
    assert_eq!(count_entries(&cluster, "--db a"), committed);
    assert_eq!(cluster.json("kv --db a check")["entries"], committed);
    cluster.run("kv --db a delete key00000001").quiet();
    cluster.run("kv --db a get key00000001").exits(3, "no key");
}

#[test]
#[ignore = "needs root, mkfs.ext4 and a loop device"]
fn deletes_go_on_after_a_shrink_and_a_crash_while_the_disk_stays_full() {
    let disks = |layout| [(layout, SmallDisk::ext4(48)), (layout, SmallDisk::tmpfs(48))];
    for (layout, disk) in ["packed", "sparse"].into_iter().flat_map(disks) {
        let cluster = without_nodes();
        std::os::unix::fs::symlink(&disk.path, cluster.directory.path().join("disk")).unwrap();
        cluster.pipe(&format!("kv --db disk/a --layout {layout} import"), entries(1..=20_000)).ok();
        cluster.run("kv --db disk/a shrink").ok();
        // It changes leaves that the shrink has left with holes, and is killed before a checkpoint.
        let mut importer = cluster.spawn("kv --db disk/a import --acks");
        (1..=20).for_each(|line| assert_eq!(importer.commit(&format!("key{:08}\tnew", line * 1000)), line));
        assert_eq!(importer.stop(Signal::KILL).code, None);
        // Each in a leaf of its own, and more than the reserve has room for at once.
        let count = if layout == "sparse" { 200 } else { 50 };
        for number in (1..20_000).step_by(20_000 / count) {
            disk.fill();
            cluster.run(&format!("kv --db disk/a delete key{number:08}")).quiet();
        }
        disk.fill();
        cluster.pipe("kv --db disk/a put large --file -", noise(4 << 20)).exits(1, "the disk is full");
        assert_eq!(cluster.run("kv --db disk/a get key00020000").quiet(), "new\n");
        cluster.run("kv --db disk/a shrink").ok();
        assert_eq!(cluster.json("kv --db disk/a check")["entries"], 20_000 - count);
    }
}

#[test]
fn a_flipped_bit_exits_8() {
    for (layout, file) in [("packed", "a/packed"), ("sparse", "a/pages")] {
        let cluster = without_nodes();
        // Compression leaves this as it is.
        let marker = "Q7x!wZ3@mK9#vB5$";
        let input = [entries(1..=499), format!("key00000500\t{marker}\n"), entries(501..=1000)].concat();
        cluster.pipe(&format!("kv --db a --layout {layout} import"), input.clone()).ok();
        let pages = cluster.directory.path().join(file);
        let offset = files::locate(&pages, marker);
        files::flip(&pages, offset, 1);
        assert_eq!(cluster.run("kv --db a get key00000500").exits(8, "damaged"), "");
        cluster.run("kv --db a check").exits(8, "damaged");
        let other = if layout == "packed" { "sparse" } else { "packed" };
        cluster.run(&format!("kv --db a convert --layout {other}")).exits(8, "damaged");
        let printed = cluster.run("kv --db a scan").exits(8, "damaged");
        assert!(!printed.is_empty() && entries(1..=499).starts_with(&printed));
        files::flip(&pages, offset, 1);
        assert_eq!(cluster.run("kv --db a scan").quiet(), input);
    }
}
