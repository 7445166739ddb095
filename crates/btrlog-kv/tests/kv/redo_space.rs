//! The local log starts small, grows cheaply, and gives its space back.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, io, thread};

use btrlog_kv::internal::names::REDO;
use btrlog_kv::internal::{OptionsExt, Tuning};
use btrlog_kv::{Db, ErrorKind, Layout, Options};

use crate::dice::{Dice, for_seeds};
use crate::disk::{Fault, SimDisk, Trap};
use crate::file::BLOCK;
use crate::hooked::{Event, Hooks};
use crate::model::{self, History, Map, Writes, refusal};
use crate::tally::Tally;
use crate::workload::{NEVER, fill, new_disk, numbered, wait_until};

const SMALL: usize = 128 << 10;

/// The log has its real segments, which the other tests make tiny.
fn options() -> Options {
    Options::default().checkpoint_interval(NEVER).tuning(Tuning { threads: false, ..Tuning::default() })
}

fn log_size(disk: &SimDisk) -> usize {
    disk.space_of(REDO).1
}

fn value_of(size: usize, dice: &mut Dice) -> Writes {
    vec![(numbered(dice.below(4)), Some(dice.bytes(size)))]
}

/// What has reached the log's file.
#[derive(Debug, Default)]
struct Traffic {
    bytes: usize,
    writes: usize,
    syncs: usize,
    /// Blocks that were written for the first time, and so need metadata.
    new_blocks: usize,
}

#[derive(Debug, Default)]
struct Seen {
    traffic: Traffic,
    is_written: Vec<bool>,
}

impl Seen {
    fn note(&mut self, event: Event) {
        let Seen { traffic, is_written } = self;
        match event {
            Event::Open => {}
            Event::Resize(size) => is_written.truncate(size / BLOCK),
            Event::Sync => traffic.syncs += 1,
            Event::Write { offset, size } => {
                let blocks = offset / BLOCK..(offset + size) / BLOCK;
                is_written.resize(is_written.len().max(blocks.end), false);
                traffic.new_blocks += is_written[blocks.clone()].iter().filter(|&&is_written| !is_written).count();
                is_written[blocks].fill(true);
                (traffic.bytes, traffic.writes) = (traffic.bytes + size, traffic.writes + 1);
            }
        }
    }
}

/// A new database, and a call that gives its log's traffic since the last.
fn watched() -> (Db, impl Fn() -> Traffic) {
    let seen = Arc::<Mutex<Seen>>::default();
    let watcher = seen.clone();
    let hooks = Hooks::before(move |name, event| {
        if name == REDO {
            watcher.lock().unwrap().note(event);
        }
    });
    let db = hooks.on(&new_disk(), options()).open("simulated").unwrap();
    let take = move || std::mem::take(&mut seen.lock().unwrap().traffic);
    take();
    (db, take)
}

#[test]
fn the_log_is_small_when_new_and_after_a_close_a_recovery_or_a_shrink() {
    let (disk, dice, mut map) = (new_disk(), &mut Dice::new(0), Map::new());
    let mut db = disk.open(&options()).unwrap();
    assert_eq!(log_size(&disk), SMALL);
    for way in 0..3 {
        fill(&db, &mut map, 0..300, 10_000, dice);
        assert!(log_size(&disk) > 3_000_000);
        match way {
            0 => db.shrink().unwrap(),
            1 => {
                db.close().unwrap();
                assert_eq!(log_size(&disk), SMALL);
                db = disk.open(&options()).unwrap();
            }
            _ => {
                disk.crash(Fault::PowerCut);
                db = disk.open(&options()).unwrap();
            }
        }
        assert_eq!(log_size(&disk), SMALL, "way {way}");
        model::assert_holds(&db, &map);
    }
}

#[test]
fn an_open_database_gives_back_the_room_of_a_large_transaction() {
    for is_idle in [true, false] {
        let disk = new_disk();
        let db = disk.open(&Options::default().checkpoint_interval(Duration::from_millis(5))).unwrap();
        db.put("large", Dice::new(0).bytes(16 << 20)).unwrap();
        wait_until("the log has shrunk", || {
            if !is_idle {
                db.put("small", "").unwrap();
            }
            log_size(&disk) <= if is_idle { SMALL } else { 8 << 20 }
        });
    }
}

