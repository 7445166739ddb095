//! A primary that has been deposed answers no read, however it is asked.

use std::time::Duration;

use btrlog_kv::ErrorKind::{Fenced, Invalid};
use btrlog_kv::internal::{OptionsExt, Tuning, names};
use btrlog_kv::{Db, Durability, Error, Result};

use crate::disk::{Call, Fault, Trap};
use crate::model::refusal;
use crate::shop::{PATIENCE, Setup, letters, put};
use crate::workload::new_disk;

type Read<'a> = &'a dyn Fn(&Db) -> Result<()>;

#[test]
fn every_read_of_a_deposed_primary_is_fenced() {
    let absent = |found: Option<Vec<u8>>| found.map(drop).ok_or_else(|| Box::<dyn std::error::Error>::from("absent"));
    let reads: [Read<'_>; 7] = [
        &|db| db.get("b").map(drop),
        &|db| db.range(..).next().unwrap().map(drop),
        &|db| db.prefix("b").next_back().transpose().map(drop),
        &|db| db.begin_read()?.get("b").map(drop),
        &|db| db.begin_write().and_then(|transaction| transaction.get("b").and_then(|_| transaction.commit())),
        &|db| db.transact(|transaction| transaction.get("b")).map(drop),
        // The application's own error would say that the key is absent.
        &|db| db.try_transact(|it| absent(it.get("b")?)).map_err(|error| *error.downcast::<Error>().unwrap()),
    ];
    for durability in [Durability::EachCommit, Durability::Interval(Duration::MAX)] {
        for (index, read) in reads.iter().enumerate() {
            let setup = Setup::new();
            // Without threads, only the read itself can find out.
            let options = setup.options().durability(durability).tuning(Tuning { threads: false, ..Tuning::default() });
            let old = options.open(setup.path("old")).unwrap();
            old.put("a", "").and_then(|()| old.sync()).unwrap();
            let before = old.begin_read().unwrap();
            assert_eq!(before.get("b").unwrap(), None);
            let new = if index % 2 == 0 { setup.take_over("new") } else { setup.options().restore(setup.path("new")) };
            put(&new.unwrap(), "b");
            assert!(refusal(read(&old), Fenced, "").needs_reopen());
            refusal(before.get("b"), Fenced, "");
            assert!(!old.is_primary());
        }
    }
}

#[test]
fn an_idle_primary_learns_that_it_has_lost() {
    let setup = Setup::new();
    let old = setup.options().name("first").address("10.0.0.1:80").open(setup.path("old")).unwrap();
    let holder = setup.log().info().unwrap().holder.unwrap();
    assert_eq!((&*holder.name, holder.address.as_deref()), ("first", Some("10.0.0.1:80")));
    assert!(old.is_primary() && old.lost_timeout(Duration::ZERO).is_none());
    let _new = setup.take_over("new").unwrap();
    assert_eq!(old.lost_timeout(PATIENCE).unwrap().kind(), Fenced);
    assert_eq!(old.lost().kind(), Fenced);
    refusal(old.stand_by(), Fenced, "");
    refusal(old.close(), Fenced, "");
}

#[test]
fn a_primary_whose_disk_fails_lets_a_standby_take_over() {
    let (setup, disk) = (Setup::new(), new_disk());
    // The directory only has to exist, since all I/O goes to the disk.
    drop(Db::open(setup.path("old")).unwrap());
    let old = setup.options().lease(Duration::from_secs(3600)).disk(disk.mount()).open(setup.path("old")).unwrap();
    let standby = setup.replica("new").unwrap();
    put(&old, "a");
    let fault = Fault::Error(std::io::ErrorKind::Other);
    disk.set_trap(Some(Trap { fault, calls: &[Call::Sync], file: Some(names::PACKED), after: 0 }));
    assert!(old.checkpoint().unwrap_err().needs_reopen());
    standby.stand_by().unwrap();
    assert_eq!(letters(&standby), "a");
    assert!(old.lost().needs_reopen());
}

#[test]
fn a_bad_lease_or_name_is_refused_before_anything_is_claimed() {
    let setup = Setup::new();
    let primary = setup.open("db").unwrap();
    let cases = [
        (setup.options().lease(Duration::from_millis(99)), "lease"),
        (setup.options().lease(Duration::MAX), "lease"),
        (setup.options().name(""), "name"),
        (setup.options().name("a\nb"), "name"),
        (setup.options().address("x".repeat(256)), "address"),
        (setup.options().retain(Duration::MAX), "retained"),
    ];
    for (options, words) in cases {
        refusal(options.take_over(setup.path("new")), Invalid, words);
    }
    assert!(!setup.path("new").exists());
    put(&primary, "a");
    primary.upload_snapshot().unwrap();
}
