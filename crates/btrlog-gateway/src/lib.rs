//! Serves logs through S2's HTTP API. **Internal: this crate has no stable API.** `docs/using/gateway.md` is the
//! manual.

mod access;
mod catalog;
mod error;
mod metrics;
mod names;
mod records;
mod server;
mod settings;
mod streams;

pub use access::{Denial, Keys, Need};
pub use server::{Options, Server, Tls};
