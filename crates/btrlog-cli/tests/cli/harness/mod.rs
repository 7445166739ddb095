//! What the tests are made of: processes, clusters, networks, load, and ways to look at the result.

pub mod cluster;
pub mod disks;
pub mod files;
pub mod ledger;
pub mod load;
pub mod network;
pub mod postgres;
pub mod process;
pub mod scrape;
pub mod standbys;
