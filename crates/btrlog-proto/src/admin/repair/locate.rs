//! Finding which log a name stands for, when its manifest may be gone, damaged, or an earlier namesake's.

use std::task::{Poll, ready};

use bytes::Bytes;

use super::inventory::Inventory;
use crate::archive::{Listing, Remains};
use crate::format::document::Document;
use crate::format::keys::{self, LogRef};
use crate::format::link::SEGMENT_EPOCH;
use crate::format::manifest::Manifest;
use crate::format::name::LogName;
use crate::format::segment::Header;
use crate::format::settings::{LogSettings, Mode};
use crate::runtime::{Call, Context};
use crate::store::{Request, Response, Version};
use crate::{ErrorKind, LogId, Lsn, Result};

#[derive(Debug)]
pub(super) struct Located {
    pub log: LogRef,
    /// What the store has in the manifest's place.
    pub stored: Option<(Bytes, Version)>,
    pub manifest: Manifest,
    /// The manifest is a guess, and knows no epoch yet.
    pub is_rebuilt: bool,
}

#[derive(Debug)]
enum Step {
    Load(Option<Call>),
    FindStrays(Remains),
    /// The creations that are left to look at.
    Examine(Vec<LogId>, Option<(Listing, Inventory)>),
    ReadSegment(LogId, String, Option<Call>),
}

#[derive(Debug)]
pub(super) struct Locate {
    name: LogName,
    /// What the log must be, if its manifest and objects do not say.
    hint: Option<(LogId, Option<LogSettings>)>,
    step: Step,
    stored: Option<(Bytes, Version)>,
    manifest: Option<Manifest>,
    examined: Vec<(LogId, Inventory)>,
}

impl Locate {
    pub fn new(name: LogName, hint: Option<(LogId, Option<LogSettings>)>) -> Locate {
        Locate { name, hint, step: Step::Load(None), stored: None, manifest: None, examined: Vec::new() }
    }

