//! Files that format 1 has written must stay readable.
//!
//! `golden.txt` has a line for each file: its path, then its bytes in hexadecimal, with `*N` after a byte that repeats.

use std::fs;

use btrlog::blocking::Client;
use btrlog_kv::{Db, Options};
use tempfile::TempDir;

use crate::model::{self, Map};

fn unpack() -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    for mut words in include_str!("golden.txt").lines().map(|line| line.split(' ')) {
        let path = directory.path().join(words.next().unwrap());
        let decode = |word: &str| {
            let (hex, count) = word.split_once('*').unwrap_or((word, "1"));
            let bytes = (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap());
            bytes.collect::<Vec<_>>().repeat(count.parse().unwrap())
        };
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, words.map(decode).collect::<Vec<_>>().concat()).unwrap();
    }
    directory
}

/// Two levels and a large value were stored first. Then `key1` got an adaptive delta, `key9` one in the paper's
/// policy, `key5` was deleted, and `last` reached only the log.
fn expected() -> Map {
    let mut map: Map = (1..=9).map(|number| (format!("key{number}").into(), vec![b'0' + number; 2000])).collect();
    map.extend(
        [("key1", "a".into()), ("key9", "b".into()), ("large", "L".repeat(30_000)), ("last", "c".into())]
            .map(|(key, value): (&str, String)| (key.into(), value.into())),
    );
    map.remove(&b"key5"[..]);
    map
}

#[test]
fn a_directory_opens_and_replays_its_log() {
    let directory = unpack();
    model::assert_holds(&Db::open(directory.path().join("local")).unwrap(), &expected());
}

#[test]
fn a_snapshot_and_the_records_after_it_are_restored() {
    let directory = unpack();
    let log = Client::connect(directory.path().join("store").to_str().unwrap()).unwrap().log("shop").unwrap();
    model::assert_holds(&Options::default().log(log).restore(directory.path().join("new")).unwrap(), &expected());
}
