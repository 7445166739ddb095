//! What is kept in the store, and the record encoding that every other format embeds. `docs/understanding/formats.md`
//! has the layouts.

pub(crate) mod codec;
pub mod consumer;
pub mod content;
pub mod document;
pub mod keys;
pub mod lease;
pub mod link;
pub mod manifest;
pub mod name;
pub mod newer;
pub mod quota;
pub mod record;
pub mod registry;
pub mod segment;
pub mod settings;
pub mod slot;
