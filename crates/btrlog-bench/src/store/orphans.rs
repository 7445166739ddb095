//! Objects that a closed log has no use for. It shares no judgement with the collector that it checks.

use btrlog::blocking::{Client, Log};
use btrlog::internal::{ClientExt, LogExt};
use btrlog_proto::format::keys::{self, ObjectKey};
use btrlog_proto::format::slot::SEAL_SIZE;
use btrlog_proto::reader::{Demand, Survey};

use super::context::PhaseContext;
use crate::Result;

/// Only these may be there: the manifest, what it names, seals, and segments that no other contains.
pub(super) fn count(context: &PhaseContext<'_>, client: &Client, log: &Log) -> Result<u64> {
    let log = log.to_ref();
    let manifest = client.run(Survey::new(log.clone(), None, Demand::Anything))?.manifest;
    let folder = keys::folder(&log.name);
    let blobs = manifest.links.iter().filter_map(|link| log.blob_of(link));
    let tails = manifest.tails().map(|(epoch, nonce, _)| log.tail(epoch, nonce));
    let named: Vec<String> = blobs.chain(tails).chain([keys::manifest(&log.name)]).collect();
    let mut orphans = 0;
    let mut segments = Vec::new();
    context.list(client.store(), &folder, |entry| match keys::parse(&folder, &entry.key) {
        Some((id, ObjectKey::Slot(..))) if id == log.id && entry.size == SEAL_SIZE => {}
        Some((id, ObjectKey::Segment(it))) if id == log.id && it.lsns.end <= manifest.end() => segments.push(it.lsns),
        _ => orphans += u64::from(!named.contains(&entry.key)),
    })?;
    segments.sort_by_key(|lsns| (lsns.start, std::cmp::Reverse(lsns.end)));
    let mut reached = manifest.trim_lsn;
    for lsns in segments {
        orphans += u64::from(lsns.end <= reached);
        reached = reached.max(lsns.end);
    }
    Ok(orphans)
}

#[cfg(test)]
mod tests {
    use btrlog::{LogOptions, Mode};
    use btrlog_proto::format::keys::SegmentKey;
    use btrlog_proto::{Epoch, Lsn, Nonce};
    use btrlog_store::Request;

    use super::super::context::with_context;
    use super::*;

    #[test]
    fn each_kind_of_leftover_counts() {
        with_context("bucket", |context| {
            let client = context.connect().unwrap();
            let log = client.create("a", LogOptions::default().mode(Mode::Bucket)).unwrap();
            log.append(&["1", "2", "3"]).unwrap();
            assert_eq!(count(context, &client, &log).unwrap(), 0);
            let keys = log.to_ref();
            let segment = |lsns| keys.segment(&SegmentKey::untimed(lsns, Epoch(1)));
            let (inner, beyond) = (segment(Lsn(2)..Lsn(3)), segment(Lsn(4)..Lsn(9)));
            for (key, expected) in [keys.slot(Epoch(1), 0), keys.blob(1, Nonce(1)), inner, beyond].into_iter().zip(1..)
            {
                client.store().execute(Request::Create { key, body: vec!["x".into()] }).unwrap();
                assert_eq!(count(context, &client, &log).unwrap(), expected);
            }
        });
    }
}
