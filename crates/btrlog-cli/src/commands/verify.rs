//! `verify`: reads a log's records, and whatever else a restore needs from the store.

use btrlog::blocking::Log;
use btrlog::{ErrorKind, Verified};
use serde_json::{Value, json};

use crate::failure::{Failure, Result};
use crate::options::{Global, Target};
use crate::output::{self, counted};
use crate::shards::visit;
use crate::units::show_size;
use btrlog_pg::Verified as Found;

/// What has been found of the backups that an application keeps beside its log.
struct Backups {
    /// The field of the JSON that has `json` and `problems`.
    application: &'static str,
    /// The details for `--json`. It must be an object, since fields are added to it.
    json: Value,
    /// What was checked, in a few words such as "2 backups".
    summary: String,
    /// Each names its cause and the next step.
    problems: Vec<String>,
    /// It includes the problems that are not listed.
    problem_count: u64,
}

/// Checks the backups of each application that has used the log.
fn verify_backups(log: &Log) -> Result<Vec<Backups>> {
    Ok([verify_database(log)?, verify_server(log)?, verify_sqlite(log)?].into_iter().flatten().collect())
}

fn verify_database(log: &Log) -> Result<Option<Backups>> {
    let Some(found) = btrlog_kv::internal::verify(log)? else { return Ok(None) };
    let summary = found.snapshot.map_or("a database without a snapshot".into(), |it| {
        format!("a snapshot at LSN {} of {} in {}", it.lsn, counted(it.entries, "key"), show_size(it.bytes))
    });
    let snapshot = found
        .snapshot
        .map(|it| json!({ "lsn": it.lsn, "entries": it.entries, "objects": it.objects, "bytes": it.bytes }));
    let (problems, problem_count) = (found.problems, found.problem_count);
    Ok(Some(Backups { application: "kv", json: json!({ "snapshot": snapshot }), summary, problems, problem_count }))
}

fn verify_server(log: &Log) -> Result<Option<Backups>> {
    let Some(Found { backups, objects, problems }) = btrlog_pg::verify(log)? else { return Ok(None) };
    let json = json!({ "backups": backups, "objects": objects });
    let summary = counted(backups, "backup");
    Ok(Some(Backups { application: "pg", json, summary, problem_count: problems.len() as u64, problems }))
}

fn verify_sqlite(log: &Log) -> Result<Option<Backups>> {
    let Some(found) = btrlog_sqlite::internal::verify(log)? else { return Ok(None) };
    let json = json!({ "snapshots": found.snapshots, "objects": found.objects });
    let (summary, problems) = (counted(found.snapshots, "snapshot"), found.problems);
    Ok(Some(Backups { application: "sqlite", json, summary, problem_count: problems.len() as u64, problems }))
}

pub fn verify(global: &Global, target: &Target) -> Result<()> {
    let log = target.find(&global.connect()?)?;
    let work = |shard: &Log| Ok((shard.verify()?, verify_backups(shard)?));
    visit(&log, work, |shard, (records, backups)| report(global, shard.name(), records, backups))
}

fn report(global: &Global, name: &str, records: Verified, backups: Vec<Backups>) -> Result<()> {
    let mut problems = Vec::new();
    for (lsns, problem) in &records.problems {
        let first = lsns.start;
        let last = lsns.end.saturating_sub(1);
        output::note(format!("error: log {name:?}: records {first}..{last}: {problem}"));
        problems.push(json!({ "first_lsn": first, "last_lsn": last, "problem": problem }));
    }

    let first = records.lsns.start;
    let last = records.lsns.end.saturating_sub(1);
    let count = records.problem_count + backups.iter().map(|it| it.problem_count).sum::<u64>();
    let mut json = json!({
        "name": name, "ok": count == 0, "first_lsn": first, "last_lsn": last, "objects": records.objects,
        "complete": true, "problem_count": count, "problems": problems,
    });
    let range = if last < first { "no records".into() } else { format!("records {first}..{last}") };
    let mut parts = vec![range, counted(records.objects, "object")];
    for found in backups {
        found.problems.iter().for_each(|problem| output::note(format!("error: {problem}")));
        json[found.application] = found.json;
        json[found.application]["problems"] = found.problems.into();
        parts.push(found.summary);
    }
    global.report(json, format!("checked {name}: {}, {}", parts.join(", "), counted(count, "problem")))?;

    let message = match count - records.problem_count {
        0 if count == 0 => return Ok(()),
        0 => "it has damaged or missing records; restore their objects from a backup, or trim past them",
        _ => "a restore from it would fail; each error above names the next step",
    };
    Err(Failure::new(ErrorKind::Corrupt, message).about_log(name))
}
