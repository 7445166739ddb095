//! Keys, encryption and tenants.

pub mod keys;
pub mod security;
pub mod tenants;
pub mod users;
