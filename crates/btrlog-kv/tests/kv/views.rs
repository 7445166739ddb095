//! Views that outlast the history's memory.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::{io, thread};

use btrlog_kv::ErrorKind::{Conflict, DiskFull};
use btrlog_kv::internal::{OptionsExt, Tuning};
use btrlog_kv::{Db, Options};
use parking_lot::Mutex;

use crate::dice::{Dice, for_seeds};
use crate::disk::SimDisk;
use crate::hooked::Hooks;
use crate::model::{self, Map, refusal};
use crate::tally::Tally;
use crate::workload::{NEVER, Shape, Workload, durability, fill, new_disk, numbered, plain_options};

/// The least memory with which old values move to the disk.
const SMALL: usize = 64 << 10;

fn hooked(hook: impl Fn() -> io::Result<std::fs::File> + Send + Sync + 'static) -> Db {
    Hooks::nameless(hook).on(&new_disk(), plain_options().history_size(SMALL)).open("").unwrap()
}

#[test]
fn random_views_and_transactions_outlast_the_memory() {
    let mut tally = Tally::default();
    let is_whole = for_seeds(14, |mut dice| {
        let (dice, mut map) = (&mut dice, Map::new());
        let mut shape = Shape::random(dice);
        shape.tuning.threads = dice.percent(30);
        let db = SimDisk::new(dice).open(&shape.options(dice).history_size(SMALL)).unwrap();
        let (mut workload, mut open) = (Workload::random(dice, b"").with_tables(), Vec::new());
        for _ in 0..50 {
            let (transaction, key) = (db.begin_write().unwrap(), workload.any_key());
            let (table, own_key) = model::split(&key);
            table.map_or_else(|| transaction.get(own_key), |name| transaction.read_table(name)?.get(own_key)).unwrap();
            open.push((db.begin_read().unwrap(), map.clone(), transaction, key, false));
            for _ in 0..dice.skewed(30) {
                let writes = workload.next(&map);
                model::commit(&db, &writes).unwrap();
                for (key, old) in model::apply(&mut map, writes) {
                    let has_changed = old.is_some() || map.contains_key(&key);
                    open.iter_mut().for_each(|(.., read, is_stale)| *is_stale |= *read == key && has_changed);
                }
            }
            let stats = db.stats();
            assert!(stats.history_bytes <= SMALL, "{stats:?}");
            tally.note("steps with old values on the disk", stats.history_disk_bytes > 0);
            if open.len() > 5 {
                let (view, old, mut transaction, _, is_stale) = open.swap_remove(dice.below(open.len()));
                model::assert_same(&model::read(&view, b"").unwrap(), &old);
                let backwards = view.range(..).rev().map(|entry| model::pair(entry.unwrap()));
                assert!(backwards.eq(model::table(&old, None).into_iter().rev()));
                for key in (0..20).map(|_| workload.any_key()) {
                    let (table, own_key) = model::split(&key);
                    let found = table.map_or_else(|| view.get(own_key), |name| view.table(name)?.get(own_key));
                    assert!(found.unwrap().as_ref() == old.get(&key));
                }
                match transaction.delete("nothing").and_then(|()| transaction.commit()) {
                    Ok(()) => assert!(!is_stale, "a transaction has committed on a stale read"),
                    refused => assert!(is_stale, "{:?}", refusal(refused, Conflict, "")),
                }
                tally.note(if is_stale { "conflicts" } else { "commits" }, true);
            }
        }
        drop(open);
        db.shrink().unwrap();
        assert_eq!(db.stats().history_disk_bytes, 0);
        model::assert_holds(&db, &map);
    });
    if is_whole {
        tally.require(50, &["steps with old values on the disk", "conflicts", "commits"]);
    }
}

/// On real files, since the simulated ones are on the heap. Without threads, this one makes every allocation.
#[test]
fn a_view_takes_bounded_memory_and_one_old_value_for_each_key() {
    let (directory, dice, mut map) = (tempfile::tempdir().unwrap(), &mut Dice::new(0), Map::new());
    let options = Options::default().cache_size(8 << 20).history_size(1 << 20).checkpoint_size(4 << 20);
    let options = options.durability(durability(false, NEVER)).tuning(Tuning { threads: false, ..Tuning::default() });
    let db = options.open(directory.path()).unwrap();
    fill(&db, &mut map, 0..3000, 1000, dice);
    fill(&db, &mut map, 3000..3050, 9000, dice);
    let view = db.begin_read().unwrap();
    let (mut disk_bytes, mut pages) = (0, Vec::new());
    let heap = allocation_counter::measure(|| {
        for _ in 0..20 {
            (0..3000).for_each(|number| db.put(numbered(number), [1; 1000]).unwrap());
            (3000..3050).for_each(|number| db.put(numbered(number), [1; 9000]).unwrap());
            disk_bytes = db.stats().history_disk_bytes.max(disk_bytes);
            pages.push(db.stats().pages_used);
        }
    });
    assert!(heap.bytes_max < 8 << 20, "{heap:?}");
    assert!((model::size(&map)..4 * model::size(&map)).contains(&disk_bytes), "{disk_bytes}");
    assert!(pages[10..].iter().max() < Some(&(pages[..10].iter().max().unwrap() + 200)), "{pages:?}");
    model::assert_same(&model::read(&view, b"").unwrap(), &map);
}

