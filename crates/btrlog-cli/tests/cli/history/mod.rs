//! Stores and disks that are copied, go back or lose an object.

mod copies;
mod guide;
mod losses;
mod restores;

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::cluster::Cluster;
use crate::harness::files;
use crate::harness::process::{Process, numbered};

const MODES: [&str; 3] = ["quorum", "bucket", "chain"];

fn path(cluster: &Cluster, name: impl AsRef<Path>) -> PathBuf {
    cluster.directory.path().join(name)
}

/// Replaces `to`. A node may be tidying, so a copy that has lost a file on its way is made again.
fn copy(cluster: &Cluster, from: impl AsRef<Path>, to: impl AsRef<Path>) {
    let (from, to) = (path(cluster, from), path(cluster, to));
    crate::harness::process::eventually("a copy is whole", || {
        let _ = std::fs::remove_dir_all(&to);
        Command::new("cp").arg("-a").args([&from, &to]).status().unwrap().success()
            && files::find(&from, "").len() == files::find(&to, "").len()
    });
}

/// The folder that a directory store keeps the log's manifest in.
fn manifest(log: &str) -> String {
    format!("store/logs/{}@log/.manifest.doc", log.replace("/@", "@"))
}

/// A writer that has committed these LSNs one by one, each with its number as the record.
fn write(cluster: &Cluster, log: &str, lsns: std::ops::RangeInclusive<u64>) -> Process {
    let mut writer = cluster.spawn(&format!("append {log} --acks"));
    lsns.for_each(|lsn| assert_eq!(writer.commit(&lsn.to_string()), lsn));
    writer
}

/// Checks that the log has just the records of [`write`] up to `last`, and goes on after them.
#[track_caller]
fn assert_whole(cluster: &Cluster, log: &str, last: u64) {
    assert_eq!(cluster.run(&format!("read {log}")).ok(), numbered(1..=last));
    cluster.run(&format!("verify {log}")).ok();
    write(cluster, log, last + 1..=last + 1).finish("").ok();
}
