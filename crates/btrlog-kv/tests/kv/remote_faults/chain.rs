//! The model. Each commit adds its id to a chain of keys, and makes other changes that follow from that id. So any view
//! says which commits it has, in which order, and all else in it can be worked out.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Mutex, MutexGuard, PoisonError};

use btrlog_kv::{Db, Result};

use crate::dice::Dice;
use crate::model::{self, Map, Writes};

const LINK: &str = "chain/";
const KEYS: usize = 40;
/// A commit with such a value takes two records of the log.
const LARGE: usize = (1 << 20) + 1000;

#[derive(Default)]
pub struct Chain(Mutex<State>);

#[derive(Default)]
pub struct State {
    /// The longest chain that has been acknowledged or shown. Every other must be a prefix of it.
    known: BTreeMap<usize, u64>,
    refused: HashSet<u64>,
    unknown: HashSet<u64>,
    last_id: u64,
    /// The chain's length at the latest commit that has been acknowledged.
    pub acknowledged: usize,
    /// A position, and a length that the chain has there at least.
    pub mark: (u64, usize),
}

impl State {
    #[track_caller]
    fn learn(&mut self, index: usize, id: u64) {
        assert_eq!(*self.known.entry(index).or_insert(id), id, "the history has forked at commit {index}");
        assert!(!self.refused.contains(&id), "commit {index}, with id {id}, was refused for certain");
    }

    /// What the last view of all must have.
    pub fn length(&self) -> usize {
        self.known.last_key_value().map_or(0, |(index, _)| index + 1)
    }

    /// How many commits of unknown outcome have happened, and how many have not.
    pub fn unknown_outcomes(&self) -> (usize, usize) {
        let kept = self.known.values().filter(|id| self.unknown.contains(id)).count();
        (kept, self.unknown.len() - kept)
    }
}

/// What a commit changes. `value` makes a value of a size.
fn changes(id: u64, value: impl Fn(usize) -> Vec<u8>) -> Writes {
    let mut dice = Dice::new(id);
    let mut changes = Vec::new();
    for _ in 0..dice.within(1..5) {
        let (table, key) = (dice.pick(&[None, Some("table")]), format!("data/{}", dice.below(KEYS)).into_bytes());
        changes.push(match dice.percent(2) {
            true => model::delete_range(table, &key, Some(b"data0")),
            false => (model::in_table(table, &key), dice.percent(80).then(|| value(dice.skewed(10_000)))),
        });
    }
    // It has a key of its own, which is soon deleted, so that the database stays small.
    changes.push(("large".into(), (id % 97 == 40).then(|| value(LARGE))));
    changes
}

/// Stands for a value, so that only those that last have to be made.
fn recipe(id: u64, size: usize) -> Vec<u8> {
    [id, size as u64].map(u64::to_le_bytes).concat()
}

fn value(recipe: &[u8]) -> Vec<u8> {
    let [id, size] = [0, 8].map(|at| u64::from_le_bytes(*recipe[at..].first_chunk().unwrap()));
    Dice::new(id).bytes(size as usize)
}

impl Chain {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn commit(&self, db: &Db) -> Result<()> {
        let id = {
            let mut state = self.state();
            state.last_id += 1;
            state.last_id
        };
        let outcome = db.transact(|transaction| {
            let last = transaction.prefix(LINK).next_back().transpose()?;
            let index =
                last.map_or(0, |link| str::from_utf8(&link.key()[LINK.len()..]).unwrap().parse::<usize>().unwrap() + 1);
            transaction.put(format!("{LINK}{index:08}"), id.to_le_bytes())?;
            model::stage(transaction, &changes(id, |size| value(&recipe(id, size))))?;
            Ok(index)
        });
        let mut state = self.state();
        match &outcome {
            Ok(index) => {
                state.learn(*index, id);
                state.acknowledged = state.acknowledged.max(index + 1);
            }
            Err(error) if error.needs_reopen() => _ = state.unknown.insert(id),
            Err(error) => {
                assert!(!state.known.values().any(|known| *known == id), "id {id} has been shown, yet: {error:?}");
                state.refused.insert(id);
            }
        }
        drop(state);
        let (length, position) = (outcome? + 1, db.position()?);
        let mut state = self.state();
        state.mark = state.mark.max((position, length));
        Ok(())
    }

    /// Checks that the database is a prefix of the history, with each commit whole, and returns its length.
    pub fn check(&self, db: &Db) -> Result<usize> {
        let mut links = model::all(db)?;
        let (rest, mut expected) = (links.split_off(&b"chain0"[..]), Map::new());
        let mut state = self.state();
        for (index, (key, id)) in links.iter().enumerate() {
            assert_eq!(key, format!("{LINK}{index:08}").as_bytes(), "commit {index} is missing");
            let id = u64::from_le_bytes(id[..].try_into().unwrap());
            state.learn(index, id);
            model::apply(&mut expected, changes(id, |size| recipe(id, size)));
        }
        drop(state);
        let is_whole = expected.into_iter().map(|(key, recipe)| (key, value(&recipe))).eq(rest);
        assert!(is_whole, "the data is not that of the first {} commits", links.len());
        Ok(links.len())
    }
}
