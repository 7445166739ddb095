//! An inspection as one JSON object.

use std::ops::Range;
use std::path::Path;

use btrlog_check::inspect::{Inspection, Journal, Region, Segment, Subject};
use btrlog_proto::journal::Holding;
use btrlog_proto::{LogId, Lsn, Time};
use serde_json::{Value, json};

use crate::times;

/// A chain's segment has a section for each commit. `section_count` has their number, and `block_count` likewise.
const SECTIONS_MAX: usize = 10_000;

pub fn describe(path: &Path, Inspection { subject, remarks }: &Inspection) -> Value {
    let mut json = match subject {
        Subject::Node(identity, it) => {
            let mut json = it.as_ref().map_or(json!({}), journal);
            (json["node_id"], json["identity"]) = (json!(identity.as_ref().map(|it| it.node_id)), json!(identity));
            json
        }
        Subject::Journal(Some(it)) => journal(it),
        Subject::Segment(_, Some(it)) => segment(it),
        Subject::Seal(Some((stamp, slot))) => json!({ "log_id": stamp.log, "epoch": stamp.epoch, "slot": slot }),
        Subject::Manifest(Some(it)) => json!({ "document": it }),
        Subject::Registry(Some(it)) => json!({ "document": it }),
        Subject::Lease(Some(it)) => json!({ "document": it }),
        Subject::Identity(Some(it)) => json!({ "document": it }),
        _ => json!({}),
    };
    json["kind"] = super::kind(subject).into();
    json["path"] = path.to_string_lossy().into();
    json["ok"] = (remarks.problem_count == 0).into();
    json["problem_count"] = remarks.problem_count.into();
    json["problems"] = json!(remarks.problems);
    json["notes"] = json!(remarks.notes);
    json
}

fn lsns(lsns: &Range<Lsn>) -> Value {
    json!({ "first_lsn": lsns.start, "last_lsn": lsns.end - 1 })
}

fn blocks(blocks: &Range<u64>) -> Value {
    if blocks.is_empty() { Value::Null } else { json!({ "first_block": blocks.start, "last_block": blocks.end - 1 }) }
}

fn journal(journal: &Journal) -> Value {
    json!({
        "journal": journal.path().to_string_lossy(),
        "size": journal.size(),
        "nonce": journal.nonce,
        "regions": journal.regions.iter().map(region).collect::<Value>(),
        "logs": journal.logs.iter().map(log).collect::<Value>(),
    })
}

fn region(Region { offset, geometry, trusted_from, findings }: &Region) -> Value {
    json!({
        "offset": offset,
        "blocks": geometry.blocks,
        "trusted_from": trusted_from,
        "witnesses": findings.witnesses,
        "in_use": blocks(&findings.replayed),
        "torn": blocks(&findings.torn),
        "damaged": findings.damaged.ranges().iter().map(blocks).collect::<Value>(),
        "damaged_blocks": findings.damaged_count,
        "forgiven_blocks": findings.forgiven_count,
    })
}

fn log((id, holding): (&LogId, &Holding)) -> Value {
    let state = holding.state.as_ref();
    json!({
        "name": state.map(|it| it.assignment.name.as_str()),
        "log_id": id,
        "region": holding.region,
        "epoch": holding.epoch,
        "sealed": state.map(|it| it.sealed),
        "closed": state.map(|it| it.closed),
        "archived_lsn": state.map(|it| it.floor),
        "committed_lsn": holding.commit,
        "held": holding.held.ranges().iter().map(lsns).collect::<Value>(),
    })
}

fn segment(segment: &Segment) -> Value {
    let header = &segment.header;
    let sections = header.sections.iter().zip(&segment.section_sizes).take(SECTIONS_MAX).map(|(section, size)| {
        let mut json = lsns(&section.lsns);
        json["epoch"] = json!(section.epoch);
        json["size"] = json!(size);
        json
    });
    let time = |time: Time| btrlog_store::to_system_time(time).map(times::show);
    let blocks = header.blocks.iter().take(SECTIONS_MAX).map(|block| {
        let mut json = lsns(&block.lsns);
        json["size"] = json!(block.bytes.end - block.bytes.start);
        json["records_size"] = json!(block.records_size);
        json["compressed"] = json!(block.is_compressed());
        json["last_time"] = json!(time(block.time));
        json
    });
    json!({
        "version": header.version,
        "records_size": header.records_size(),
        "first_time": time(segment.first_time),
        "last_time": time(segment.last_time),
        "block_count": header.blocks.len(),
        "blocks": blocks.collect::<Value>(),
        "log_id": header.log,
        "size": segment.size(),
        "first_lsn": header.lsns.start,
        "last_lsn": header.lsns.end - 1,
        "intact_records": segment.intact,
        "section_count": header.sections.len(),
        "sections": sections.collect::<Value>(),
    })
}
