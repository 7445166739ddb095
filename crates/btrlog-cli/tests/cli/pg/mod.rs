//! PostgreSQL.

pub mod connect;
pub mod copies;
pub mod drill;
pub mod protection;
pub mod restore;
pub mod space;
pub mod stream;
pub mod successors;
pub mod times;
