//! PostgreSQL.

pub mod connect;
pub mod drill;
pub mod restore;
pub mod stream;
