//! Pins the formats of `docs/understanding/formats.md`, and feeds their parsers bad input.

mod blocks;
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

use samples::hex;
