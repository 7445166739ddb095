//! What a database should hold.

use std::collections::BTreeMap;

use btrlog_kv::{Db, Entry, Error, ErrorKind, Result, WriteTransaction};

pub type Map = BTreeMap<Vec<u8>, Vec<u8>>;
/// `None` deletes.
pub type Writes = Vec<(Vec<u8>, Option<Vec<u8>>)>;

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
    writes.iter().try_for_each(|(key, value)| match value {
        Some(value) => transaction.put(key, value),
        None => transaction.delete(key),
    })
}

pub fn commit(db: &Db, writes: &Writes) -> Result<()> {
    match &writes[..] {
        [(key, Some(value))] => db.put(key, value),
        [(key, None)] => db.delete(key),
        _ => db.transact(|transaction| stage(transaction, writes)),
    }
}

/// Returns the writes that undo these.
pub fn apply(map: &mut Map, writes: Writes) -> Writes {
    let swap = |(key, value): (Vec<u8>, _)| match value {
        Some(value) => (key.clone(), map.insert(key, value)),
        None => (key.clone(), map.remove(&key)),
    };
    let mut undo: Writes = writes.into_iter().map(swap).collect();
    undo.reverse();
    undo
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
    assert_same(&collect(db.range(..)).unwrap(), expected);
    let checked = db.check().unwrap();
    assert_eq!((checked.entries, checked.bytes), (expected.len() as u64, size(expected)));
}

pub fn size(map: &Map) -> u64 {
    map.iter().map(|(key, value)| (key.len() + value.len()) as u64).sum()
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
