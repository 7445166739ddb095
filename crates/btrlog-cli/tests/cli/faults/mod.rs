//! No acknowledged record is lost, whatever happens to nodes and writers.

pub mod chaos;
pub mod durability;
pub mod failover;
pub mod full_disks;
pub mod membership;
pub mod relocation;
pub mod rolling;
pub mod soak;
pub mod zones;
