//! The layout of the B⁻-tree paper: each page has four slots at a fixed place, which are mostly zeros.

mod file;
mod image;
mod map;

pub use file::Sparse;
pub use image::{Image, WriteCosts};
pub use map::MapEntry;
