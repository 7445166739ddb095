//! Putting groups together again. One that a crash has left unfinished is dropped.

use btrlog::Lsn;

use super::{Batch, Fragment, NOT_FIRST, NOT_LAST, Ops, Position};
use crate::{Error, Result, TRANSACTION_SIZE_MAX};

impl Fragment<'_> {
    pub fn is_first(&self) -> bool {
        self.flags & NOT_FIRST == 0
    }
}

#[derive(Debug)]
pub struct Assembler {
    /// The point after the last record.
    pub position: Position,
    /// The same, but before a group that is not finished.
    pub whole: Position,
    group: Option<Vec<u8>>,
}

impl Assembler {
    pub fn new(position: Position) -> Assembler {
        Assembler { position, whole: position, group: None }
    }

    /// Returns the group that this fragment completes.
    pub fn take(&mut self, fragment: Fragment<'_>, session: u64) -> Result<Option<Batch>> {
        let Fragment { lsn, flags, bytes } = fragment;
        let malformed = || Error::damaged(format!("redo record {lsn} is malformed"));
        self.position = Position { lsn, bytes: self.position.bytes + bytes.len() as u64, session };
        let begun = self.group.take();
        let mut group = if fragment.is_first() { Vec::new() } else { begun.ok_or_else(malformed)? };
        group.extend_from_slice(bytes);
        if group.len() > 2 * TRANSACTION_SIZE_MAX {
            return Err(malformed());
        }
        if flags & NOT_LAST != 0 {
            self.group = Some(group);
            return Ok(None);
        }
        Ops::parse(&group).ok_or_else(malformed)?;
        self.whole = self.position;
        Ok(Some(Batch(group)))
    }

    /// Takes a record that the database did not write, which counts as a group without changes.
    pub fn skip(&mut self, lsn: Lsn) -> Batch {
        *self = Assembler::new(Position { lsn, session: 0, ..self.position });
        Batch::default()
    }
}

/// Applies each group as it is completed.
pub struct Replay<'a> {
    pub assembler: Assembler,
    apply: &'a dyn Fn(Ops<'_>) -> Result<()>,
}

impl<'a> Replay<'a> {
    pub fn new(position: Position, apply: &'a dyn Fn(Ops<'_>) -> Result<()>) -> Replay<'a> {
        Replay { assembler: Assembler::new(position), apply }
    }

    pub fn position(&self) -> Position {
        self.assembler.position
    }

    /// Goes on from a point whose data has come from elsewhere.
    pub fn move_to(&mut self, position: Position) {
        self.assembler = Assembler::new(position);
    }

    pub fn apply(&self, ops: Ops<'_>) -> Result<()> {
        (self.apply)(ops)
    }

    /// Takes a fragment of a local log.
    pub fn take(&mut self, fragment: Fragment<'_>) -> Result<()> {
        self.assembler.take(fragment, 0)?.map_or(Ok(()), |group| self.apply(group.ops()))
    }
}