#[test]
fn large_commits_write_their_bytes_once_in_large_records() {
    let ((db, traffic), dice) = (watched(), &mut Dice::new(0));
    (0..4).for_each(|number| db.put(numbered(number), dice.bytes(4_000_000)).unwrap());
    let traffic = traffic();
    // Each has 8 records, and grows the file once or twice.
    assert!((16_000_000..16_100_000).contains(&traffic.bytes) && traffic.syncs <= 4 * 10, "{traffic:?}");
}

#[test]
fn a_small_commit_is_one_write_into_written_blocks_unless_it_prepares_more() {
    for large in [0, 3_000_000] {
        let (db, traffic) = watched();
        db.put("large", Dice::new(0).bytes(large)).unwrap();
        traffic();
        let count_costly = || {
            let is_costly = |_: &usize| {
                db.put("small", "").unwrap();
                !matches!(traffic(), Traffic { bytes: BLOCK, writes: 1, syncs: 1, new_blocks: 0 })
            };
            (0..1500).filter(is_costly).count()
        };
        assert!((1..=15).contains(&count_costly()));
        db.checkpoint().unwrap();
        assert_eq!(count_costly(), 0);
    }
}

#[test]
fn no_commit_is_lost_in_a_crash_while_the_log_grows_or_shrinks() {
    let mut tally = Tally::default();
    let is_whole = for_seeds(40, |mut dice| {
        let (dice, mut history) = (&mut dice, History::default());
        let disk = SimDisk::new(dice);
        let tuning = Tuning { threads: false, packed_redo: dice.percent(25), ..Tuning::default() };
        let options = options().tuning(Tuning { redo_segment_size: dice.pick(&[256 << 10, 512 << 10]), ..tuning });
        for _ in 0..12 {
            let db = disk.open(&options).unwrap();
            history.settle(model::collect(db.range(..)).unwrap()).unwrap();
            let fault = dice.pick(&[Fault::PowerCut, Fault::PowerCut, Fault::Kill, Fault::Error(io::ErrorKind::Other)]);
            let is_in_shrink = dice.percent(50);
            let trap = Trap { file: Some(REDO), ..Trap::at_change(fault, dice.below(40)) };
            disk.set_trap((!is_in_shrink).then_some(trap));
            let has_failed = (0..dice.within(1..12)).any(|_| {
                let size = dice.pick(&[10, 10, 3000, 20_000, 100_000, 300_000]);
                let writes = value_of(size, dice);
                let result = model::commit(&db, &writes);
                history.record(writes, &result);
                result.is_err() || dice.percent(10) && db.shrink().is_err()
            });
            tally.note("faults in a commit", has_failed);
            // After a checkpoint, a close does nothing but shrink the log.
            if !has_failed && is_in_shrink && log_size(&disk) > SMALL {
                db.checkpoint().unwrap();
                disk.set_trap(Some(Trap::at_change(fault, dice.below(6))));
                tally.note("faults in a shrink", db.close().is_err());
            } else {
                disk.crash(dice.pick(&[Fault::PowerCut, Fault::Kill]));
            }
            disk.set_trap(None);
            if dice.percent(50) {
                disk.crash(Fault::PowerCut);
            }
            history.losses(&model::collect(disk.read(&options).unwrap().range(..)).unwrap()).unwrap();
        }
    });
    if is_whole {
        tally.require(50, &["faults in a commit", "faults in a shrink"]);
    }
}

#[test]
fn a_log_that_something_else_has_cut_short_is_reported() {
    let (disk, dice) = (new_disk(), &mut Dice::new(0));
    let db = disk.open(&options()).unwrap();
    let assert_reported = || {
        let copy = disk.fork();
        copy.mount().open(REDO).unwrap().set_size((log_size(&copy) - BLOCK) as u64).unwrap();
        refusal(copy.open(&options()), ErrorKind::Corrupt, "cut short");
    };
    for _ in 0..2 {
        assert_reported();
        db.put("large", dice.bytes(1 << 20)).unwrap();
        db.checkpoint().unwrap();
        assert_reported();
        db.shrink().unwrap();
    }
}

