//! Copies of a directory, and stores that go back, with a log in mode `bucket`.

use std::fs;

use btrlog_kv::ErrorKind::{Corrupt, Fenced, InUse, Trimmed};
use btrlog_kv::Options;
use btrlog_kv::internal::verify;

use crate::model::refusal;
use crate::shop::{Setup, letters, put};

/// `old` has `a`, and then `xyz`, which the store has lost.
fn with_lost_commits() -> Setup {
    let setup = Setup::new();
    put(&setup.open("old").unwrap(), "a");
    setup.copy("store", "backup");
    put(&setup.open("old").unwrap(), "xyz");
    setup.copy("backup", "store");
    setup
}

#[test]
fn a_directory_with_lost_commits_is_refused_before_anybody_is_fenced() {
    // The log is shorter, as long and longer. A snapshot may have trimmed it right after the directory's last LSN.
    for (later, has_snapshot) in [("", false), ("b", false), ("bcd", false), ("bcd", true), ("bcdef", false)] {
        let setup = with_lost_commits();
        refusal(setup.open("old"), Corrupt, "no longer has");
        let primary = setup.take_over("new").unwrap();
        put(&primary, later);
        if has_snapshot {
            assert_eq!(primary.upload_snapshot().unwrap().lsn, 4);
        }
        refusal(setup.take_over("old"), Corrupt, "no longer has");
        refusal(setup.read("old"), Corrupt, "open_without_log");
        put(&primary, "p");
        primary.upload_snapshot().unwrap();
        drop(primary);
        assert_eq!(letters(&setup.open("new").unwrap()), format!("a{later}p"));
        assert_eq!(letters(&Options::default().open_without_log(setup.path("old")).unwrap()), "axyz");
    }
}

#[test]
fn the_same_commit_at_the_same_lsn_does_not_hide_another_past() {
    let setup = with_lost_commits();
    put(&setup.take_over("new").unwrap(), "bcz");
    refusal(setup.take_over("old"), Corrupt, "no longer has");
}

#[test]
fn the_same_stray_record_does_not_hide_another_past() {
    let setup = Setup::new();
    put(&setup.open("old").unwrap(), "a");
    setup.copy("store", "backup");
    for (name, letter) in [("old", "x"), ("new", "b")] {
        setup.copy("backup", "store");
        put(&setup.take_over(name).unwrap(), letter);
        let writer = setup.log().open().unwrap();
        writer.append(b"stray").and_then(|_| writer.close()).unwrap();
        setup.open(name).unwrap();
    }
    refusal(setup.take_over("old"), Corrupt, "no longer has");
}

#[test]
fn a_directory_from_before_the_loss_catches_up() {
    let setup = Setup::new();
    put(&setup.open("old").unwrap(), "a");
    setup.copy("store", "backup");
    setup.copy("old", "early");
    put(&setup.open("old").unwrap(), "xyz");
    setup.copy("backup", "store");
    put(&setup.take_over("new").unwrap(), "b");
    assert_eq!(letters(&setup.take_over("early").unwrap()), "ab");
}

#[test]
fn a_snapshot_with_lost_commits_is_refused_before_anybody_is_fenced() {
    for later in ["", "bcd", "bcdef"] {
        let setup = Setup::new();
        put(&setup.open("old").unwrap(), "a");
        setup.copy("store", "backup");
        let db = setup.open("old").unwrap();
        put(&db, "xyz");
        db.upload_snapshot().unwrap();
        drop(db);
        setup.copy(&setup.attachments("store"), "lost");
        setup.copy("backup", "store");
        let primary = setup.take_over("new").unwrap();
        put(&primary, later);
        setup.copy("lost", &setup.attachments("store"));

        refusal(setup.take_over("third"), Corrupt, "that its snapshot holds");
        let problems = verify(&setup.log()).unwrap().unwrap().problems;
        assert!(problems.len() == 1 && problems[0].contains("that its snapshot holds"), "{problems:?}");
        put(&primary, "p");
    }
}

#[test]
fn a_copy_is_read_up_to_the_logs_end_and_becomes_the_primary_only_by_a_takeover() {
    let setup = Setup::new();
    put(&setup.open("live").unwrap(), "a");
    setup.copy("live", "closed");
    refusal(setup.open("closed"), Fenced, "another copy");
    let primary = setup.open("live").unwrap();
    setup.copy("live", "running");
    put(&primary, "b");
    for name in ["closed", "running"] {
        refusal(setup.open(name), Fenced, "another copy");
        refusal(setup.options().open_existing(setup.path(name)), Fenced, "another copy");
        let reader = setup.read(name).unwrap();
        assert_eq!((letters(&reader), reader.check().unwrap().entries), ("ab".into(), 2));
    }
    refusal(setup.read("absent"), InUse, "restore");
    assert!(!setup.path("absent").exists());
    put(&primary, "c");
    primary.upload_snapshot().unwrap();
    refusal(setup.read("closed"), Trimmed, "open_without_log");
    drop(primary);

    setup.copy("live", "heir");
    put(&setup.take_over("heir").unwrap(), "d");
    refusal(setup.open("live"), Fenced, "heir");
    assert_eq!(letters(&setup.open("heir").unwrap()), "abcd");
}

#[test]
fn a_renamed_primary_goes_on_and_an_old_copy_in_its_place_does_not() {
    let setup = Setup::new();
    put(&setup.open("first").unwrap(), "a");
    setup.copy("first", "backup");
    fs::rename(setup.path("first"), setup.path("second")).unwrap();
    setup.copy("second", "first");
    refusal(setup.open("first"), Fenced, "another copy");
    put(&setup.open("second").unwrap(), "b");
    // With the same inodes, as on a cloned disk.
    setup.copy("backup", "second");
    refusal(setup.open("second"), Fenced, "another copy");
    assert_eq!(letters(&setup.take_over("second").unwrap()), "ab");
}

#[test]
fn a_primary_outlives_a_trim_that_ignores_its_hold_and_a_snapshot_mends_that() {
    let (setup, problems) = (Setup::new(), |setup: &Setup| verify(&setup.log()).unwrap().unwrap().problems);
    put(&setup.open("db").unwrap(), "ab");
    setup.log().release("kv").and_then(|()| setup.log().trim(3)).unwrap();
    assert!(problems(&setup)[0].contains("a restore needs every record after 0"));
    setup.open("db").unwrap().upload_snapshot().unwrap();
    assert!(problems(&setup).is_empty());
}
