//! Reading streams. Any gateway does that by itself, from the log.

mod batch;
mod feeds;
mod reader;

pub use batch::{COUNT_MAX, find_tail, metered_size, to_json};
pub use reader::{Reader, Sources};
