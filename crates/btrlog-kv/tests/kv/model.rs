//! What a database should hold. One map has all its tables, since a mark and a name lead the keys of the named ones.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use btrlog_kv::{Change, Db, Entry, Error, ErrorKind, ReadTransaction, Result, WriteTransaction};

pub type Map = BTreeMap<Vec<u8>, Vec<u8>>;
/// `None` deletes, and [`delete_range`] makes the pairs that stand for more.
pub type Writes = Vec<(Vec<u8>, Option<Vec<u8>>)>;

/// No test that uses the model has a key of its own that starts with these, or sorts after them.
const TABLE: &[u8] = b"\xff\xff\xff\xfftable";
const RANGE: &[u8] = b"\xff\xff\xff\xffrange";

/// The model's key for a table's key.
pub fn in_table(table: Option<&str>, key: &[u8]) -> Vec<u8> {
    table.map_or(key.to_vec(), |name| [TABLE, name.as_bytes(), &[0], key].concat())
}

/// The reverse of [`in_table`].
pub fn split(key: &[u8]) -> (Option<&str>, &[u8]) {
    let Some(rest) = key.strip_prefix(TABLE) else { return (None, key) };
    let (name, key) = rest.split_at(rest.iter().position(|&byte| byte == 0).unwrap());
    (Some(str::from_utf8(name).unwrap()), &key[1..])
}

/// One table's entries, under its own keys.
pub fn table(map: &Map, table: Option<&str>) -> Map {
    let own = map.iter().filter(|(key, _)| split(key).0 == table);
    own.map(|(key, value)| (split(key).1.to_vec(), value.clone())).collect()
}

pub fn delete_range(table: Option<&str>, start: &[u8], end: Option<&[u8]>) -> (Vec<u8>, Option<Vec<u8>>) {
    ([RANGE, &in_table(table, start)].concat(), end.map(<[u8]>::to_vec))
}

type Bounds<'a> = (Bound<&'a [u8]>, Bound<&'a [u8]>);

fn as_range<'a>(key: &'a [u8], end: &'a Option<Vec<u8>>) -> Option<(Option<&'a str>, Bounds<'a>)> {
    let (table, start) = split(key.strip_prefix(RANGE)?);
    Some((table, (Bound::Included(start), end.as_deref().map_or(Bound::Unbounded, Bound::Excluded))))
}

pub fn from_feed(change: Change<'_>) -> (Vec<u8>, Option<Vec<u8>>) {
    match change {
        Change::Put { table, key, value } => (in_table(table, key), Some(value.to_vec())),
        Change::Delete { table, key } => (in_table(table, key), None),
        Change::DeleteRange { table, start, end } => delete_range(table, start, end),
    }
}

pub fn get(db: &Db, key: &[u8]) -> Result<Option<Vec<u8>>> {
    let (table, key) = split(key);
    table.map_or_else(|| db.get(key), |name| db.table(name)?.get(key))
}

/// The entries of every table whose keys start with `prefix`.
pub fn read(view: &ReadTransaction<'_>, prefix: &[u8]) -> Result<Map> {
    let mut map = collect(view.prefix(prefix))?;
    for name in view.tables()? {
        let entries = collect(view.table(&name)?.prefix(prefix))?;
        assert!(!entries.is_empty() || !prefix.is_empty(), "the table {name} is listed, and has no key");
        map.extend(entries.into_iter().map(|(key, value)| (in_table(Some(&name), &key), value)));
    }
    Ok(map)
}

pub fn all(db: &Db) -> Result<Map> {
    read(&db.begin_read()?, b"")
}

pub fn pair(entry: Entry) -> (Vec<u8>, Vec<u8>) {
    (entry.key().to_vec(), entry.value().to_vec())
}

/// Also asserts the order, which a map would hide.
pub fn collect(range: impl Iterator<Item = Result<Entry>>) -> Result<Map> {
    let pairs = range.map(|entry| entry.map(pair)).collect::<Result<Vec<_>>>()?;
    assert!(pairs.is_sorted_by(|a, b| a.0 < b.0), "a range is out of order");
    Ok(Map::from_iter(pairs))
}

pub fn stage(transaction: &mut WriteTransaction<'_>, writes: &Writes) -> Result<()> {
    writes.iter().try_for_each(|(key, value)| match (as_range(key, value), split(key), value) {
        (Some((None, bounds)), ..) => transaction.delete_range(bounds),
        (Some((Some(name), bounds)), ..) => transaction.table(name)?.delete_range(bounds),
        (None, (None, key), Some(value)) => transaction.put(key, value),
        (None, (None, key), None) => transaction.delete(key),
        (None, (Some(name), key), Some(value)) => transaction.table(name)?.put(key, value),
        (None, (Some(name), key), None) => transaction.table(name)?.delete(key),
    })
}

