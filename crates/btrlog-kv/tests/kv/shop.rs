//! A store with the log `shop`, in mode `bucket`, and directories beside it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use btrlog::ClientOptions;
use btrlog::blocking::{Client, Log};
use btrlog_kv::{Db, Options, Result};
use tempfile::TempDir;

use crate::model;

/// A takeover from a primary that has not closed waits for its lease.
pub const LEASE: Duration = Duration::from_millis(100);
/// Only a test that fails waits this long.
pub const PATIENCE: Duration = Duration::from_secs(90);

pub struct Setup(TempDir);

impl Setup {
    pub fn new() -> Setup {
        Setup(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// By a new client, since the store may have been replaced.
    pub fn log(&self) -> Log {
        let options = ClientOptions::default().poll_interval(Duration::from_millis(5));
        let client = Client::connect_with(self.path("store").to_str().unwrap(), options).unwrap();
        client.create_if_missing("shop", Default::default()).unwrap()
    }

    pub fn options(&self) -> Options {
        Options::default().log(self.log()).lease(LEASE)
    }

    pub fn open(&self, name: &str) -> Result<Db> {
        self.options().open(self.path(name))
    }

    pub fn take_over(&self, name: &str) -> Result<Db> {
        self.options().take_over(self.path(name))
    }

    pub fn read(&self, name: &str) -> Result<Db> {
        self.options().open_read_only(self.path(name))
    }

    pub fn replica(&self, name: &str) -> Result<Db> {
        self.options().open_replica(self.path(name))
    }

    /// Makes `to` equal to `from`. Files that are in both keep their inodes.
    pub fn copy(&self, from: &str, to: &str) {
        copy(&self.path(from), &self.path(to));
    }

    /// The one folder of the engine's objects, in a store or a copy of it.
    pub fn attachments(&self, store: &str) -> String {
        format!("{store}/logs/shop@log/{:016x}/app", self.log().id())
    }
}

fn copy(from: &Path, to: &Path) {
    if from.is_file() {
        return fs::write(to, fs::read(from).unwrap()).unwrap();
    }
    fs::create_dir_all(to).unwrap();
    let names = |path: &Path| fs::read_dir(path).unwrap().map(|entry| entry.unwrap().file_name()).collect::<Vec<_>>();
    for extra in names(to).iter().filter(|name| !from.join(name).exists()).map(|name| to.join(name)) {
        fs::remove_dir_all(&extra).or_else(|_| fs::remove_file(&extra)).unwrap();
    }
    names(from).iter().for_each(|name| copy(&from.join(name), &to.join(name)));
}

/// A commit for each letter.
pub fn put(db: &Db, letters: &str) {
    letters.bytes().for_each(|letter| db.put([letter], "").unwrap());
}

pub fn letters(db: &Db) -> String {
    String::from_utf8(model::collect(db.range(..)).unwrap().into_keys().flatten().collect()).unwrap()
}

/// Waits until the replica has all that the primary has.
#[track_caller]
pub fn catch_up(replica: &Db, primary: &Db) {
    assert!(replica.wait_for(primary.position().unwrap(), PATIENCE).unwrap());
}
