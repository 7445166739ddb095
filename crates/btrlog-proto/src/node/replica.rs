//! One log on one node: the rules that keep it safe. A node holds one epoch of a log at a time.

use std::cmp::Ordering;
use std::time::Duration;

use crate::format::record::Run;
use crate::journal::LogState;
use crate::rules::Rule;
use crate::wire::{Assignment, Holdings, Refusal};
use crate::{Epoch, LogId, Lsn, NodeId, Nonce, Pool, RecordBuffer};

/// What an append would do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Novelty<'a> {
    /// The run from its first record that is not held.
    New(Run<'a>),
    Duplicate,
    /// Other bytes at an LSN that is held, which no correct writer sends.
    Contradiction(Lsn),
}

#[derive(Clone, Debug)]
pub struct Replica {
    pub state: LogState,
    /// Every one of them lies above the floor.
    pub records: RecordBuffer,
}

impl Replica {
    /// An epoch is only sent once its swap has landed, and by then all earlier ones are in the store.
    pub fn new(log: LogId, assignment: Assignment, member: NodeId) -> Replica {
        let floor = assignment.open.first - 1;
        let state = LogState { log, assignment, member, sealed: false, closed: false, floor, commit: floor, moves: 0 };
        Replica { state, records: RecordBuffer::default() }
    }

    pub fn epoch(&self) -> Epoch {
        self.state.assignment.open.epoch
    }

    /// Whether a request for `epoch` is about the records held here.
    pub fn check(&self, epoch: Epoch) -> Result<(), Refusal> {
        match epoch.cmp(&self.epoch()) {
            Ordering::Greater => Err(Refusal::Unknown),
            Ordering::Equal if !self.state.closed => Ok(()),
            _ => Err(Refusal::Superseded),
        }
    }

    /// Like [`check`](Self::check), but for a caller, whose epoch may share only its number with this one.
    #[inline]
    pub fn check_caller(&self, epoch: Epoch, nonce: Nonce) -> Result<(), Refusal> {
        if epoch == self.epoch() && nonce != self.state.assignment.open.nonce && Rule::NonceIsChecked.holds() {
            return Err(Refusal::Foreign);
        }
        self.check(epoch)
    }

    /// Whether the writer of `epoch` may append.
    pub fn check_writable(&self, epoch: Epoch, nonce: Nonce) -> Result<(), Refusal> {
        self.check_caller(epoch, nonce)?;
        if self.state.sealed { Err(Refusal::Sealed) } else { Ok(()) }
    }

    pub fn has(&self, lsn: Lsn) -> bool {
        lsn <= self.state.floor || self.records.held().contains(lsn)
    }

    pub fn novelty<'a>(&self, run: Run<'a>) -> Novelty<'a> {
        let run = run.skip_to(self.state.floor + 1);
        if self.records.held().from(run.first).first().is_some_and(|held| held.start < run.end()) {
            let mut pairs = run.records().filter_map(|(lsn, record)| Some((lsn, record, self.records.record(lsn)?)));
            if let Some((lsn, ..)) = pairs.find(|(_, record, held)| record != held) {
                return Novelty::Contradiction(lsn);
            }
        }
        let run = run.skip_to(self.records.held().first_missing(run.first));
        if run.count > 0 { Novelty::New(run) } else { Novelty::Duplicate }
    }

    /// Returns whether it rose.
    pub fn raise_commit(&mut self, commit: Lsn) -> bool {
        let rises = commit > self.state.commit;
        self.state.commit = self.state.commit.max(commit);
        rises
    }

    /// The store must have every record up to `floor`. Returns whether it rose.
    pub fn raise_floor(&mut self, pool: &mut Pool, floor: Lsn) -> bool {
        let rises = floor > self.state.floor;
        if rises {
            self.state.floor = floor;
            self.raise_commit(floor);
            self.records.recycle_through(pool, floor);
        }
        rises
    }

    /// What stays stops the old writer without a look at the store, and is a witness against a manifest that is put back.
    pub fn close(&mut self, end: Option<Lsn>) {
        self.state.commit = end.unwrap_or(self.state.commit);
        self.state.sealed = true;
        self.state.closed = true;
        self.state.assignment.open.members = Vec::new();
        self.records = RecordBuffer::default();
    }

    pub fn last(&self) -> Lsn {
        self.records.last().unwrap_or(self.state.floor)
    }

    pub fn has_committed_records(&self) -> bool {
        self.records.first().is_some_and(|first| first <= self.state.commit)
    }

    pub fn holdings(&self, from: Lsn, is_final: bool) -> Holdings {
        let held =
            self.records.held().from(from).first().map_or(Lsn::MAX..Lsn::MAX, |held| held.start.max(from)..held.end);
        // A scan goes on to this record, and a batch whose end is not here has not committed with this member's help.
        let last = match Rule::ScanEndsBatch.holds() {
            true => self.records.last_batch_end(self.state.floor, self.last()),
            false => self.last(),
        };
        let LogState { floor, commit, .. } = self.state;
        Holdings { from, floor, commit, held, last, is_sure: true, is_final, silence: Duration::ZERO }
    }
}