#[test]
fn a_view_outlasts_any_number_of_range_deletes_and_keeps_only_what_it_sees() {
    let (db, dice, mut map) = (new_disk().open(&plain_options()).unwrap(), &mut Dice::new(0), Map::new());
    fill(&db, &mut map, 0..300, 2000, dice);
    fill(&db, &mut map, 100..105, 20_000, dice);
    let view = db.begin_read().unwrap();
    let mut pages = Vec::new();
    for round in 1..=600 {
        db.delete_range(numbered(round % 280)..numbered(round % 280 + 20)).unwrap();
        db.transact(|it| (0..20).try_for_each(|at| it.put(numbered(round % 280 + at), [0; 2000]))).unwrap();
        pages.extend((round % 200 == 0).then(|| db.check().unwrap().pages));
    }
    assert!(pages[2] < pages[1] + pages[1] / 8, "{pages:?}");
    model::assert_same(&model::read(&view, b"").unwrap(), &map);
}

#[test]
fn a_view_ends_at_the_limit_of_the_disk_and_a_later_one_goes_on() {
    const LIMIT: u64 = 1 << 20;
    let (dice, mut map) = (&mut Dice::new(0), Map::new());
    let db = new_disk().open(&plain_options().history_size(SMALL).history_disk_size(LIMIT)).unwrap();
    fill(&db, &mut map, 0..3000, 1000, dice);
    let view = db.begin_read().unwrap();
    for first in (0..3000).step_by(100) {
        let (later, old) = (db.begin_read().unwrap(), map[&numbered(first)].clone());
        fill(&db, &mut map, first..first + 100, 1000, dice);
        assert!(db.stats().history_disk_bytes <= LIMIT && later.get(numbered(first)).unwrap() == Some(old));
    }
    assert!(!refusal(view.get(numbered(0)), Conflict, "history_disk_size").needs_reopen());
    model::assert_holds(&db, &map);
}

#[test]
fn a_file_of_old_values_that_is_full_or_damaged_ends_the_view_and_nothing_else() {
    for is_full in [true, false] {
        let files = Arc::new(Mutex::new(Vec::new()));
        let kept = files.clone();
        let db = hooked(move || match is_full {
            true => Err(io::ErrorKind::StorageFull.into()),
            false => tempfile::tempfile().inspect(|file| kept.lock().push(file.try_clone().unwrap())),
        });
        let (dice, mut map) = (&mut Dice::new(0), Map::new());
        fill(&db, &mut map, 0..500, 1000, dice);
        let view = db.begin_read().unwrap();
        fill(&db, &mut map, 0..500, 1000, dice);
        files.lock().iter().for_each(|file| std::os::unix::fs::FileExt::write_all_at(file, b"flaw", 500).unwrap());
        assert!(!refusal(model::read(&view, b""), Conflict, "too old").needs_reopen());
        fill(&db, &mut map, 0..500, 1000, dice);
        model::assert_holds(&db, &map);
    }
}

#[test]
fn a_commit_without_room_has_the_files_of_old_values_removed_before_it_gives_up() {
    let (disk, dice, mut map) = (new_disk(), &mut Dice::new(0), Map::new());
    let db = disk.open(&plain_options().history_size(SMALL)).unwrap();
    fill(&db, &mut map, 0..500, 1000, dice);
    let view = db.begin_read().unwrap();
    fill(&db, &mut map, 0..500, 1000, dice);
    assert!(db.stats().history_disk_bytes > 0);
    disk.set_capacity(Some(disk.space()));
    assert!(!refusal(db.put("large", dice.bytes(8 << 20)), DiskFull, "make room").needs_reopen());
    assert_eq!(db.stats().history_disk_bytes, 0);
    refusal(model::read(&view, b""), Conflict, "too old");
    model::assert_holds(&db, &map);
}

/// The commit stands still, with all its locks, whenever it wants a file. A reader that waited for it would hang.
#[test]
fn readers_go_on_in_the_middle_of_a_commit_that_outgrows_the_memory() {
    static DB: OnceLock<(Weak<Db>, Map)> = OnceLock::new();
    static IS_COMMITTING: AtomicBool = AtomicBool::new(false);
    static READS: AtomicUsize = AtomicUsize::new(0);
    let read = || {
        let (db, old) = DB.get().map(|(db, old)| (db.upgrade().unwrap(), old)).unwrap();
        model::assert_same(&model::all(&db).unwrap(), old);
        old.iter().step_by(50).for_each(|(key, value)| assert_eq!(db.get(key).unwrap().as_ref(), Some(value)));
        READS.fetch_add(1, SeqCst);
    };
    let db = Arc::new(hooked(move || {
        if IS_COMMITTING.load(SeqCst) {
            thread::spawn(read).join().unwrap();
        }
        tempfile::tempfile()
    }));
    let mut map = Map::new();
    fill(&db, &mut map, 0..2000, 100, &mut Dice::new(0));
    DB.set((Arc::downgrade(&db), map)).unwrap();
    IS_COMMITTING.store(true, SeqCst);
    db.transact(|it| (0..3000).try_for_each(|number| it.put(numbered(number), "new"))).unwrap();
    assert!(READS.load(SeqCst) > 5);
    model::assert_holds(&db, &(0..3000).map(|number| (numbered(number), "new".into())).collect());
}
