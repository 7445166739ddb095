//! One machine's database, and the threads that use it whatever its role is.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::sleep;
use std::time::Duration;

use btrlog_kv::{Db, ErrorKind, Result};
use parking_lot::Mutex;

use super::chain::Chain;
use crate::dice::Dice;
use crate::tally::Tally;

const PAUSE: Duration = Duration::from_millis(5);

/// What all threads of a run share.
#[derive(Default)]
pub struct Run {
    pub chain: Chain,
    pub tally: Mutex<Tally>,
    pub is_over: AtomicBool,
}

impl Run {
    /// Counts a success. A fault may stop anything, but only with an error that says to wait or to give way.
    #[track_caller]
    pub fn tolerate<T>(&self, what: &'static str, outcome: Result<T>) -> Option<T> {
        self.tally.lock().note(what, outcome.is_ok());
        if let Err(error) = &outcome {
            let is_passing = matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Fenced | ErrorKind::Conflict);
            assert!(is_passing, "one of the {what} has failed: {error:?}");
        }
        outcome.ok()
    }
}

pub struct Opened {
    pub db: Db,
    /// The longest chain that it has shown.
    shown: AtomicUsize,
}

pub struct Member {
    pub directory: PathBuf,
    opened: Mutex<Option<Arc<Opened>>>,
}

impl Member {
    pub fn new(directory: PathBuf) -> Member {
        Member { directory, opened: Mutex::default() }
    }

    pub fn opened(&self) -> Option<Arc<Opened>> {
        self.opened.lock().clone()
    }

    pub fn is_primary(&self) -> bool {
        self.opened().is_some_and(|it| it.db.is_primary())
    }

    /// Closes the database, and opens it in the given way.
    pub fn open(&self, run: &Run, what: &'static str, open: impl FnOnce(&Path) -> Result<Db>) {
        self.close(run);
        let db = run.tolerate(what, open(&self.directory));
        *self.opened.lock() = db.map(|db| Arc::new(Opened { db, shown: 0.into() }));
    }

    pub fn close(&self, run: &Run) {
        let Some(opened) = self.opened.lock().take() else { return };
        while Arc::strong_count(&opened) > 1 {
            sleep(PAUSE);
        }
        run.tolerate("closes", Arc::into_inner(opened).expect("nobody else has it").db.close());
    }

    pub fn wipe(&self, run: &Run) {
        self.close(run);
        if self.directory.exists() {
            std::fs::remove_dir_all(&self.directory).unwrap();
        }
    }

    /// Takes over whenever the log is free.
    pub fn stand_by(&self, run: &Run) {
        while !run.is_over.load(SeqCst) {
            if let Some(opened) = self.opened().filter(|it| !it.db.is_primary()) {
                let outcome = opened.db.stand_by_while(|| !run.is_over.load(SeqCst) && self.opened().is_some());
                let has_won = run.tolerate("waits of a standby", outcome) == Some(true);
                run.tally.lock().note("promotions", has_won);
            }
            sleep(PAUSE);
        }
    }

    /// Commits and reads.
    pub fn work(&self, run: &Run, mut dice: Dice) {
        while !run.is_over.load(SeqCst) {
            let Some(opened) = self.opened() else {
                sleep(PAUSE);
                continue;
            };
            let is_primary = opened.db.is_primary();
            if dice.percent(if is_primary { 85 } else { 20 }) {
                match run.chain.commit(&opened.db) {
                    Err(error) if error.kind() == ErrorKind::Invalid && !is_primary => {}
                    outcome => _ = run.tolerate("commits", outcome),
                }
            } else {
                let mark = run.chain.state().mark;
                run.tolerate(
                    if is_primary { "views of a primary" } else { "views of a replica" },
                    opened.check(run, mark),
                );
            }
            drop(opened);
            sleep(PAUSE * dice.below(if is_primary { 3 } else { 12 }) as u32);
        }
    }
}

impl Opened {
    /// Returns whether it had reached `position`, where the chain has `marked` commits.
    pub fn check(&self, run: &Run, (position, marked): (u64, usize)) -> Result<bool> {
        let acknowledged = run.chain.state().acknowledged;
        let (is_primary, shown) = (self.db.is_primary(), self.shown.load(SeqCst));
        let has_reached = self.db.wait_for(position, PAUSE)?;
        let length = run.chain.check(&self.db)?;
        assert!(length >= shown, "it has gone back from {shown} commits to {length}");
        assert!(length >= acknowledged || !is_primary, "a primary shows {length} of {acknowledged} commits");
        assert!(length >= marked || !has_reached, "it shows {length} commits at position {position}, not {marked}");
        self.shown.fetch_max(length, SeqCst);
        Ok(has_reached)
    }
}
