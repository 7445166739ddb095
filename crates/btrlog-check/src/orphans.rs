//! Whether collection leaves only what a log needs: first of the trimmed logs, then of the deleted ones.

use std::thread;
use std::time::Duration;

use btrlog::internal::LogExt;
use btrlog_proto::format::document::Document;
use btrlog_proto::format::keys::{self, LogRef, ObjectKey};
use btrlog_proto::format::manifest::Manifest;
use btrlog_proto::format::slot::SEAL_SIZE;
use btrlog_proto::tidy::Tidy;

use crate::probe::Probe;
use crate::scratch_log::ScratchLog;
use crate::{GateError, GateResult};

/// A write that got no answer may land after a pass, through no fault of the store.
const PASSES_MAX: usize = 3;
const PASS_DELAY: Duration = Duration::from_millis(500);
/// This is far more than the gates write to a scratch log.
const KEYS_MAX: usize = 10_000;

pub(crate) fn none_left(probe: &Probe, logs: &[ScratchLog<'_>]) -> GateResult {
    for scratch in logs {
        collect(probe, scratch)?;
        scratch.read_back()?;
        scratch.log.delete()?;
        collect(probe, scratch)?;
    }
    Ok("collection left only live objects, and after a delete only manifests and seals".into())
}

fn collect(probe: &Probe, scratch: &ScratchLog<'_>) -> GateResult<()> {
    let log = scratch.log.to_ref();
    let mut passes = 0;
    loop {
        probe.await_abandoned();
        probe.store.run(Tidy::new(log.name.clone()), probe.timeout).map_err(btrlog::internal::error)?;
        passes += 1;
        let orphans = orphans(probe, &log)?;
        let Some(first) = orphans.first() else { return Ok(()) };
        if passes == PASSES_MAX {
            let left = format!("collection left {first} and {} more", orphans.len() - 1);
            return Err(GateError::Violation(scratch.violation(left)));
        }
        thread::sleep(PASS_DELAY);
    }
}

fn orphans(probe: &Probe, log: &LogRef) -> GateResult<Vec<String>> {
    let folder = keys::folder(&log.name);
    let manifest_key = keys::manifest(&log.name);
    let (body, _) =
        probe.load(&manifest_key)?.ok_or_else(|| GateError::Violation(format!("{manifest_key} is gone")))?;
    let manifest = Manifest::decode(&manifest_key, &body).map_err(btrlog::internal::error)?;
    let is_needed = |key: &str, size| match keys::parse(&folder, key).map(|(_, object)| object) {
        None => key == manifest_key,
        // No epoch is open, so the only slots that are needed are seals.
        Some(ObjectKey::Slot(..)) => size == SEAL_SIZE,
        Some(_) if manifest.deleted => false,
        Some(ObjectKey::Segment(segment)) => segment.lsns.end > manifest.trim_lsn,
        Some(ObjectKey::Blob(..)) => manifest.links.iter().any(|link| log.blob_of(link).as_deref() == Some(key)),
        Some(ObjectKey::Tail(..) | ObjectKey::Attachment) => false,
    };
    let listed = probe.list(&folder, None, KEYS_MAX)?.into_iter();
    Ok(listed.filter(|(key, size)| !is_needed(key, *size)).map(|(key, _)| key).collect())
}
