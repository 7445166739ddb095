//! What every state machine runs on: timers, store requests and datagrams, all through a [`Context`].
//!
//! A task is *stepped* whenever something that it waits for has happened. It looks at its context, does what it can, and
//! says what it waits for next. Machines nest by passing the context on.

mod calls;
mod context;
mod counters;
mod documents;
mod events;
mod leases;
mod settings;
mod task;
mod timers;
mod update;
mod work;

pub use calls::{Call, Ticket};
pub(crate) use calls::{transfer_time, unanswered};
pub use context::Context;
pub(crate) use context::{Reply, Shared};
pub use counters::Counters;
pub(crate) use documents::deleted;
pub use documents::{LoadRegistry, Versioned};
pub use events::Event;
pub(crate) use leases::{Lease, Leases, SEARCH_INTERVAL};
pub use settings::Settings;
pub use task::{Handle, Machine, Operation, Task};
pub(crate) use timers::Timers;
pub(crate) use update::{Edit, Update, knock};
pub(crate) use work::Work;