#[test]
fn threads_delete_through_the_smallest_log_on_a_disk_that_stays_full() {
    for layout in [Layout::Sparse, Layout::Packed] {
        let (disk, dice, mut map) = (new_disk(), &mut Dice::new(0), Map::new());
        fill(&disk.open(&options().layout(layout)).unwrap(), &mut map, 0..2000, 100, dice);
        let db = disk.open(&Options::default()).unwrap();
        disk.set_capacity(Some(disk.space()));
        disk.slow_syncs();
        thread::scope(|scope| {
            for first in [0, 400, 800, 1200] {
                let db = &db;
                scope.spawn(move || (first..first + 400).for_each(|number| db.delete(numbered(number)).unwrap()));
            }
        });
        map.retain(|key, _| *key >= numbered(1600));
        disk.crash(Fault::PowerCut);
        drop(db);
        disk.set_capacity(Some(disk.space()));
        model::assert_holds(&disk.open(&options()).unwrap(), &map);
    }
}

#[test]
fn a_large_commit_that_finds_no_room_in_the_log_leaves_the_disk_as_it_was() {
    for has_fallocate in [true, false] {
        let disk = new_disk();
        if !has_fallocate {
            disk.lack_fallocate();
        }
        let db = disk.open(&options()).unwrap();
        let before = disk.space();
        disk.set_capacity(Some(before + (1 << 20)));
        let writes: Writes = (0..2000).map(|number| ([numbered(number), vec![0; 1000]].concat(), None)).collect();
        assert!(!refusal(model::commit(&db, &writes), ErrorKind::DiskFull, "make room").needs_reopen());
        assert_eq!((log_size(&disk), disk.space()), (SMALL, before));
        model::commit(&db, &writes[..50].to_vec()).unwrap();
    }
}

#[test]
fn commits_go_on_while_another_thread_shrinks_the_log() {
    for_seeds(3, |mut dice| {
        let disk = SimDisk::new(&mut dice);
        let tuning = Tuning { redo_segment_size: 128 << 10, ..Tuning::default() };
        let (db, is_done) = (disk.open(&options().tuning(tuning)).unwrap(), AtomicBool::new(false));
        disk.slow_syncs();
        let write = |first: usize, mut dice: Dice| {
            let mut map = Map::new();
            for number in first..first + 60 {
                let size = dice.pick(&[10, 10, 10, 200_000]);
                fill(&db, &mut map, number..number + 1, size, &mut dice);
            }
            map
        };
        let maps = thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    db.shrink().unwrap();
                }
            });
            let start = |first| (first, dice.split());
            let writers = [0, 100, 200].map(start).map(|(first, dice)| scope.spawn(move || write(first, dice)));
            let maps = writers.map(|writer| writer.join());
            is_done.store(true, Relaxed);
            maps
        });
        disk.crash(Fault::PowerCut);
        drop(db);
        model::assert_holds(&disk.open(&options()).unwrap(), &maps.into_iter().flat_map(Result::unwrap).collect());
    });
}

/// A backup has read the superblock, and the writer shrinks the log without a new checkpoint.
#[test]
fn a_backup_begins_again_if_the_log_shrinks_under_it() {
    let (disk, mut map, target) = (new_disk(), Map::new(), tempfile::tempdir().unwrap());
    let db = disk.open(&options()).unwrap();
    fill(&db, &mut map, 0..100, 10_000, &mut Dice::new(0));
    db.checkpoint().unwrap();
    let writer = Mutex::new(Some(db));
    let hooks = Hooks::before(move |name, _| {
        if let Some(writer) = writer.lock().unwrap().take_if(|_| name == REDO) {
            writer.close().unwrap();
        }
    });
    hooks.on(&disk, options()).back_up("simulated", &target).unwrap();
    assert_eq!(log_size(&disk), SMALL);
    assert_eq!(fs::metadata(target.path().join(REDO)).unwrap().len(), SMALL as u64);
    model::assert_holds(&Db::open(&target).unwrap(), &map);
}
