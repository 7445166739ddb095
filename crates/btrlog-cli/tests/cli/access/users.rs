//! What other users of the machine can read, and what root leaves behind.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::cluster::{Cluster, Setup};
use crate::harness::files;
use crate::harness::process::{BINARY, Process, scratch};

const NOBODY: u32 = 65534;

/// Every file below `root`, and the folders that lead there.
fn below(root: &Path) -> Vec<PathBuf> {
    let paths = files::find(root, "");
    assert!(!paths.is_empty());
    paths.iter().flat_map(|path| path.ancestors().take_while(|it| *it != root)).map(Into::into).collect()
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().mode() & 0o777
}

/// The script's `btrlog` is the binary, and no umask hides what that asks for.
fn run_script(directory: &Path, script: &str) {
    let script = format!("set -e; umask 0; btrlog() {{ \"$0\" \"$@\"; }}; {script}");
    Process::spawn(Command::new("sh").env_clear().args(["-c", &script, BINARY]).current_dir(directory)).wait().ok();
}

#[test]
fn new_stores_nodes_and_databases_are_private() {
    let directory = scratch();
    let script = "btrlog dev --nodes 1 --journal-size 64M -- true; btrlog create a --mode bucket; btrlog kv --db db --log a put k v";
    run_script(directory.path(), script);
    for path in below(directory.path()) {
        let is_empty_lock = path.extension().is_some_and(|it| it == "lock");
        assert!(mode(&path) & 0o077 == 0 || is_empty_lock, "{} has mode {:o}", path.display(), mode(&path));
    }
}

#[test]
fn a_directory_that_was_made_for_the_store_is_shared_only_if_its_mode_says_so() {
    for (root_mode, shared) in [(0o755, 0), (0o777, 0), (0o2775, 0o060), (0o750, 0o066)] {
        let directory = scratch();
        fs::set_permissions(directory.path(), Permissions::from_mode(root_mode)).unwrap();
        run_script(directory.path(), "btrlog create a --store .; echo 1 | btrlog append a --store .");
        for path in below(directory.path()) {
            assert_eq!(mode(&path) & 0o066, shared, "{} in {root_mode:o}", path.display());
        }
        assert_eq!(mode(directory.path()), root_mode & 0o777);
    }
}

#[test]
#[ignore = "needs root"]
fn what_root_makes_in_a_users_directory_is_that_users() {
    let mut cluster = Cluster::start_with(Setup::AUTO, 0, "");
    let home = cluster.directory.path().to_owned();
    chown(&home, Some(NOBODY), Some(NOBODY)).unwrap();
    cluster.add(None, "");
    for command in ["create a --replicas 1", "append a", "create b --mode bucket", "append b", "kv --db db import"] {
        cluster.pipe(command, "k\tv\n").ok();
    }
    cluster.restart([0]);
    cluster.run("dev --nodes 1 --memory-only -- true").ok();
    cluster.terminate(0).ok();
    for path in below(&home) {
        let about = path.metadata().unwrap();
        assert_eq!((about.uid(), about.gid()), (NOBODY, NOBODY), "{}", path.display());
    }

    // What is root's already stays within its reach.
    below(&home.join("store")).iter().for_each(|path| chown(path, Some(0), Some(0)).unwrap());
    assert_eq!(cluster.pipe("append b", "2\n").ok(), "committed 2..2\n");
}
