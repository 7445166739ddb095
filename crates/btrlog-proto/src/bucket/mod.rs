//! Reading and ending a `bucket` epoch. Its writer is in `writer/bucket`.
//!
//! The epoch is a row of create-only slots. Its records are those of the slots before the first one that holds none,
//! and it is ended by putting a seal there. Seals are never removed, so a writer cannot get past one however long it
//! has slept.

mod reach;
mod slots;
mod walk;

pub(crate) use reach::Reach;
pub(crate) use slots::{Found, Slots};
pub(crate) use walk::Walk;
