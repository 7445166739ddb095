//! An object that is missing or damaged is never taken for the log's end, or for its own replacement.

use std::fs;

use super::{MODES, assert_whole, manifest, path, write};
use crate::harness::cluster::{Cluster, Setup};
use crate::harness::files;
use crate::harness::process::numbered;

#[test]
fn nothing_is_created_over_the_objects_of_a_lost_manifest() {
    let cluster = Cluster::in_memory(Setup::AUTO);
    for mode in MODES {
        let (parent, shard) = (format!("{mode}-shards"), format!("{mode}-shards/@0"));
        cluster.run(&format!("create {mode} --mode {mode}")).ok();
        cluster.run(&format!("create {parent} --mode {mode} --shards 2")).ok();
        for (log, whole) in [(mode, mode), (&shard, &parent)] {
            // A chain's commits are in its manifest alone, until 64 of them are folded.
            write(&cluster, log, 1..=64).finish("").ok();
            fs::remove_dir_all(path(&cluster, manifest(log))).unwrap();
            for command in ["read", "append", "fence"] {
                cluster.pipe(&format!("{command} {log}"), "new\n").exits(8, "btrlog repair");
            }
            assert_ne!(cluster.run(&format!("create {whole}")).code, Some(0));
            assert!(!path(&cluster, manifest(log)).exists());
            assert!(cluster.run(&format!("repair {whole}")).ok().contains("has been rebuilt"));
            assert_whole(&cluster, log, 64);
        }
    }
}

#[test]
fn a_lost_slot_is_not_the_end() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    cluster.run("create a").ok();
    drop(write(&cluster, "a", 1..=20));
    let slots = files::find(path(&cluster, "store/logs"), "/slot");
    assert_eq!(slots.len(), 20);
    let (lost, aside) = (&slots[4], path(&cluster, "aside"));
    fs::rename(lost, &aside).unwrap();
    for command in ["read a", "verify a", "fence a", "append a --take-over"] {
        cluster.run(command).exits(8, "");
    }
    fs::rename(&aside, lost).unwrap();
    assert_eq!(cluster.run("read a").ok(), numbered(1..=20));

    fs::remove_file(lost).unwrap();
    assert!(cluster.run("repair a").exits(8, "are missing").contains("records 1..20; 5..5 are MISSING"));
    assert_eq!(cluster.run("read a --from 6").ok(), numbered(6..=20));
    write(&cluster, "a", 21..=21).finish("").ok();
}

#[test]
fn a_damaged_merge_replaces_nothing() {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    cluster.run("create a").ok();
    (1..=7).for_each(|lsn| _ = write(&cluster, "a", lsn..=lsn).finish("").ok());
    let segments = || files::find(path(&cluster, "store/logs"), "/seg");
    let parts: Vec<_> = segments().into_iter().map(|file| (fs::read(&file).unwrap(), file)).collect();
    write(&cluster, "a", 8..=8).finish("").ok();
    cluster.run("tidy a").ok();
    let [merged] = &segments()[..] else { panic!("they were not merged: {:?}", segments()) };
    // As if the merge had been killed before its removals, and its object had then rotted.
    parts.iter().for_each(|(bytes, file)| fs::write(file, bytes).unwrap());
    files::flip(merged, fs::metadata(merged).unwrap().len() - 20, 1);
    let _ = cluster.run("tidy a");
    assert!(parts.iter().all(|(_, file)| file.exists()));
    assert_eq!(cluster.run("read a --to 7").ok(), numbered(1..=7));
}
