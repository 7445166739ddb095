//! A full disk, and I/O errors. The crash test has both too, at random.

use std::io;
use std::thread;

use btrlog_kv::internal::names::{PACKED, PAGES, REDO, SUPER};
use btrlog_kv::{Db, Error, ErrorKind, Layout, Options, Release};

use crate::dice::{Dice, for_seeds};
use crate::disk::{Call, Fault, SimDisk, Trap};
use crate::model::{self, History, Map, Writes, refusal};
use crate::workload::{LAYOUTS, Shape, file_of_pages, fill, new_disk, numbered, plain_options, threaded_options};

const BROKEN: Fault = Fault::Error(io::ErrorKind::Other);

/// The settings of a database that has this file.
fn options_with(name: &str) -> Options {
    plain_options().layout(if name == PAGES { Layout::Sparse } else { Layout::Packed })
}

/// Adds keys from `first` on, until one is refused. Returns the error and that commit.
fn fill_up(db: &Db, map: &mut Map, first: usize, dice: &mut Dice) -> (Error, Writes) {
    let size = dice.pick(&[1500, 5000, 40_000]);
    for number in first..first + 100_000 {
        let writes = vec![(numbered(number), Some(dice.bytes(size)))];
        match model::commit(db, &writes) {
            Ok(()) => model::apply(map, writes),
            error => return (refusal(error, ErrorKind::DiskFull, "make room"), writes),
        };
    }
    panic!("the disk never fills");
}

#[test]
fn a_full_disk_refuses_commits_loses_nothing_and_recovers() {
    for_seeds(24, |mut dice| {
        let (dice, mut map) = (&mut dice, Map::new());
        let disk = SimDisk::new(dice);
        if dice.percent(30) {
            disk.lack_fallocate();
        }
        let shape = Shape::random(dice);
        let options = shape.options(dice);
        let options = if shape.layout == Layout::Sparse { options.release(Release::Keep) } else { options };
        let options = options.checkpoint_size(dice.pick(&[64 << 10, 1 << 30]));
        let mut db = disk.open(&options).unwrap();
        for round in 0..3 {
            disk.set_capacity(Some(disk.space() + dice.below(2 << 20)));
            let (error, _) = fill_up(&db, &mut map, round * 100_000, dice);
            assert!(!error.needs_reopen(), "{error:?}");
            model::assert_holds(&db, &map);
            // It opens while the disk is still full, after a close or a crash.
            if dice.percent(60) {
                if dice.percent(50) {
                    disk.crash(Fault::PowerCut);
                }
                drop(db);
                db = disk.open(&options).unwrap();
                model::assert_holds(&db, &map);
            }
            disk.set_capacity(None);
            fill(&db, &mut map, 0..20, 5000, dice);
        }
        db.close().unwrap();
        model::assert_holds(&disk.open(&options).unwrap(), &map);
    });
}

#[test]
fn deleting_makes_room_on_a_full_disk() {
    for_seeds(12, |mut dice| {
        let (disk, mut map) = (SimDisk::new(&mut dice), Map::new());
        let db = disk.open(&plain_options().layout(dice.pick(&LAYOUTS))).unwrap();
        disk.set_capacity(Some(dice.within(4 << 20..6 << 20)));
        // The same dice, for values of the same size.
        fill_up(&db, &mut map, 0, &mut dice.clone());
        let count = map.len();
        std::mem::take(&mut map).into_keys().for_each(|key| db.delete(key).unwrap());
        fill_up(&db, &mut map, count, &mut dice);
        assert!(map.len() > count / 2, "{} entries after {count}", map.len());
        model::assert_holds(&db, &map);
    });
}

#[test]
fn the_smallest_databases_take_deletes_on_a_disk_that_filled_while_they_were_closed() {
    for (layout, count) in LAYOUTS.into_iter().flat_map(|layout| [0, 1, 50, 300].map(|count| (layout, count))) {
        let (disk, mut map, options) = (new_disk(), Map::new(), Options::default().layout(layout));
        fill(&disk.open(&options).unwrap(), &mut map, 0..count, 50, &mut Dice::new(0));
        // The last delete finds the database empty. Others take whatever room it gives back.
        for number in [0, 1, count] {
            disk.set_capacity(Some(disk.space()));
            let db = disk.open(&options).unwrap();
            db.delete(numbered(number)).unwrap();
            map.remove(&numbered(number));
            db.close().unwrap();
        }
        model::assert_holds(&disk.open(&options).unwrap(), &map);
    }
}

#[test]
fn threads_that_fill_the_disk_together_lose_nothing() {
    for_seeds(10, |mut dice| {
        let disk = SimDisk::new(&mut dice);
        let options = threaded_options().layout(dice.pick(&LAYOUTS)).checkpoint_size(256 << 10);
        let db = disk.open(&options).unwrap();
        disk.slow_syncs();
        disk.set_capacity(Some(disk.space() + dice.below(8 << 20)));
        let write = |index: usize, mut dice: Dice| {
            let mut history = History::default();
            let (error, writes) = fill_up(&db, &mut history.latest, index * 100_000, &mut dice);
            assert!(!error.needs_reopen(), "{error}");
            history.record(writes, &Err(error));
            history
        };
        let histories = thread::scope(|scope| {
            let start = |index| (index, dice.split());
            [0, 1, 2, 3]
                .map(start)
                .map(|(index, dice)| scope.spawn(move || write(index, dice)))
                .map(|it| it.join().unwrap())
        });
        disk.crash(Fault::PowerCut);
        drop(db);
        disk.set_capacity(None);
        let db = disk.open(&options).unwrap();
        for (index, history) in histories.iter().enumerate() {
            history.losses(&model::collect(db.prefix(format!("key{index}"))).unwrap()).unwrap();
        }
        db.check().unwrap();
    });
}

