//! An inspection for people.

use btrlog_check::inspect::{Inspection, Journal, Region, Segment, Subject, show_lsns, show_ranges};
use btrlog_proto::LogId;
use btrlog_proto::journal::Holding;
use serde_json::{Value, json};

use crate::failure::Result;
use crate::output::{self, counted};
use crate::times;
use crate::units::show_size;

/// A chain's segment has a section for each commit.
const SECTIONS_MAX: usize = 20;

type Row = [String; 2];

fn row(label: &str, value: impl ToString) -> Row {
    [label.into(), value.to_string()]
}

pub fn print(Inspection { subject, remarks }: &Inspection) -> Result<()> {
    let mut rows = vec![row("kind", super::kind(subject))];
    let mut journal = None;
    match subject {
        Subject::Node(identity, its) => {
            rows.extend(identity.iter().map(|it| row("node id", it.node_id)));
            rows.extend(identity.iter().filter_map(|it| Some(row("store", it.store_url.as_ref()?))));
            journal = its.as_ref();
        }
        Subject::Journal(it) => journal = it.as_ref(),
        Subject::Segment(_, Some(segment)) => rows.extend(segment_rows(segment)),
        Subject::Seal(Some((stamp, slot))) => {
            rows.extend([row("log id", stamp.log), row("epoch", stamp.epoch), row("slot", slot)])
        }
        Subject::Manifest(Some(it)) => rows.extend(field_rows(json!(it))),
        Subject::Registry(Some(it)) => rows.extend(field_rows(json!(it))),
        Subject::Lease(Some(it)) => rows.extend(field_rows(json!(it))),
        Subject::Identity(Some(it)) => rows.extend(field_rows(json!(it))),
        _ => {}
    }
    rows.extend(journal.into_iter().flat_map(journal_rows));
    rows.extend(remarks.notes.iter().map(|note| row("note", note)));
    rows.push(match remarks.problem_count {
        0 => row("state", "intact"),
        count => row("state", format!("damaged: {}", counted(count, "problem"))),
    });
    output::table(&rows)?;
    let Some(journal) = journal.filter(|it| !it.logs.is_empty()) else { return Ok(()) };
    let mut logs: Vec<_> = journal.logs.iter().map(log_row).collect();
    logs.sort();
    logs.insert(0, ["LOG", "ID", "REGION", "EPOCH", "STATE", "FLOOR", "COMMIT", "HELD"].map(String::from));
    output::line("")?;
    output::table(&logs)
}

/// A row for each field, and for each item of a list.
fn field_rows(document: Value) -> Vec<Row> {
    let show = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let rows = |(name, value): (&String, &Value)| match value {
        Value::Array(items) if !items.is_empty() => items.iter().map(|item| row(name, show(item))).collect(),
        _ => vec![row(name, show(value))],
    };
    document.as_object().into_iter().flatten().flat_map(rows).collect()
}

fn segment_rows(segment: &Segment) -> Vec<Row> {
    let header = &segment.header;
    let count = header.lsns.end.0 - header.lsns.start.0;
    let compressed = header.blocks.iter().filter(|block| block.is_compressed()).count();
    let time = |time| btrlog_store::to_system_time(time).map_or("none".into(), times::show);
    let mut rows = vec![
        row("version", header.version),
        row("log id", header.log),
        row("size", format!("{}, for {} of records", show_size(segment.size()), show_size(header.records_size()))),
        row("blocks", format!("{}, of which {compressed} compressed", header.blocks.len())),
        row("records", format!("{}: {} of {count} pass their checksums", show_lsns(&header.lsns), segment.intact)),
        row("first time", time(segment.first_time)),
        row("last time", time(segment.last_time)),
    ];
    rows.extend(header.sections.iter().zip(&segment.section_sizes).take(SECTIONS_MAX).map(|(it, size)| {
        row("section", format!("epoch {}, records {}, {}", it.epoch, show_lsns(&it.lsns), show_size(*size)))
    }));
    if header.sections.len() > SECTIONS_MAX {
        rows.push(row("section", format!("and {} more", header.sections.len() - SECTIONS_MAX)));
    }
    rows
}

fn journal_rows(journal: &Journal) -> Vec<Row> {
    let region = |(index, Region { offset, geometry, findings, .. }): (usize, &Region)| {
        let used = match &findings.replayed {
            blocks if blocks.is_empty() => "none in use".into(),
            blocks => format!("{}..{} in use", blocks.start, blocks.end - 1),
        };
        row(&format!("region {index}"), format!("at byte {offset}, {} blocks of 4 KiB, {used}", geometry.blocks))
    };
    let file = format!("{}, {}, nonce {}", journal.path().display(), show_size(journal.size()), journal.nonce);
    let regions = journal.regions.iter().enumerate().map(region);
    [row("journal", file)].into_iter().chain(regions).chain([row("logs", journal.logs.len())]).collect()
}

fn log_row((id, holding): (&LogId, &Holding)) -> [String; 8] {
    let state = holding.state.as_ref();
    let condition = match state {
        None => "unknown",
        Some(state) if state.closed => "closed",
        Some(state) if state.sealed => "sealed",
        Some(_) => "open",
    };
    [
        state.map_or("-".into(), |it| it.assignment.name.to_string()),
        id.to_string(),
        holding.region.to_string(),
        holding.epoch.to_string(),
        condition.into(),
        state.map_or("-".into(), |it| it.floor.to_string()),
        holding.commit.to_string(),
        if holding.held.ranges().is_empty() { "-".into() } else { show_ranges(holding.held.ranges()) },
    ]
}
