//! `kv get`, `scan` and `check` change nothing, whatever they are pointed at.

use std::fs;
use std::process::Command;

use rustix::process::Signal;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::disks::SmallDisk;
use crate::harness::files;
use crate::harness::process::Process;
use crate::kv::faults::count_entries;
use crate::kv::local::{entries, without_nodes};
use crate::kv::log::{in_both_modes, on};

in_both_modes!(a_copy_is_read_beside_its_running_primary);

fn shell(cluster: &Cluster, script: &str) {
    Process::spawn(Command::new("sh").args(["-ec", script]).current_dir(cluster.directory.path())).wait().ok();
}

/// Leaves 300 entries, of which only the log has the last 100.
fn crash_after_commits(cluster: &Cluster, options: &str) {
    cluster.pipe(&format!("kv {options} import"), entries(1..=200)).ok();
    let mut importer = cluster.spawn(&format!("kv {options} import --acks"));
    importer.send(&entries(201..=300));
    (1..=100).for_each(|line| assert_eq!(importer.line(), line.to_string()));
    assert_eq!(importer.stop(Signal::KILL).code, None);
}

fn a_copy_is_read_beside_its_running_primary(cluster: Cluster) {
    cluster.pipe("kv --db live --log shop import", entries(1..=10)).ok();
    shell(&cluster, "cp -a live copy");
    let before = files::fingerprint(cluster.directory.path().join("copy"));
    let mut primary = cluster.spawn("kv --db live --log shop import --acks");
    assert_eq!(primary.commit(entries(11..=11).trim_end()), 1);

    assert_eq!(count_entries(&cluster, "--db copy --log shop"), 11);
    assert_eq!(on(&cluster, "copy", "check --json").json()["entries"], 11);
    on(&cluster, "copy", "get key00000011").quiet();
    assert_eq!(count_entries(&cluster, "--db copy --without-log"), 10);
    cluster.run("kv --db copy scan").exits(2, "commits to log");
    for command in ["put k v", "delete k", "import", "shrink", "snapshot"] {
        on(&cluster, "copy", command).exits(5, "make this one the primary with --take-over");
    }
    assert_eq!(files::fingerprint(cluster.directory.path().join("copy")), before);
    assert_eq!(primary.commit(entries(12..=12).trim_end()), 2);
    primary.finish("").quiet();

    on(&cluster, "live", "snapshot").quiet();
    on(&cluster, "copy", "check").exits(7, "--without-log");
}

#[test]
fn only_put_and_import_create_anything() {
    let cluster = without_nodes();
    for command in ["get k", "scan", "check", "delete k", "shrink"] {
        cluster.run(&format!("kv --db typo {command}")).exits(3, "there is no database in this directory");
        cluster.run(&format!("kv --db typo --log shop --store absent {command}")).exits(3, "check --store");
    }
    assert!(cluster.directory.path().read_dir().unwrap().all(|entry| entry.unwrap().file_name() == "store"));

    on(&cluster, "db", "put k v").ok();
    let before = files::fingerprint(cluster.directory.path());
    for command in ["get k", "scan", "check", "delete k", "shrink", "snapshot"] {
        cluster.run(&format!("kv --db typo --log shpo {command}")).exits(3, "not found in this store");
        cluster.run(&format!("kv --db db --log shpo {command}")).exits(2, "commits to log \"shop\"");
        // Exit 3 would say that the key does not exist.
        on(&cluster, "typo", command).exits(4, "already holds a database");
    }
    on(&cluster, "db", "check").quiet();
    assert_eq!(files::fingerprint(cluster.directory.path()), before);
    assert!(!cluster.directory.path().join("typo").exists());
}

#[test]
fn a_key_that_may_only_read_reads_and_verifies_a_database() {
    let cluster = Cluster::in_memory(Setup::AUTO.secure());
    cluster.run("key issue --secret secret --prefix shop --rights read --out reader").quiet();
    cluster.pipe("kv --db db --log shop import", entries(1..=10)).ok();
    on(&cluster, "db", "snapshot").quiet();
    crash_after_commits(&cluster, "--db db --log shop");
    assert_eq!(count_entries(&cluster, "--db db --log shop --key reader"), 300);
    assert_eq!(cluster.json("verify shop --key reader")["kv"]["snapshot"]["entries"], 10);
}

#[test]
#[ignore = "needs root, mkfs.ext4 and a loop device"]
fn crashed_databases_and_their_store_are_read_on_a_read_only_mount() {
    let (disk, cluster) = (SmallDisk::ext4(64), without_nodes());
    std::os::unix::fs::symlink(&disk.path, cluster.directory.path().join("disk")).unwrap();
    let databases = ["--db disk/local", "--db disk/primary --log shop --store disk/store"];
    databases.iter().for_each(|options| crash_after_commits(&cluster, options));
    fs::remove_file(disk.path.join("local/kv.lock")).unwrap();
    shell(&cluster, "mount -o remount,ro disk/");
    for options in databases {
        assert_eq!(count_entries(&cluster, options), 300);
        assert_eq!(cluster.json(&format!("kv {options} check"))["entries"], 300);
        cluster.run(&format!("kv {options} put k v")).exits(1, "Read-only file system");
    }
    cluster.run("verify shop --store disk/store").quiet();
}

#[test]
#[ignore = "needs root, mkfs.ext4 and a loop device"]
fn a_clone_of_the_whole_disk_is_a_copy_and_a_new_device_number_is_not() {
    let (disk, cluster) = (SmallDisk::ext4(32), without_nodes());
    let clone = SmallDisk::ext4(32);
    let (path, clone_path) = (disk.path.display(), clone.path.display());
    on(&cluster, &format!("{path}/db"), "put a 1").ok();
    // In this order, the clone takes the original's loop device.
    let (image, clone_image) = (format!("{path}/../image"), format!("{clone_path}/../image"));
    shell(&cluster, &format!("umount {path} {clone_path}; cp {image} {clone_image}"));
    shell(&cluster, &format!("mount -o loop {clone_image} {clone_path}; mount -o loop {image} {path}"));
    on(&cluster, &format!("{clone_path}/db"), "put b 2").exits(5, "another copy");
    on(&cluster, &format!("{path}/db"), "put b 2").quiet();
}
