//! Nodes and directory stores on a disk that has no room left.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::disks::SmallDisk;
use crate::harness::files;
use crate::harness::process::{BINARY, Process, numbered};

#[test]
#[ignore = "needs root, mkfs.ext4 and a loop device"]
fn a_node_rewrites_its_identity_and_its_policy_on_a_full_disk() {
    for disk in [SmallDisk::tmpfs(8), SmallDisk::ext4(16)] {
        // Without a journal, it takes a new identity at each start.
        let mut cluster = Cluster::start_with(Setup::AUTO, 0, "--memory-only");
        symlink(&disk.path, cluster.node_directory(0)).unwrap();
        cluster.add(None, "");
        for round in 0..3 {
            let (id, prefix) = (cluster.nodes[0].id(), |number| format!("{round}/{number:0200}/"));
            for number in 0..15 {
                disk.fill();
                cluster.run(&format!("limit set {} --logs 1", prefix(number))).quiet();
            }
            assert!(fs::read_to_string(disk.path.join("policy")).unwrap().contains(&prefix(14)));
            cluster.restart([0]);
            assert_ne!(cluster.nodes[0].id(), id);
            assert!(fs::read_to_string(disk.path.join("identity")).unwrap().contains(&cluster.nodes[0].id()));
        }
    }
}

#[test]
fn a_failed_format_leaves_nothing_behind() {
    let mut cluster = Cluster::start_with(Setup::AUTO, 0, "");
    let (directory, own) = (cluster.node_directory(0), cluster.directory.path().join("own"));
    fs::write(&own, "").unwrap();
    for journal in ["", "--journal new", "--journal own"] {
        let script =
            format!("ulimit -f 8192; exec \"$0\" node --store store --dir node-0 {journal} --journal-size 128M");
        let mut command = Command::new("sh");
        command.env_clear().args(["-c", &script, BINARY]).current_dir(cluster.directory.path());
        Process::spawn(&mut command).wait().exits(1, "lower --journal-size");
        assert!(files::find(&directory, "").is_empty());
        assert!(!own.with_file_name("new").exists() && own.metadata().unwrap().len() == 0);
    }
    cluster.add(None, "");
}

#[test]
#[ignore = "needs root"]
fn a_journal_that_cannot_fit_is_refused_before_it_fills_the_disk() {
    let disk = SmallDisk::tmpfs(80);
    let mut cluster = Cluster::start_with(Setup::AUTO, 0, "");
    symlink(&disk.path, cluster.node_directory(0)).unwrap();
    cluster.run("node --dir node-0").exits(1, "the disk has only");
    assert!(files::find(&disk.path, "").is_empty());
    cluster.add(None, "");
}

#[test]
#[ignore = "needs root, mkfs.ext4 and a loop device"]
fn a_full_store_can_be_trimmed_and_its_logs_deleted_even_if_they_are_open() {
    for disk in [SmallDisk::tmpfs(16), SmallDisk::ext4(24)] {
        let mut cluster = Cluster::start_with(Setup::AUTO, 0, "--memory-only");
        cluster.store = disk.path.join("store").display().to_string();
        (0..3).for_each(|_| _ = cluster.add(None, ""));
        cluster.run("create closed --segment-size 64K").ok();
        cluster.pipe("append closed", numbered(1..=50_000)).ok();
        cluster.run("create sharded --shards 20").ok();
        for mode in ["quorum", "bucket", "chain"] {
            cluster.run(&format!("create {mode} --mode {mode}")).ok();
            // More than the reserve could take.
            assert_eq!(cluster.spawn(&format!("append {mode} --acks")).commit(&"x".repeat(2 << 20)), 1);
        }

        disk.fill();
        cluster.run("create more --timeout 200ms").exits(6, "free some space");
        for command in ["hold set closed h --at 9", "trim closed --before 5", "hold release closed h"] {
            disk.fill();
            cluster.run(command).ok();
        }
        disk.fill();
        assert_eq!(cluster.json("trim closed --before 49999")["first_lsn"], 49_999);
        assert_eq!(cluster.run("read closed").quiet(), numbered(49_999..=50_000));
        for name in ["quorum", "bucket", "chain", "sharded", "closed"] {
            disk.fill();
            cluster.run(&format!("delete {name} --yes")).ok();
        }
        assert_eq!(cluster.run("list").quiet(), "");
        assert!(files::find(&cluster.store, "/seg/").is_empty());
    }
}
