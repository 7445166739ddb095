//! What stores differ in, and btrlog copes with either way.

use btrlog_store::Request;

use crate::GateResult;
use crate::probe::Probe;

pub(crate) fn swap_of_missing_key(probe: &Probe) -> GateResult {
    let version = probe.replace("habits/present", None, "present")?;
    Ok(match probe.swap("habits/missing", Some(&version), "missing")? {
        Some(_) => "If-Match on a missing key creates it; btrlog deletes no key that it swaps".into(),
        None => "If-Match on a missing key is refused".into(),
    })
}

pub(crate) fn a_b_a(probe: &Probe) -> GateResult {
    let key = "habits/a-b-a";
    let first = probe.replace(key, None, "a")?;
    let second = probe.replace(key, Some(&first), "b")?;
    probe.replace(key, Some(&second), "a")?;
    Ok(match probe.swap(key, Some(&first), "c")? {
        Some(_) => "an old version is accepted again once its bytes return; btrlog never repeats a document".into(),
        None => "an old version stays stale when its bytes return".into(),
    })
}

pub(crate) fn not_modified(probe: &Probe) -> GateResult {
    let key = "habits/polled";
    let known = probe.replace(key, None, "polled")?;
    let before = probe.store.requests();
    probe.ask(Request::Reload { key: key.into(), known })?;
    Ok(match (probe.store.requests() - before).bytes_down {
        0 => "polling an unchanged key transfers no content".into(),
        _ => "it does not answer 304, so followers download the manifest at each poll".into(),
    })
}

/// Judges by the listings that the gates have made.
pub(crate) fn list_order(probe: &Probe) -> GateResult {
    Ok(match probe.store.lists_in_order() {
        true => "keys were listed in byte order".into(),
        false => "keys are not listed in order, so btrlog reads every page of a listing".into(),
    })
}
