//! Disk space and memory.

use btrlog_kv::internal::{OptionsExt, Tuning};
use btrlog_kv::{Layout, Options, VALUE_SIZE_MAX};

use crate::dice::Dice;
use crate::disk::Fault;
use crate::model::{self, Map};
use crate::workload::{NEVER, clear, durability, fill, new_db, new_disk, numbered, plain_options, tiny};

#[test]
fn the_sparse_files_stop_growing_when_the_data_does() {
    let (disk, dice, mut map) = (new_disk(), &mut Dice::new(0), Map::new());
    let mut spaces = Vec::new();
    for round in 0..20 {
        let db = disk.open(&plain_options().layout(Layout::Sparse).checkpoint_size(256 << 10)).unwrap();
        // Fresh keys each time, so that only freed pages can be used again.
        let first = round * 10_000;
        fill(&db, &mut map, first..first + 3000, 200, dice);
        fill(&db, &mut map, first + 3000..first + 3010, 50_000, dice);
        clear(&db, &mut map);
        if round % 3 == 0 {
            disk.crash(Fault::PowerCut);
        }
        drop(db);
        spaces.push(disk.space());
    }
    assert_eq!(spaces[5], spaces[19], "{spaces:?}");
}

#[test]
fn pages_merge_as_they_empty_and_the_tree_gets_shallow_again() {
    let (db, dice) = (new_db(), &mut Dice::new(0));
    let mut keys: Vec<_> = (0..2000).map(|number| [vec![b'k'; 500], numbered(number)].concat()).collect();
    dice.shuffle(&mut keys);
    keys.iter().for_each(|key| db.put(key, "").unwrap());
    let full = db.check().unwrap();
    assert!(full.depth >= 3, "{full:?}");
    keys[100..].iter().for_each(|key| db.delete(key).unwrap());
    let sparse = db.check().unwrap();
    assert!(sparse.entries == 100 && sparse.pages < full.pages / 5, "{sparse:?} after {full:?}");
    keys[..100].iter().for_each(|key| db.delete(key).unwrap());
    let empty = db.check().unwrap();
    assert_eq!((empty.entries, empty.pages, empty.depth), (0, 1, 1));
}

#[test]
fn shrinking_gives_the_sparse_layouts_space_back() {
    let (disk, dice, mut map) = (new_disk(), &mut Dice::new(0), Map::new());
    let db = disk.open(&plain_options().layout(Layout::Sparse).checkpoint_size(64 << 10)).unwrap();
    fill(&db, &mut map, 0..5000, 500, dice);
    clear(&db, &mut map);
    fill(&db, &mut map, 0..100, 500, dice);
    let before = disk.space();
    db.shrink().unwrap();
    assert!(disk.space() < before / 5, "{} of {before}", disk.space());
    fill(&db, &mut map, 50..2000, 500, dice);
    model::assert_holds(&db, &map);
}

/// On real files, since the simulated ones are on the heap. Without threads, this one makes every allocation.
#[test]
fn the_heap_stays_near_the_caches_budget_with_far_more_data() {
    const BUDGET: usize = 4 << 20;
    /// For the log's buffers, the maps and one transaction.
    const ALLOWANCE: usize = 3 << 20;
    let (directory, dice) = (tempfile::tempdir().unwrap(), &mut Dice::new(0));
    let options = Options::default().cache_size(BUDGET).durability(durability(false, NEVER));
    let options = options.tuning(Tuning { threads: false, ..Tuning::default() });
    let heap = allocation_counter::measure(|| {
        let db = options.open(directory.path()).unwrap();
        (0..20_000).for_each(|number| db.put(numbered(number), dice.bytes(1500)).unwrap());
        (0..2000).for_each(|_| db.put(numbered(dice.below(20_000)), dice.bytes(1500)).unwrap());
        assert_eq!(db.range(..).map(Result::unwrap).count(), 20_000);
        assert_eq!(db.check().unwrap().entries, 20_000);
        let stats = db.stats();
        assert!((BUDGET / 2..=BUDGET).contains(&stats.cache_bytes) && stats.pages_read > 4000, "{stats:?}");
    });
    println!("{heap:?}");
    assert!((BUDGET / 2..BUDGET + ALLOWANCE).contains(&(heap.bytes_max as usize)), "{heap:?}");
}

#[test]
fn the_largest_value_survives_a_crash_and_a_close() {
    let (disk, value) = (new_disk(), Dice::new(0).bytes(VALUE_SIZE_MAX));
    let tuning = Tuning { redo_segment_size: 2 << 20, ..tiny() };
    let options = Options::default().checkpoint_size(1 << 30).tuning(tuning);
    let db = disk.open(&options).unwrap();
    db.put("large", &value).unwrap();
    disk.crash(Fault::PowerCut);
    drop(db);
    disk.open(&options).unwrap().close().unwrap();
    let db = disk.open(&options).unwrap();
    assert!(db.get("large").unwrap() == Some(value));
    db.delete("large").unwrap();
    assert_eq!(db.check().unwrap().pages, 1);
}
