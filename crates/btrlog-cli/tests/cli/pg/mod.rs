//! PostgreSQL.

pub mod backups;
pub mod connect;
pub mod copies;
pub mod drill;
pub mod monitoring;
pub mod patroni;
pub mod promote;
pub mod protection;
pub mod restore;
pub mod space;
pub mod standby;
pub mod stream;
pub mod successors;
pub mod times;
