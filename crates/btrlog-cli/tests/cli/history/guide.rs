//! Runs the commands of `docs/operating/backups.md` as they are printed, and does what its prose says between them.

use std::path::Path;
use std::process::Command;

use super::{assert_whole, manifest, path, write};
use crate::harness::cluster::{Cluster, Setup, private_address};
use crate::harness::process::{BINARY, Process, eventually, numbered};

#[test]
fn every_step_works() {
    let guide = include_str!("../../../../../docs/operating/backups.md");
    let mut blocks = guide.split("```sh").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let mut step = |cluster: &Cluster| {
        let search = format!("{}:{}", Path::new(BINARY).parent().unwrap().display(), std::env::var("PATH").unwrap());
        let mut shell = Command::new("sh");
        shell.env_clear().env("PATH", search).env("BTRLOG_KEY_FILE", "secret").current_dir(path(cluster, ""));
        Process::spawn(shell.args(["-ec", blocks.next().unwrap()])).finish("").ok()
    };
    let mut cluster = Cluster::start(Setup::AUTO.secure());
    (0..3).for_each(|node| cluster.set_arguments(node, &format!("--listen {}", private_address(0))));
    cluster.restart(0..3);
    cluster.run("create orders").ok();
    cluster.run("create events --mode chain").ok();
    cluster.pipe("append events", numbered(1..=3)).ok();
    write(&cluster, "orders", 1..=10).finish("").ok();
    let mut writer = write(&cluster, "orders", 11..=20);

    // Back up, and drill.
    (0..3).for_each(|node| cluster.pause(node));
    step(&cluster);
    (0..3).for_each(|node| cluster.resume(node));
    step(&cluster);
    let drilled = cluster.run("--store drill read orders").ok();
    assert!(drilled.starts_with(&numbered(1..=10)) && drilled.ends_with("\ntest\n"), "{drilled}");
    assert_eq!(writer.commit("21"), 21);

    // Restore.
    drop(writer);
    cluster.kill(0..3);
    step(&cluster);
    cluster.restart(0..3);
    step(&cluster);
    cluster.run("fence orders").ok();
    assert_whole(&cluster, "orders", 21);

    // Mend, once the node's copy of the registry has its peers' addresses.
    let policy = || std::fs::read_to_string(path(&cluster, "node-0/policy")).unwrap();
    eventually("the copy is current", || cluster.nodes.iter().all(|node| policy().contains(&node.address())));
    for lost in [manifest("orders"), "store/.registry.doc".into()] {
        std::fs::remove_dir_all(path(&cluster, lost)).unwrap();
    }
    assert!(step(&cluster).contains("has been rebuilt"));
    assert_whole(&cluster, "orders", 22);

    // Move.
    drop(write(&cluster, "orders", 24..=30));
    step(&cluster);
    (0..3).for_each(|node| _ = cluster.terminate(node).ok());
    step(&cluster);
    cluster.store = "new".into();
    cluster.restart(0..3);
    assert!(step(&cluster).contains("and repaired 0"));
    assert_whole(&cluster, "orders", 30);
    assert_whole(&cluster, "events", 3);
    assert_eq!(blocks.next(), None);

    cluster.kill([0]);
    cluster.store = "store".into();
    Process::spawn(&mut cluster.node_command(0)).wait().exits(4, "another store");
}
