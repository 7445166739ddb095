//! The `restore_command`.
//!
//! PostgreSQL takes "no such file" as the end of the WAL, and opens. So that answer is given only where it is certain.

mod ahead;

use std::fs::File;
use std::path::Path;

pub use ahead::{Ahead, DIRECTORY as AHEAD_DIRECTORY, fetch_ahead};
use btrlog::{Document, ErrorKind};

use crate::archive::{Archive, Catalog, Patches, Segments};
use crate::position::WalFile;
use crate::{Error, Position, Result};

const PATCHES_SIZE_MAX: usize = 64 << 20;

/// What a restore has settled.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bounds<'a> {
    /// The log has the WAL up to here, and recovery needs no more.
    pub until: Option<Position>,
    /// The timeline that is reserved for the server.
    pub new_timeline: Option<u32>,
    /// The file with the changes that keep the server out of the old tablespaces.
    pub patches: Option<&'a Path>,
    /// A standby gets only whole segments. It may have streamed more of the last than the log has, and would replace
    /// that with zeros. Nor does it get WAL that a later timeline has left behind.
    pub is_for_standby: bool,
}

fn unfenced_catalog(archive: &Archive, bounds: Bounds<'_>) -> Result<Catalog> {
    let catalog = archive.catalog()?;
    if bounds.new_timeline.is_some_and(|own| catalog.reservation.as_ref().is_none_or(|it| it.timeline != own)) {
        return Err(archive.refuse(ErrorKind::Fenced, "another restore has replaced this one: remove this directory"));
    }
    Ok(catalog)
}

/// Writes the file `name` to `path`. Returns false if there is no such file.
pub fn fetch_wal(archive: &Archive, name: &str, path: &Path, bounds: Bounds<'_>) -> Result<bool> {
    let catalog = unfenced_catalog(archive, bounds)?;
    match WalFile::parse(name, catalog.system.segment_size) {
        Some(WalFile::History { timeline }) => {
            let last = bounds.new_timeline.map_or(0, |own| own.saturating_sub(1));
            let Some(text) = catalog.history_file(timeline, last) else { return Ok(false) };
            std::fs::write(path, text).map(|()| true).map_err(Error::file("write", path))
        }
        Some(WalFile::Segment { timeline, start }) => {
            segment(archive, &catalog, timeline, start, path, bounds).inspect_err(|_| _ = std::fs::remove_file(path))
        }
        None if name.ends_with(".partial") || name.ends_with(".backup") => Ok(false),
        None => Err(Error::invalid(format!("{name:?} is not the name of a WAL file: pass %f"))),
    }
}

fn segment(
    archive: &Archive,
    catalog: &Catalog,
    id: u32,
    start: Position,
    path: &Path,
    bounds: Bounds<'_>,
) -> Result<bool> {
    let size = catalog.system.segment_size;
    let Some(timeline) = catalog.timeline(id) else {
        // The timeline is either an ancestor that was passed over, or one that recovery needs and a prune has removed.
        return match start < catalog.timelines[0].start && id < catalog.timelines[0].id {
            true => Err(archive.refuse(ErrorKind::Trimmed, format!("it no longer keeps timeline {id}: restore again"))),
            false => Ok(false),
        };
    };
    let end = match (timeline.end, bounds.until) {
        (Some(end), until) => until.map_or(end, |until| end.min(until)),
        (None, Some(until)) => until,
        (None, None) => match archive.end_of(timeline)? {
            end if end.is_certain || bounds.is_for_standby || end.position >= start + size => end.position,
            _ => archive.settled_end_of(timeline)?,
        },
    };
    let fork = timeline.history.lineage(id).last().map_or(start, |own| own.range.start);
    // A standby that gets no segment of a timeline asks for that of its parent.
    let lineage = catalog.current().history.lineage(catalog.current().id);
    let is_shared = lineage.iter().any(|span| span.timeline == id && start + size <= span.range.end.min(end));
    if end <= start || bounds.is_for_standby && !is_shared || start + size <= fork {
        return Ok(false);
    }
    let segment = Segments { catalog, timeline, range: start..end.min(start + size), patches: &load_patches(bounds)? };
    segment.write(archive, path, |_| File::create(path), |_, _| Ok(())).map(|()| true)
}

fn load_patches(bounds: Bounds<'_>) -> Result<Patches> {
    let Some(path) = bounds.patches else { return Ok(Patches::default()) };
    let bytes = btrlog_io::read_small(path, PATCHES_SIZE_MAX).map_err(Error::file("read", path))?;
    Ok(Patches::decode(&path.display().to_string(), &bytes)?)
}
