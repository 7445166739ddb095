//! Telling the log's own server from a copy of it that has gone its own way, under the same id and timeline.

use std::ops::Range;

use crate::archive::{Archive, Catalog, Timeline};
use crate::server::Server;
use crate::{Position, Result};

/// How far back to look for a commit. Two usual segments, since a quiet server may end one early and then another.
const REACH: u64 = 32 << 20;
const PART_SIZE: u64 = 16 << 20;
const SEQUEL_SIZE: u64 = 64 << 10;

/// Fetches the server's WAL, and returns whether it is the log's in `common`. It has WAL of this timeline up to `server_end`.
///
/// Both must agree from the start of the last commit on. That has a time to the microsecond, so no other history has
/// it too. Records without one may be the same in both, and the padding after a switch of segments always is.
pub fn compare_wal(
    archive: &Archive,
    catalog: &Catalog,
    server: &mut Server,
    timeline: &Timeline,
    common: Range<Position>,
    server_end: Position,
) -> Result<bool> {
    if common.is_empty() {
        return Ok(true);
    }
    let oldest = Position(common.end.0.saturating_sub(REACH)).max(common.start);
    let mut tail = archive.examine(catalog, timeline, oldest..common.end, |tail| tail.last_commit.is_some())?;
    let start = tail.last_commit.unwrap_or(tail.start).max(common.start);
    let host = server.host.clone();
    let mut end = common.end;
    let mut sample = |range| server.sample(timeline.id, range).map_err(|error| error.about(&host));
    // Backwards, since the server removes its oldest segments first.
    while start < end {
        let part = Position(end.0 - 1).floor(PART_SIZE.min(catalog.system.segment_size)).max(start)..end;
        let Some(mut theirs) = sample(part.clone())? else { break };
        let mut ours = archive.read_all(catalog, timeline, part.clone())?;
        // A restored server may have been given these.
        [&mut theirs, &mut ours].into_iter().for_each(|wal| tail.patches.apply(part.start, wal));
        if theirs != ours {
            return Ok(false);
        }
        end = part.start;
    }
    if end <= start || server_end <= common.end {
        return Ok(true);
    }
    // What is left to check is that its next records go on from the log's. If those are gone too, streaming says so.
    let sequel = sample(common.end..server_end.min(common.end + SEQUEL_SIZE))?;
    Ok(sequel.is_none_or(|wal| tail.walker.feed(&wal, |_, _| ()).is_ok()))
}
