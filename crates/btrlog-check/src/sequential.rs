//! Conditional writes, one at a time.

use crate::probe::Probe;
use crate::{GateResult, require};

pub(crate) fn create_only(probe: &Probe) -> GateResult {
    let key = "sequential/object";
    probe.create_new(key, "first")?;
    require(!probe.create(key, "second")?, "it overwrote an existing key in spite of If-None-Match")?;
    require(probe.get(key)?.is_none_or(|body| body != "second"), "it refused a create, and carried it out")?;
    Ok("a second create of a key was refused".into())
}

pub(crate) fn compare_and_swap(probe: &Probe) -> GateResult {
    let key = "sequential/document";
    let first = probe.replace(key, None, "first")?;
    probe.replace(key, Some(&first), "second")?;
    let is_refused = probe.swap(key, Some(&first), "stale")?.is_none();
    require(is_refused, "it accepted a write against a stale version in spite of If-Match")?;
    require(probe.load(key)?.is_none_or(|(body, _)| body != "stale"), "it refused a swap, and carried it out")?;
    Ok("a swap from the current version was accepted, and one from a stale version refused".into())
}
