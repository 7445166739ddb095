//! The SQLite extension, in real processes.

mod commits;
mod crashes;
mod files;
mod history;
mod processes;
mod replicas;
mod world;
