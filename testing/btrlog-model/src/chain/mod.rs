//! Mode `chain`: bids, lost answers, a proxy that repeats a PUT, folding and blobs, with an old or a lost manifest.
//!
//! | Decision | Shipped code |
//! |---|---|
//! | A link's LSN, and dropping links after a fold | `Manifest::end`, `placed_links`, `drop_links_below` |
//! | Whether a bid has landed, by the links | `chain::Fate::by_links` |
//! | Whether a listing shows that the manifest is old | `audit::Findings` |
//!
//! The appender's steps, settling by a segment, folding, tidying blobs and creating a log are modelled, with the same
//! switches.
//!
//! A link has one record. A version of the manifest is its content, as an ETag is. A swap may land without its answer,
//! and then be refused or time out. A listing and the reading of the manifest after it are one step, and so are a
//! fold's uploads. Trimming and fences are left out.

mod appender;
mod bounds;
mod fault;
mod state;
mod upkeep;
mod world;

pub use bounds::{Bounds, Fault, Survivors};
pub use state::State;
pub use world::{Chain, Step};
