//! The files that hold a checkpoint, in either layout.
//!
//! Everything rests on one rule: nothing overwrites or releases what the last durable checkpoint names.

mod convert;
mod layouts;
mod packed;
mod roots;
mod space;
mod sparse;
mod stored;
mod superblock;
mod value;

pub use convert::convert;
pub use layouts::{Image, Storage};
pub use packed::{Need, Packed, Victims};
pub use roots::{LEVELS_MAX, Roots};
pub use space::{Run, Space};
pub use sparse::{Sparse, WriteCosts};
pub use stored::Stored;
pub use superblock::{Index, Redo, Superblock};
pub use value::LargeValue;
