//! Copies of a directory, and stores that go back, with a log in mode `bucket`.

use std::fs;
use std::path::{Path, PathBuf};

use btrlog::blocking::{Client, Log};
use btrlog_kv::ErrorKind::{Corrupt, Fenced, InUse, Trimmed};
use btrlog_kv::internal::verify;
use btrlog_kv::{Db, Options, Result};
use tempfile::TempDir;

use crate::model::{self, refusal};

/// A store with the log `shop`, and directories beside it.
struct Site(TempDir);

impl Site {
    fn new() -> Site {
        Site(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// By a new client, since the store may have been replaced.
    fn log(&self) -> Log {
        let client = Client::connect(self.path("store").to_str().unwrap()).unwrap();
        client.create_if_missing("shop", Default::default()).unwrap()
    }

    fn options(&self) -> Options {
        Options::default().log(self.log())
    }

    fn open(&self, name: &str) -> Result<Db> {
        self.options().open(self.path(name))
    }

    fn take_over(&self, name: &str) -> Result<Db> {
        self.options().take_over(self.path(name))
    }

    fn read(&self, name: &str) -> Result<Db> {
        self.options().open_read_only(self.path(name))
    }

    /// Makes `to` equal to `from`. Files that are in both keep their inodes.
    fn copy(&self, from: &str, to: &str) {
        copy(&self.path(from), &self.path(to));
    }

    /// The one folder of the engine's objects, in a store or a copy of it.
    fn attachments(&self, store: &str) -> String {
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
fn put(db: &Db, letters: &str) {
    letters.bytes().for_each(|letter| db.put([letter], "").unwrap());
}

fn letters(db: &Db) -> String {
    String::from_utf8(model::collect(db.range(..)).unwrap().into_keys().flatten().collect()).unwrap()
}

/// `old` has `a`, and then `xyz`, which the store has lost.
fn with_lost_commits() -> Site {
    let site = Site::new();
    put(&site.open("old").unwrap(), "a");
    site.copy("store", "backup");
    put(&site.open("old").unwrap(), "xyz");
    site.copy("backup", "store");
    site
}

#[test]
fn a_directory_with_lost_commits_is_refused_before_anybody_is_fenced() {
    // The log is shorter, as long and longer. A snapshot may have trimmed it right after the directory's last LSN.
    for (later, has_snapshot) in [("", false), ("b", false), ("bcd", false), ("bcd", true), ("bcdef", false)] {
        let site = with_lost_commits();
        refusal(site.open("old"), Corrupt, "no longer has");
        let primary = site.take_over("new").unwrap();
        put(&primary, later);
        if has_snapshot {
            assert_eq!(primary.upload_snapshot().unwrap().lsn, 4);
        }
        refusal(site.take_over("old"), Corrupt, "no longer has");
        refusal(site.read("old"), Corrupt, "open_without_log");
        put(&primary, "p");
        primary.upload_snapshot().unwrap();
        drop(primary);
        assert_eq!(letters(&site.open("new").unwrap()), format!("a{later}p"));
        assert_eq!(letters(&Options::default().open_without_log(site.path("old")).unwrap()), "axyz");
    }
}

#[test]
fn the_same_commit_at_the_same_lsn_does_not_hide_another_past() {
    let site = with_lost_commits();
    put(&site.take_over("new").unwrap(), "bcz");
    refusal(site.take_over("old"), Corrupt, "no longer has");
}

#[test]
fn the_same_stray_record_does_not_hide_another_past() {
    let site = Site::new();
    put(&site.open("old").unwrap(), "a");
    site.copy("store", "backup");
    for (name, letter) in [("old", "x"), ("new", "b")] {
        site.copy("backup", "store");
        put(&site.take_over(name).unwrap(), letter);
        let writer = site.log().open().unwrap();
        writer.append(b"stray").and_then(|_| writer.close()).unwrap();
        site.open(name).unwrap();
    }
    refusal(site.take_over("old"), Corrupt, "no longer has");
}

#[test]
fn a_directory_from_before_the_loss_catches_up() {
    let site = Site::new();
    put(&site.open("old").unwrap(), "a");
    site.copy("store", "backup");
    site.copy("old", "early");
    put(&site.open("old").unwrap(), "xyz");
    site.copy("backup", "store");
    put(&site.take_over("new").unwrap(), "b");
    assert_eq!(letters(&site.take_over("early").unwrap()), "ab");
}

#[test]
fn a_snapshot_with_lost_commits_is_refused_before_anybody_is_fenced() {
    for later in ["", "bcd", "bcdef"] {
        let site = Site::new();
        put(&site.open("old").unwrap(), "a");
        site.copy("store", "backup");
        let db = site.open("old").unwrap();
        put(&db, "xyz");
        db.upload_snapshot().unwrap();
        drop(db);
        site.copy(&site.attachments("store"), "lost");
        site.copy("backup", "store");
        let primary = site.take_over("new").unwrap();
        put(&primary, later);
        site.copy("lost", &site.attachments("store"));

        refusal(site.take_over("third"), Corrupt, "that its snapshot holds");
        let problems = verify(&site.log()).unwrap().unwrap().problems;
        assert!(problems.len() == 1 && problems[0].contains("that its snapshot holds"), "{problems:?}");
        put(&primary, "p");
    }
}

#[test]
fn a_copy_is_read_up_to_the_logs_end_and_becomes_the_primary_only_by_a_takeover() {
    let site = Site::new();
    put(&site.open("live").unwrap(), "a");
    site.copy("live", "closed");
    refusal(site.open("closed"), Fenced, "another copy");
    let primary = site.open("live").unwrap();
    site.copy("live", "running");
    put(&primary, "b");
    for name in ["closed", "running"] {
        refusal(site.open(name), Fenced, "another copy");
        refusal(site.options().open_existing(site.path(name)), Fenced, "another copy");
        let reader = site.read(name).unwrap();
        assert_eq!((letters(&reader), reader.check().unwrap().entries), ("ab".into(), 2));
    }
    refusal(site.read("absent"), InUse, "restore");
    assert!(!site.path("absent").exists());
    put(&primary, "c");
    primary.upload_snapshot().unwrap();
    refusal(site.read("closed"), Trimmed, "open_without_log");
    drop(primary);

    site.copy("live", "heir");
    put(&site.take_over("heir").unwrap(), "d");
    refusal(site.open("live"), Fenced, "heir");
    assert_eq!(letters(&site.open("heir").unwrap()), "abcd");
}

#[test]
fn a_renamed_primary_goes_on_and_an_old_copy_in_its_place_does_not() {
    let site = Site::new();
    put(&site.open("first").unwrap(), "a");
    site.copy("first", "backup");
    fs::rename(site.path("first"), site.path("second")).unwrap();
    site.copy("second", "first");
    refusal(site.open("first"), Fenced, "another copy");
    put(&site.open("second").unwrap(), "b");
    // With the same inodes, as on a cloned disk.
    site.copy("backup", "second");
    refusal(site.open("second"), Fenced, "another copy");
    assert_eq!(letters(&site.take_over("second").unwrap()), "ab");
}

#[test]
fn a_primary_outlives_a_trim_that_ignores_its_hold_and_a_snapshot_mends_that() {
    let (site, problems) = (Site::new(), |site: &Site| verify(&site.log()).unwrap().unwrap().problems);
    put(&site.open("db").unwrap(), "ab");
    site.log().release("kv").and_then(|()| site.log().trim(3)).unwrap();
    assert!(problems(&site)[0].contains("a restore needs every record after 0"));
    site.open("db").unwrap().upload_snapshot().unwrap();
    assert!(problems(&site).is_empty());
}