    fn log(&self, id: LogId) -> LogRef {
        LogRef { name: self.name.clone(), id }
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Located>> {
        let key = keys::manifest(&self.name);
        loop {
            self.step = match &mut self.step {
                Step::Load(call) => {
                    if let Response::Document { body, version } =
                        ready!(cx.store(call, || Request::Load { key: key.clone() }))?
                    {
                        match Manifest::decode(&key, &body) {
                            // One of another name is intact, and must not be replaced.
                            Ok(manifest) => self.manifest.insert(manifest).bind(&key)?,
                            Err(error) if error.kind == ErrorKind::Corrupt => {}
                            Err(error) => return Poll::Ready(Err(error)),
                        }
                        self.stored = Some((body, version));
                    }
                    Step::FindStrays(Remains::new(self.name.clone()))
                }
                Step::FindStrays(remains) => {
                    let mut ids = ready!(remains.poll(cx, self.manifest.as_ref()))?;
                    ids.extend(self.manifest.as_ref().filter(|it| !it.deleted && !ids.is_empty()).map(|it| it.log_id));
                    Step::Examine(ids, None)
                }
                Step::Examine(ids, current) => {
                    while let Some(&id) = ids.last() {
                        let log = LogRef { name: self.name.clone(), id };
                        let (listing, inventory) =
                            current.get_or_insert_with(|| (Listing::after(&log, String::new()), Inventory::default()));
                        ready!(inventory.poll(cx, listing, &log, None))?;
                        self.examined.extend(current.take().map(|(_, inventory)| (id, inventory)));
                        ids.pop();
                    }
                    let id = self.choose()?;
                    if let Some(manifest) = self.manifest.take_if(|it| it.log_id == id && !it.deleted) {
                        let log = self.log(id);
                        let stored = self.stored.take();
                        return Poll::Ready(Ok(Located { log, stored, manifest, is_rebuilt: false }));
                    }
                    // Only its records' epochs tell a chain's segment from one of a first epoch.
                    match self
                        .inventory(id)
                        .and_then(|it| it.last_segment.as_ref())
                        .filter(|it| it.epoch == SEGMENT_EPOCH)
                    {
                        Some(segment) => Step::ReadSegment(id, self.log(id).segment(segment), None),
                        None => return Poll::Ready(Ok(self.rebuild(id, false))),
                    }
                }
                Step::ReadSegment(id, key, call) => {
                    let id = *id;
                    let found = ready!(cx.store(call, || Request::get(key.clone())))?;
                    let header = if let Response::Object(bytes) = found { Header::parse(&bytes) } else { None };
                    let has_links = header.is_some_and(|it| it.sections.iter().any(|it| it.epoch != SEGMENT_EPOCH));
                    return Poll::Ready(Ok(self.rebuild(id, has_links)));
                }
            };
        }
    }

    fn inventory(&self, id: LogId) -> Option<&Inventory> {
        self.examined.iter().find(|(other, _)| *other == id).map(|(_, inventory)| inventory)
    }

    fn choose(&self) -> Result<LogId> {
        let with_records: Vec<_> = self.examined.iter().filter(|(_, it)| it.has_records()).map(|(id, _)| *id).collect();
        if let Some(own) = self.manifest.as_ref().filter(|it| !it.deleted) {
            // A log that should have objects and has none has been deleted since, and the stray is its successor.
            let was_deleted = !with_records.contains(&own.log_id) && own.archived() >= own.trim_lsn;
            if !was_deleted || with_records.is_empty() {
                return Ok(own.log_id);
            }
        }
        let is_deleted = |id| self.manifest.as_ref().is_some_and(|it| it.log_id == id || it.predecessors.contains(&id));
        match (self.hint.filter(|(id, _)| !is_deleted(*id)), &with_records[..], self.examined.first()) {
            (Some((id, _)), ..) | (None, &[id], _) | (None, [], Some(&(id, _))) => Ok(id),
            (None, [], None) if self.stored.is_some() && self.manifest.is_none() => Err(ErrorKind::Corrupt.because(
                "its manifest is damaged, and it has no objects to rebuild one from: restore it from a backup, or name \
                 the log's id, which the damaged manifest or `btrlog inspect` on a node's directory may show",
            )),
            (None, [], None) => Err(ErrorKind::NotFound.because("the store has nothing of it; see `btrlog list`")),
            (None, several, _) => Err(ErrorKind::Corrupt.because(format!(
                "its folder has records of several logs, {several:?}, and no manifest says which is meant: name its id"
            ))),
        }
    }

    fn rebuild(&mut self, id: LogId, has_links: bool) -> Located {
        let inventory = self.inventory(id);
        let mode = match inventory {
            Some(it) if has_links || !it.blobs.is_empty() => Mode::Chain,
            Some(it) if it.row.as_ref().is_some_and(|(epoch, _)| *epoch == it.latest_epoch()) => Mode::Bucket,
            _ => Mode::Quorum,
        };
        let settings =
            self.hint.and_then(|(_, settings)| settings).unwrap_or(LogSettings { mode, ..LogSettings::DEFAULT });
        // Records that are lost cannot be told from records that were trimmed.
        let first = inventory.and_then(|it| it.covered.ranges().first()).map_or(Lsn::FIRST, |first| first.start);
        let mut manifest = match self.manifest.take() {
            Some(earlier) => earlier.succeed(id, settings),
            None => Manifest::new(id, settings),
        };
        manifest.trim_lsn = first;
        manifest.next_lsn = first;
        manifest.unfinished = false;
        let emptied = self.examined.iter().filter(|(other, it)| *other != id && !it.has_records()).map(|(id, _)| *id);
        manifest.predecessors.extend(emptied.filter(|id| !manifest.predecessors.contains(id)).collect::<Vec<_>>());
        Located { log: self.log(id), stored: self.stored.take(), manifest, is_rebuilt: true }
    }
}
