//! The packed layout does in software what a compressing drive does for the sparse one.
//!
//! Each base, delta and piece of a large value is a compressed **record**. Records are appended to **segments**, a few
//! **streams** at a time, and a **table** in memory says where each page's are. A checkpoint appends what has changed
//! in the table. **Cleaning** moves the last live records out of a segment, so that it can be used again.

mod checkpoint;
mod chunk;
mod clean;
mod file;
mod image;
mod record;
mod room;
mod segments;
mod state;
mod streams;
mod table;

pub use clean::{Need, Victims};
pub use file::Packed;
pub use image::Image;
pub use table::Table;
