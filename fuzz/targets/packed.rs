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

use btrlog_fuzz::seed;
use tests::{dice, disk, file, forgery, tally};

libfuzzer_sys::fuzz_target!(init: seed("packed", vec![forgery::sample()]), |input: &[u8]| {
    let _ = forgery::exercise(input);
});
