//! Pins the formats of `docs/formats.md`, and feeds their parsers bad input.

mod damage;
mod golden_journal;
mod golden_keys;
mod golden_session;
mod golden_store;
mod golden_wire;
mod properties;
mod reach;
mod recovery;
mod regressions;
mod version_1;

// The fuzz targets include these too.
mod harness;
mod repair;
mod rig;
mod samples;

/// White space only separates the fields.
fn hex(text: &str) -> Vec<u8> {
    let digits: String = text.split_whitespace().collect();
    (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap()).collect()
}
