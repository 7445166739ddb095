//! Random settings and random transactions.

use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use btrlog_kv::internal::{OptionsExt, Tuning, names};
use btrlog_kv::{Db, Durability, KEY_SIZE_MAX, Layout, Options, Policy, Release};

use crate::dice::Dice;
use crate::disk::SimDisk;
use crate::model::{self, Map, Writes};

/// So long that nothing happens by the clock.
pub const NEVER: Duration = Duration::from_secs(3600);

pub const LAYOUTS: [Layout; 2] = [Layout::Packed, Layout::Sparse];

pub fn files(layout: Layout) -> &'static [&'static str] {
    match layout {
        Layout::Packed => &[names::SUPER, names::PACKED, names::REDO],
        _ => &[names::SUPER, names::PAGES, names::MAPS[0], names::MAPS[1], names::REDO],
    }
}

pub fn file_of_pages(layout: Layout) -> &'static str {
    files(layout)[1]
}

/// Small enough that little data evicts pages, fills segments and wraps the log.
pub fn tiny() -> Tuning {
    Tuning {
        threads: false,
        cache_pages: Some(24),
        redo_segment_size: 32 << 10,
        segment_size: 32 << 10,
        ..Tuning::default()
    }
}

/// What stays the same through a database's life.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub layout: Layout,
    pub page_size: usize,
    pub tuning: Tuning,
}

impl Shape {
    pub fn random(dice: &mut Dice) -> Shape {
        let layout = dice.pick(&LAYOUTS);
        Shape::of(layout, dice)
    }

    pub fn of(layout: Layout, dice: &mut Dice) -> Shape {
        let (redo_segment_size, segment_size) = (dice.within(1..5) << 14, dice.pick(&[0, 0, 48, 128]) << 10);
        let tuning = Tuning { redo_segment_size, segment_size, packed_redo: dice.percent(25), ..tiny() };
        Shape { layout, page_size: dice.pick(&[8192, 8192, 16384]), tuning }
    }

    /// The rest may differ at each opening.
    pub fn options(&self, dice: &mut Dice) -> Options {
        let paper = Policy::Paper { threshold: dice.pick(&[0, 100, 1024, 4096]), segment_size: 16 << dice.below(7) };
        let policy = dice.pick(&[Policy::Adaptive, Policy::Adaptive, Policy::PAPER, paper, paper, Policy::FullPage]);
        let release = dice.pick(&[Release::Keep, Release::Zero, Release::Trim]);
        let options = Options::default().layout(self.layout);
        if self.layout == Layout::Sparse { options.policy(policy).release(release) } else { options }
            .page_size(self.page_size)
            .checkpoint_size(16 << 10 << dice.below(6))
            .checkpoint_interval(NEVER)
            .tuning(Tuning { cache_pages: Some(24 + dice.skewed(64)), ..self.tuning })
    }
}

pub fn durability(is_each_commit: bool, interval: Duration) -> Durability {
    if is_each_commit { Durability::EachCommit } else { Durability::Interval(interval) }
}

#[derive(Clone, Debug)]
pub struct Workload {
    dice: Dice,
    prefix: Vec<u8>,
    keys: usize,
    /// The percentage of keys near the limit. They differ only at their ends, so the tree grows deep.
    long_keys: usize,
    value_size: usize,
    /// The percentage of values that need pages of their own, or nearly.
    large_values: usize,
    /// Each has an equal part of the keys.
    tables: &'static [Option<&'static str>],
}

impl Workload {
    pub fn random(dice: &mut Dice, prefix: &[u8]) -> Workload {
        let (keys, long_keys, value_size) = dice.pick(&[
            (8, 20, 300),
            (3000, 0, 16),
            (2000, 0, 200),
            (300, 0, 2500),
            (500, 30, 300),
            (300, 100, 50),
            (250, 100, 2000),
        ]);
        let large_values = dice.pick(&[0, 200, 1500]) / keys.max(50);
        Workload {
            dice: dice.split(),
            prefix: prefix.to_vec(),
            keys,
            long_keys,
            value_size,
            large_values,
            tables: &[None],
        }
    }

    pub fn with_tables(mut self) -> Workload {
        const LONGEST: &str = "a table whose name is as long as any can be, with 64 bytes in it";
        let tables =
            self.dice.pick(&[&[None][..], &[None, Some("a")], &[Some("a"), None, Some(LONGEST)], &[Some("b")]]);
        Workload { tables, ..self }
    }

    fn key(&self, number: usize) -> Vec<u8> {
        let mut key = self.prefix.clone();
        if number * 37 % 100 < self.long_keys {
            key.resize(KEY_SIZE_MAX - 2 - number / 100 % 2, b'k');
        }
        key.extend((number as u16).to_be_bytes());
        model::in_table(self.tables[number * self.tables.len() / self.keys], &key)
    }

    pub fn any_key(&mut self) -> Vec<u8> {
        let number = self.dice.below(self.keys);
        self.key(number)
    }

