//! What a later btrlog has written is refused, and never misread, replaced or removed.

use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::files::{self, BLOCK};
use crate::harness::process::{Process, numbered};
use crate::tools::inspect::inspect;
use crate::tools::inspect_journal::stopped_node;

#[track_caller]
fn assert_node_refuses(cluster: &Cluster) {
    let before = files::fingerprint(cluster.node_directory(0));
    Process::spawn(&mut cluster.node_command(0)).wait().exits(1, "upgrade");
    inspect(cluster, "node-0", "").exits(1, "upgrade");
    assert_eq!(files::fingerprint(cluster.node_directory(0)), before);
}

#[track_caller]
fn assert_commands_refuse(cluster: &Cluster, newer: &Path, commands: &[&str]) {
    let before = fs::read(newer).unwrap();
    inspect(cluster, newer, "").exits(1, "upgrade");
    for command in commands {
        println!("{command}");
        let outcome = cluster.run(command);
        outcome.exits(1, "upgrade");
        assert!(!outcome.stderr.contains("damaged"), "{}", outcome.stderr);
        assert_eq!(fs::read(newer).unwrap(), before);
    }
}

#[test]
fn a_node_refuses_a_newer_identity_witness_or_block() {
    let (mut cluster, journal) = stopped_node(Setup::AUTO);
    let (id, identity) = (cluster.nodes[0].id(), journal.with_file_name("identity"));
    let block = files::locate(&journal, "third record") / BLOCK * BLOCK;
    for (path, offset) in [(&identity, 0), (&journal, 0), (&journal, BLOCK), (&journal, block)] {
        let mut old = Vec::new();
        files::alter(path, offset, |bytes| old = bytes.to_vec());
        files::make_newer(path, offset);
        assert_node_refuses(&cluster);
        files::alter(path, offset, |bytes| bytes.copy_from_slice(&old));
    }
    cluster.restart([0]);
    assert_eq!(cluster.nodes[0].id(), id);
}

#[test]
fn a_node_repairs_nothing_before_it_has_looked_at_every_block() {
    let (cluster, journal) = stopped_node(Setup::AUTO);
    let (mut witness, far) = (Vec::new(), 1000 * BLOCK);
    files::alter(&journal, 0, |bytes| witness = bytes.to_vec());
    files::alter(&journal, far, |bytes| bytes.copy_from_slice(&witness));
    files::make_newer(&journal, far);
    assert_node_refuses(&cluster);
    files::truncate(&journal, 2 * far);
    assert_node_refuses(&cluster);
    fs::remove_file(journal.with_file_name("identity")).unwrap();
    assert_node_refuses(&cluster);
}

#[test]
fn a_flipped_bit_in_a_version_is_damage() {
    let (mut cluster, journal) = stopped_node(Setup::AUTO);
    let id = cluster.nodes[0].id();
    files::flip(&journal, files::locate(&journal, "second record") / BLOCK * BLOCK + 3, 2);
    inspect(&cluster, "node-0", "").exits(8, "is damaged");
    cluster.restart([0]);
    assert_ne!(cluster.nodes[0].id(), id);

    cluster.run("create b --mode bucket").ok();
    cluster.pipe("append b", "1\n").ok();
    for part in ["/seg/", "/slot/"] {
        let object = &files::find(format!("{}/logs/b@log", cluster.store), part)[0];
        files::flip(object, 3, 2);
        inspect(&cluster, object, "").exits(8, "is damaged");
    }
    cluster.run("read b").exits(8, "damaged");
    cluster.run("verify b").exits(8, "damaged");
}

/// The log `a` in mode `bucket`, with a segment of one record for each of `count` writers.
fn small_segments(count: u64) -> (Cluster, Vec<PathBuf>) {
    let cluster = Cluster::start_with(Setup::AUTO, 0, "");
    cluster.run("create a").ok();
    (1..=count).for_each(|number| _ = cluster.pipe("append a", format!("{number}\n")).ok());
    let segments = files::find(&cluster.store, "/seg/");
    (cluster, segments)
}