#[test]
fn a_database_that_found_no_room_to_be_created_can_be_created_later() {
    for options in LAYOUTS.map(|layout| plain_options().layout(layout)) {
        let roomy = new_disk();
        drop(roomy.open(&options).unwrap());
        for capacity in (0..12).map(|halvings| (roomy.space() - 1) >> halvings) {
            let disk = new_disk();
            disk.set_capacity(Some(capacity));
            if let error @ Err(_) = disk.open(&options) {
                refusal(error, ErrorKind::DiskFull, "make room");
            }
            assert!(disk.faults() > 0);
            disk.set_capacity(None);
            let db = disk.open(&options).unwrap();
            db.put("key", "value").unwrap();
            model::assert_holds(&db, &Map::from([("key".into(), "value".into())]));
        }
    }
}

#[test]
fn a_failed_write_or_sync_stops_the_handle_and_loses_nothing() {
    let calls: [&[Call]; 2] = [&[Call::Write], &[Call::Sync]];
    for (name, calls) in [REDO, PACKED, PAGES, SUPER].into_iter().flat_map(|name| calls.map(|calls| (name, calls))) {
        let (disk, mut history) = (new_disk(), History::default());
        let db = disk.open(&options_with(name)).unwrap();
        fill(&db, &mut history.latest, 0..20, 100, &mut Dice::new(0));
        let (snapshot, mut transaction) = (db.begin_read().unwrap(), db.begin_write().unwrap());
        transaction.put("never", "committed").unwrap();

        disk.set_trap(Some(Trap { fault: BROKEN, calls, file: Some(name), after: 0 }));
        let result = db.put("unsure", "");
        history.record(vec![("unsure".into(), Some(Vec::new()))], &result);
        let later = [
            result.and_then(|()| db.checkpoint()),
            db.get("unsure").map(drop),
            db.range(..).next().unwrap().map(drop),
            snapshot.get("unsure").map(drop),
            transaction.commit(),
            db.delete(numbered(0)),
            db.sync(),
            db.checkpoint(),
            db.shrink(),
            db.check().map(drop),
        ];
        drop(snapshot);
        for (index, result) in later.into_iter().chain([db.close()]).enumerate() {
            assert!(result.as_ref().is_err_and(Error::needs_reopen), "{name} {calls:?}, call {index}: {result:?}");
            refusal(result, ErrorKind::Other, "a simulated failure");
        }
        let db = disk.open(&plain_options()).unwrap();
        history.settle(model::collect(db.range(..)).unwrap()).unwrap();
        model::assert_holds(&db, &history.latest);
    }
}

/// The file may go on looking longer than it is on the disk.
#[test]
fn growth_that_a_failed_sync_has_lost_is_not_relied_on() {
    for name in [PACKED, PAGES, REDO] {
        for_seeds(80, |mut dice| {
            let (disk, mut history) = (SimDisk::new(&mut dice), History::default());
            let db = disk.open(&options_with(name)).unwrap();
            disk.set_trap(Some(Trap { fault: BROKEN, calls: &[Call::Sync], file: Some(name), after: 0 }));
            let writes = vec![("large".into(), Some(dice.bytes(800_000)))];
            let result = model::commit(&db, &writes);
            history.record(writes, &result);
            assert!(result.and(db.close()).is_err());

            let db = disk.open(&plain_options()).unwrap();
            history.settle(model::collect(db.range(..)).unwrap()).unwrap();
            fill(&db, &mut history.latest, 0..1, 100, &mut dice);
            db.close().unwrap();
            disk.crash(Fault::PowerCut);
            model::assert_holds(&disk.open(&plain_options()).unwrap(), &history.latest);
        });
    }
}

#[test]
fn a_failed_read_fails_only_its_own_call() {
    LAYOUTS.into_iter().for_each(fail_reads);
}

fn fail_reads(layout: Layout) {
    let (disk, mut map) = (new_disk(), Map::new());
    fill(&disk.open(&plain_options().layout(layout)).unwrap(), &mut map, 0..1000, 100, &mut Dice::new(0));
    let db = disk.open(&plain_options()).unwrap();
    let trap = Trap { fault: BROKEN, calls: &[Call::Read], file: Some(file_of_pages(layout)), after: 0 };
    disk.set_trap(Some(trap));
    assert!(!refusal(db.get(numbered(500)), ErrorKind::Other, "a simulated failure").needs_reopen());
    disk.set_trap(Some(Trap { after: 5, ..trap }));
    let mut range = db.range(..);
    refusal(model::collect(range.by_ref()), ErrorKind::Other, "a simulated failure");
    assert!(range.next().is_none() && range.next_back().is_none());
    model::assert_holds(&db, &map);
}
