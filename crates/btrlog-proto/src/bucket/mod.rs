//! Mode `bucket`: writing an epoch, reading its slots, and ending it.
//!
//! The epoch is a row of create-only slots. Its records are those of the slots before the first one that holds none,
//! and it is ended by putting a seal there. Seals are never removed, so a writer cannot get past one however long it
//! has slept.

mod reach;
mod slots;
mod walk;
mod writer;

pub(crate) use reach::Reach;
pub(crate) use slots::{Found, Slots};
pub(crate) use walk::Walk;
pub(crate) use writer::Pipeline;
