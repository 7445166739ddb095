//! Random seeds, the proof that the checker can fail, and scripted scenarios.

mod access;
mod archive;
mod faults;
mod history;
mod leases;
mod membership;
mod modes;
mod pressure;
mod records;
mod scene;
mod seeds;
mod threads;
mod zones;