    fn value(&mut self) -> Vec<u8> {
        let size = match self.dice.percent(self.large_values) {
            true => self.dice.pick(&[1900, 3900, 8000, 16200, 30_000]) + self.dice.below(400),
            false => self.dice.below(self.value_size),
        };
        let mut value = self.dice.bytes(size);
        // Zeros are what unwritten space holds, and the adaptive policy counts them.
        value[self.dice.pick(&[0, size / 2, size, size])..].fill(0);
        value
    }

    fn put(&mut self, key: Vec<u8>) -> (Vec<u8>, Option<Vec<u8>>) {
        (key, Some(self.value()))
    }

    /// A small change in place, which makes a small delta.
    fn touch(&mut self, map: &Map) -> (Vec<u8>, Option<Vec<u8>>) {
        let key = self.any_key();
        match map.range(key.clone()..).next().filter(|(_, value)| !value.is_empty()) {
            Some((key, value)) => {
                let mut value = value.clone();
                let at = self.dice.below(value.len());
                value[at] = value[at].wrapping_add(1);
                (key.clone(), Some(value))
            }
            None => self.put(key),
        }
    }

    /// It stays among the keys with its prefix, and leaves the prefix itself.
    fn delete_range(&mut self) -> (Vec<u8>, Option<Vec<u8>>) {
        let mut keys = [self.any_key(), self.any_key()];
        keys.sort();
        // A transaction with only an empty range would count as one that only reads.
        let is_empty = keys[0] == keys[1];
        keys[1].extend(is_empty.then_some(0));
        let [(table, start), (other, end)] = keys.each_ref().map(|key| model::split(key));
        let (first, beyond) = ([&self.prefix[..], &[0]].concat(), [&self.prefix[..], &[0xff]].concat());
        let beyond = Some(&beyond[..]).filter(|_| !self.prefix.is_empty());
        match self.dice.below(8) {
            0 => model::delete_range(table, if beyond.is_some() { &first } else { b"" }, beyond),
            _ => model::delete_range(table, start, if table == other { Some(end) } else { beyond }),
        }
    }

    /// One transaction on a database that holds `map`. It is never empty.
    pub fn next(&mut self, map: &Map) -> Writes {
        let key = self.any_key();
        let run = 1 + self.dice.skewed(self.keys);
        match self.dice.below(100) {
            0..22 => vec![self.put(key)],
            22..24 => vec![self.delete_range()],
            24 => (0..self.dice.within(2..12))
                .map(|_| if self.dice.percent(40) { self.delete_range() } else { self.touch(map) })
                .collect(),
            25..35 => vec![(key, None)],
            35..60 => vec![self.touch(map)],
            60..75 => (0..self.dice.within(2..30)).map(|_| self.touch(map)).collect(),
            75..88 => (0..self.dice.within(2..20))
                .map(|_| (self.any_key(), self.dice.percent(75).then(|| self.value())))
                .collect(),
            // Neighbours arrive and leave together, which splits and merges pages.
            88..94 => {
                let first = self.dice.below(self.keys - run + 1);
                (first..first + run).map(|number| self.put(self.key(number))).collect()
            }
            94..99 => {
                let share = self.dice.pick(&[85, 100]);
                let doomed = map.range(key.clone()..).take(run).filter(|_| self.dice.percent(share));
                doomed.map(|(key, _)| key.clone()).chain([key]).map(|key| (key, None)).collect()
            }
            // Longer than a segment of the log.
            _ => {
                let size = self.dice.within(64 << 10..128 << 10);
                vec![(key, Some(self.dice.bytes(size)))]
            }
        }
    }

    /// Commits `count` transactions to both.
    pub fn run(&mut self, db: &Db, map: &mut Map, count: usize) {
        for _ in 0..count {
            let writes = self.next(map);
            model::commit(db, &writes).unwrap();
            model::apply(map, writes);
        }
    }
}

/// For tests that are not random: one thread, and little cache.
pub fn plain_options() -> Options {
    Options::default().tuning(tiny())
}

pub fn threaded_options() -> Options {
    Options::default().tuning(Tuning { threads: true, ..tiny() })
}

/// For what a background thread does. The deadline only ends a test that has failed.
pub fn wait_until(what: &str, holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "waited in vain until {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

pub fn new_disk() -> SimDisk {
    SimDisk::new(&mut Dice::new(0))
}

pub fn new_db() -> Db {
    new_disk().open(&plain_options()).unwrap()
}

/// Keys that sort by their numbers.
pub fn numbered(number: usize) -> Vec<u8> {
    format!("key{number:06}").into_bytes()
}

/// Sets these keys to random values of one size, a hundred in each commit.
pub fn fill(db: &Db, map: &mut Map, numbers: Range<usize>, size: usize, dice: &mut Dice) {
    for first in numbers.clone().step_by(100) {
        let batch = first..numbers.end.min(first + 100);
        let writes = batch.map(|number| (numbered(number), Some(dice.bytes(size)))).collect();
        model::commit(db, &writes).unwrap();
        model::apply(map, writes);
    }
}

pub fn clear(db: &Db, map: &mut Map) {
    model::commit(db, &std::mem::take(map).into_keys().map(|key| (key, None)).collect()).unwrap();
}
