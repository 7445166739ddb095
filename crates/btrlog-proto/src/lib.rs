//! The formats and state machines of btrlog. **Internal: this crate has no stable API.**
//!
//! Nothing here touches a socket, a file, a clock, a thread or a source of randomness. Datagrams, disk writes and
//! store requests are outputs; their completions, the time and a seed are inputs. A driver owns a [`client::Client`]
//! or a [`node::Worker`] and only carries bytes for it. The one exception is the key material of [`secure`].
//!
//! The modules are layers, and none uses one of a later line. `testing/btrlog-shape` holds them to that.
//!
//! | Layer | Modules |
//! |---|---|
//! | Ground | `ids`, `time`, `rng`, `ranges`, `rules`, `store`, `error`, `limits` |
//! | Bytes | `format`, `buffer`, `wire`, `journal`, `secure` |
//! | Datagrams | `net` |
//! | What machines run on | `runtime` |
//! | Objects | `archive`, `audit`, `tidy` |
//! | Signs of life | `lease` |
//! | What the modes share | `epoch` |
//! | Modes | `quorum`, `bucket`, `chain` |
//! | Across epochs | `transition`, `reader` |
//! | Tasks | `writer`, `admin` |
//! | The client | `client` |
//! | The node | `node` |

pub mod admin;
pub mod archive;
pub mod audit;
pub mod bucket;
pub mod chain;
pub mod client;
pub mod epoch;
pub mod format;
pub mod journal;
pub mod lease;
pub mod limits;
pub mod net;
pub mod node;
pub mod quorum;
pub mod reader;
pub mod rules;
pub mod runtime;
pub mod secure;
pub mod store;
pub mod tidy;
pub mod transition;
pub mod wire;
pub mod writer;

mod buffer;
mod error;
mod ids;
mod ranges;
mod rng;
mod time;

pub use buffer::{Pool, RecordBuffer};
pub use error::{Error, ErrorKind, Result};
pub use ids::{Epoch, KeyId, LogId, Lsn, NodeId, Nonce, SessionId, TaskId};
pub use ranges::RangeSet;
pub use rng::Rng;
pub use time::{Backoff, Instant, Time};

/// The map for lookups on the append path. Its order is that of insertions and removals, so the hasher's random seed
/// changes no behaviour.
pub(crate) type Map<K, V> = indexmap::IndexMap<K, V, foldhash::fast::RandomState>;