pub fn commit(db: &Db, writes: &Writes) -> Result<()> {
    let [(key, value)] = &writes[..] else { return db.transact(|transaction| stage(transaction, writes)) };
    match (as_range(key, value), split(key), value) {
        (Some((None, bounds)), ..) => db.delete_range(bounds),
        (Some((Some(name), bounds)), ..) => db.table(name)?.delete_range(bounds),
        (None, (None, key), Some(value)) => db.put(key, value),
        (None, (None, key), None) => db.delete(key),
        (None, (Some(name), key), Some(value)) => db.table(name)?.put(key, value),
        (None, (Some(name), key), None) => db.table(name)?.delete(key),
    }
}

/// Returns the writes that undo these, with one for each key that they touch.
pub fn apply(map: &mut Map, writes: Writes) -> Writes {
    let mut undo = BTreeMap::new();
    for (key, value) in writes {
        let is_within = |(table, bounds): (_, Bounds<'_>), key: &[u8]| {
            split(key).0 == table && std::ops::RangeBounds::<[u8]>::contains(&bounds, split(key).1)
        };
        let singles = match as_range(&key, &value) {
            Some(range) => map.keys().filter(|key| is_within(range, key)).map(|key| (key.clone(), None)).collect(),
            None => vec![(key, value)],
        };
        for (key, value) in singles {
            let old = match value {
                Some(value) => map.insert(key.clone(), value),
                None => map.remove(&key),
            };
            undo.entry(key).or_insert(old);
        }
    }
    undo.into_iter().collect()
}

/// Short enough to read, unlike the maps.
fn difference(found: &Map, expected: &Map) -> String {
    let keys: Vec<_> = found.keys().chain(expected.keys()).filter(|&key| found.get(key) != expected.get(key)).collect();
    let size = |map: &Map| map.get(keys[0]).map(Vec::len);
    let end = &keys[0][keys[0].len().saturating_sub(8)..];
    format!(
        "{} entries, not {}; the key ending in {end:02x?} has a value of size {:?}, and should have another, of size {:?}",
        found.len(),
        expected.len(),
        size(found),
        size(expected)
    )
}

#[track_caller]
pub fn assert_same(found: &Map, expected: &Map) {
    assert!(found == expected, "{}", difference(found, expected));
}

/// By a scan and by `check`.
#[track_caller]
pub fn assert_holds(db: &Db, expected: &Map) {
    assert_same(&all(db).unwrap(), expected);
    let checked = db.check().unwrap();
    assert_eq!((checked.entries, checked.bytes), (expected.len() as u64, size(expected)));
    assert_eq!(checked.tables, expected.keys().filter_map(|key| split(key).0).collect::<BTreeSet<_>>().len() as u64);
}

pub fn size(map: &Map) -> u64 {
    map.iter().map(|(key, value)| (split(key).1.len() + value.len()) as u64).sum()
}

/// The states that a crash may leave: the latest, or any back to the last one that is known to be durable.
#[derive(Clone, Default)]
pub struct History {
    pub latest: Map,
    undo: Vec<Writes>,
}

impl History {
    /// Takes note of a commit by its outcome. One that fails and leaves the handle working has not happened.
    pub fn record(&mut self, writes: Writes, outcome: &Result<()>) {
        if outcome.as_ref().err().is_none_or(|error| error.needs_reopen()) {
            self.undo.push(apply(&mut self.latest, writes));
        }
    }

    pub fn all_is_durable(&mut self) {
        self.undo.clear();
    }

    pub fn is_certain(&self) -> bool {
        self.undo.is_empty()
    }

    /// How many of the last commits `found` lacks, if it may.
    pub fn losses(&self, found: &Map) -> Result<usize, String> {
        if *found == self.latest {
            return Ok(0);
        }
        let mut state = self.latest.clone();
        for (count, undo) in self.undo.iter().rev().enumerate() {
            apply(&mut state, undo.clone());
            if *found == state {
                return Ok(count + 1);
            }
        }
        Err(format!("no state of the last {} matches: {}", self.undo.len() + 1, difference(found, &state)))
    }

    /// What a recovery has shown must never be lost again.
    pub fn settle(&mut self, found: Map) -> Result<usize, String> {
        let losses = self.losses(&found)?;
        *self = History { latest: found, undo: Vec::new() };
        Ok(losses)
    }
}

/// Asserts an error's kind, and that its text has these words.
#[track_caller]
pub fn refusal<T>(result: Result<T>, kind: ErrorKind, words: &str) -> Error {
    let Err(error) = result else { panic!("it succeeded, where {kind:?} was due") };
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?} is not {kind:?} with {words:?}");
    error
}