#[test]
fn a_newer_segment_is_neither_read_nor_merged_but_may_be_trimmed() {
    let (cluster, segments) = small_segments(7);
    files::make_newer(&segments[2], 0);
    // The eighth makes them worth merging, which its writer tries as it closes.
    cluster.pipe("append a", "8\n").ok();
    assert_commands_refuse(&cluster, &segments[2], &["read a", "verify a", "tidy a"]);
    assert_eq!(files::find(&cluster.store, "/seg/").len(), 8);
    assert_eq!(cluster.json("fence a")["end_lsn"], 8);
    assert_eq!(cluster.run("read a --from 4").quiet(), numbered(4..=8));
    cluster.run("trim a --before 4").quiet();
    assert!(!segments[2].exists());
}

#[test]
fn tidying_spares_newer_objects_and_what_only_they_would_replace() {
    let (cluster, segments) = small_segments(3);
    let folder = segments[0].ancestors().nth(2).unwrap();
    let plant = |key: &str| {
        let path = folder.join(key);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::copy(&segments[2], &path).unwrap();
        path
    };
    let strangers = [plant("index/1"), plant("seg/of-a-later-kind")];
    let (tail, slot) = ("tail/1-00000000000000ab", format!("slot/{:020}/{:020}", 1, 7));
    for key in [tail, &slot, &format!("seg/{:020}-{:020}-2", 2, 1)] {
        let (newer, orphan) = (plant(key), plant("tail/2-00000000000000cd"));
        files::make_newer(&newer, 0);
        assert_commands_refuse(&cluster, &newer, &["tidy a"]);
        assert!(!orphan.exists() && segments.iter().chain(&strangers).all(|path| path.exists()), "{key}");
        // A writer tidies as it closes, and a trim sweeps.
        cluster.pipe("append a", "").ok();
        cluster.run("trim a --before 1").quiet();
        fs::remove_file(newer).unwrap();
    }
    files::make_newer(&segments[0], 0);
    plant(&format!("seg/{:020}-{:020}-2", 2, 1));
    assert_commands_refuse(&cluster, &segments[0], &["tidy a"]);
}

#[test]
fn no_epoch_is_ended_at_or_past_a_newer_slot_or_seal() {
    let (cluster, _) = small_segments(1);
    let old_seal = files::find(&cluster.store, "/slot/").remove(0);
    let mut writer = cluster.spawn("append a --acks");
    writer.commit("2");
    drop(writer);
    let slot = files::find(&cluster.store, "/slot/").pop().unwrap();
    let (intact, manifest) = (fs::read(&slot).unwrap(), files::find(&cluster.store, "manifest"));
    let commands = ["read a", "info a", "verify a", "fence a", "force-close a --yes", "append a --take-over"];
    files::make_newer(&slot, 0);
    assert_commands_refuse(&cluster, &slot, &commands);

    fs::write(&slot, intact).unwrap();
    let seal = slot.with_file_name(format!("{:020}", 1));
    fs::copy(old_seal, &seal).unwrap();
    files::make_newer(&seal, 0);
    assert_commands_refuse(&cluster, &seal, &commands);
    cluster.run("tidy a").ok();
    assert!(seal.exists() && files::find(&cluster.store, "manifest") == manifest);
}

#[test]
fn a_newer_manifest_or_registry_stops_everything_that_needs_it() {
    let mut cluster = Cluster::start_with(Setup::AUTO, 1, "--memory-only");
    cluster.run("create a --mode bucket").ok();
    cluster.pipe("append a", "1\n").ok();
    cluster.terminate(0).ok();
    let [manifest, registry] =
        [".manifest.doc/body", ".registry.doc/body"].map(|it| files::find(&cluster.store, it).remove(0));
    files::make_newer(&manifest, 0);
    files::make_newer(&registry, 0);
    let before = files::fingerprint(&cluster.store);
    let commands = ["read a", "verify a", "tidy a", "fence a", "append a", "create a", "delete a --yes", "list"];
    assert_commands_refuse(&cluster, &manifest, &commands);
    assert_commands_refuse(&cluster, &registry, &["status", "status --watch", "create b"]);
    Process::spawn(&mut cluster.node_command(0)).wait().exits(1, "upgrade");
    assert!(cluster.run("doctor").exits(1, "store").contains("upgrade"));
    assert_eq!(files::fingerprint(&cluster.store), before);
}
