//! Getting frames to a node's port: datagrams, sessions, congestion control, and knowing which nodes answer.

mod contacts;
mod dialer;
mod flight;
mod outbox;

pub use contacts::{ContactStats, Traffic};
pub(crate) use contacts::{Contacts, REJECTION_PATIENCE, Sender, denied};
pub(crate) use dialer::{Dial, Dialer};
pub(crate) use flight::{BytePosition, Piece};
pub use outbox::{Outbox, Packer};
