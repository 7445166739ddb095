//! The C API of btrlog. `include/btrlog.h` is generated from this crate, and `docs/using/c.md` is its manual.

#![allow(unsafe_code)]
#![allow(
    clippy::missing_safety_doc,
    reason = "the rules are the same for every call, and are at the top of the header"
)]

#[cfg(panic = "abort")]
compile_error!("the C API reports a panic as an error, so build it with panic = \"unwind\"");

mod arguments;
mod handle;
mod notifier;
mod options;
mod time;

// In the order of the header. The blank lines keep rustfmt from sorting them.
pub mod status;

pub mod client;

pub mod writer;

pub mod lease;

pub mod batch;

pub mod record;

pub mod reading;

pub mod scan;

pub mod positions;

pub mod info;
