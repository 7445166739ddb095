#![no_main]

// The harness lives with the tests of `btrlog-kv`, which run it too, and use more of their simulated disk.
#[allow(dead_code)]
#[path = "../../crates/btrlog-kv/tests/kv"]
mod tests {
    pub mod dice;
    pub mod disk;
    pub mod file;
    pub mod forgery;
    pub mod tally;
}

use std::sync::atomic::Ordering::Relaxed;

use btrlog_fuzz::{ALLOCATION_SIZE_MAX, seed};
use tests::{dice, disk, file, forgery, tally};

fn prepare() {
    // The engine makes room for a value, beside its key, before it reads it.
    ALLOCATION_SIZE_MAX.store(btrlog_kv::VALUE_SIZE_MAX + (1 << 20), Relaxed);
    seed("packed", vec![forgery::sample()]);
}

libfuzzer_sys::fuzz_target!(init: prepare(), |input: &[u8]| {
    let _ = forgery::exercise(input);
});
