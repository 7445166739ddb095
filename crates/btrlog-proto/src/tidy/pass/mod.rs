//! Housekeeping for one log name. Any number of processes may run it at once, and it may stop anywhere.
//!
//! An object is removed only on the word of a manifest that was read *after* the object was listed, or because
//! another object has been read and holds all of its records.
//! One of a newer format stays, unless it has been trimmed or its log deleted.

mod judge;

use std::task::{Poll, ready};

use super::merge::{Merge, choose_group};
use super::removal::{Garbage, Removal};
use crate::archive::{Listed, Listing};
use crate::audit::Audit;
use crate::format::keys::{self, LogRef};
use crate::format::manifest::{Bookmark, Manifest};
use crate::format::name::LogName;
use crate::format::settings::LogSettings;
use crate::runtime::{Call, Context, Edit, Machine, Update};
use crate::store::Entry;
use crate::{Epoch, Error, ErrorKind, LogId, Lsn, Result};

/// After a pass, fewer small objects than this are left at the end of a log.
const MERGEABLE_MAX: usize = 32;
/// A routine pass moves the bookmark once it has had to list this many objects that stay.
const PASSED_MAX: u64 = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tidied {
    pub removed: u64,
    pub merged: u64,
    /// Earlier segments will take no part in later merges.
    pub resume_from: Lsn,
}

#[derive(Debug)]
enum Step {
    Load(Option<Call>),
    /// Copies each tail to a segment, so that its entry in the manifest can go.
    Promote {
        log: LogRef,
        settings: LogSettings,
        tails: Vec<Listed>,
        done: Vec<Epoch>,
        copy: Option<Merge>,
    },
    Forget {
        log: LogRef,
        done: Vec<Epoch>,
        update: Update<Manifest>,
    },
    List,
    Judge(Vec<Entry>, Option<Call>),
    /// A blob that no link names may be all that is left of a commit, if the manifest is old.
    Audit(Vec<Entry>, u64, LogRef, Box<Audit>),
    /// Makes sure that no bid can name a blob below this revision any more.
    Condemn(Vec<Entry>, u64, LogRef, Update<Manifest>),
    Remove(Manifest, Removal),
    Merge(Manifest, std::ops::Range<usize>, Merge),
    MoveBookmark(LogRef, Bookmark, Update<Manifest>),
}

#[derive(Debug)]
pub struct Tidy {
    name: LogName,
    merges: bool,
    is_routine: bool,
    /// The log and its epoch when the pass began.
    began_with: Option<(LogRef, Epoch)>,
    /// The objects that were listed and stay.
    passed: u64,
    step: Step,
    listing: Listing,
    /// The latest segments of the log, none of which contains another.
    kept: Vec<Listed>,
    kept_for: Option<LogRef>,
    resumes: Option<(LogId, Lsn)>,
    /// Why an object was spared. The pass goes on, and fails with this at its end.
    refusal: Option<Error>,
    tidied: Tidied,
}

impl Tidy {
    /// Removes what nobody needs, folds tails into segments, and merges small objects.
    pub fn new(name: LogName) -> Tidy {
        Tidy { merges: true, step: Step::Load(None), ..Tidy::sweep(name) }
    }

    /// Like [`new`](Self::new), but starts at the manifest's bookmark, and leaves recent blobs to their appenders.
    pub(crate) fn routine(name: LogName) -> Tidy {
        Tidy { is_routine: true, ..Tidy::new(name) }
    }

    /// Only removes what nobody needs.
    pub fn sweep(name: LogName) -> Tidy {
        let listing = Listing::all(&name);
        Tidy {
            name,
            merges: false,
            is_routine: false,
            began_with: None,
            passed: 0,
            step: Step::List,
            listing,
            kept: Vec::new(),
            kept_for: None,
            resumes: None,
            refusal: None,
            tidied: Tidied::default(),
        }
    }

    /// Skips the segments of `log` that end below `from`, so that routine passes do not grow with the log.
    pub(crate) fn resuming(self, log: LogId, from: Lsn) -> Tidy {
        Tidy { resumes: Some((log, from)).filter(|_| from > Lsn(0)), ..self }
    }

    fn resume_from(&self) -> Lsn {
        let recent = self.kept.get(self.kept.len().saturating_sub(MERGEABLE_MAX));
        recent.map_or(Lsn(0), |first| first.segment.lsns.start)
    }

    fn finish(&self) -> Poll<Result<Tidied>> {
        // A sweep follows a trim or a delete, which has succeeded whatever is left over.
        let refusal = self.refusal.clone().filter(|_| self.merges);
        Poll::Ready(refusal.map_or(Ok(Tidied { resume_from: self.resume_from(), ..self.tidied }), Err))
    }

    /// Removes the garbage of one page, and chooses where the next begins.
    fn act_on(&mut self, entries: Vec<Entry>, manifest: Manifest) -> Step {
        let log = self.log(&manifest);
        let garbage = self.judge(entries, &manifest);
        if !manifest.deleted && self.listing.is_past(&log.attachments()) {
            // A log may have thousands, and they all stay. The slash's successor sorts after them.
            self.listing.skip_to(log.attachments().trim_end_matches('/').to_owned() + "0");
        }
        if !self.merges && !self.kept.is_empty() {
            // A sweep is done with the segments once it has reached those that are not trimmed.
            self.listing.skip_to(log.before_segments_reaching(Lsn::MAX));
        }
        if self.is_routine && !manifest.deleted && self.listing.is_past(&log.segments()) {
            self.listing.skip_to(log.before_segments_reaching(manifest.tidied.lsn));
            if self.listing.is_past(&log.slots(Epoch(0))) {
                self.listing.skip_to(log.slots(manifest.tidied.epoch).trim_end_matches('/').into());
            }
        }
        Step::Remove(manifest, Removal::new(log.id, garbage))
    }

    /// Where to begin, given the manifest.
    fn begin(&mut self, manifest: &Manifest) -> Step {
        let log = self.log(manifest);
        self.began_with = Some((log.clone(), manifest.epoch));
        if let Some((_, from)) = self.resumes.filter(|&(id, _)| id == log.id && !manifest.deleted) {
            self.listing.skip_to(log.before_segments_reaching(from));
        }
        let settings = manifest.settings;
        let tails: Vec<_> = manifest.tails().map(|tail| Listed::tail(&log, tail)).collect();
        if tails.is_empty() { Step::List } else { Step::Promote { tails, log, settings, done: Vec::new(), copy: None } }
    }

    fn log(&self, manifest: &Manifest) -> LogRef {
        LogRef { name: self.name.clone(), id: manifest.log_id }
    }
}

impl Machine for Tidy {
    type Output = Tidied;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Tidied>> {
        let key = keys::manifest(&self.name);
        loop {
            self.step = match &mut self.step {
                Step::Load(call) => match ready!(cx.load::<Manifest>(call, &key))? {
                    Some(loaded) => self.begin(&loaded.document),
                    None => return self.finish(),
                },
                Step::Promote { log, settings, tails, done, copy } => {
                    while let Some(tail) = tails.last() {
                        let merge = copy
                            .get_or_insert_with(|| Merge::new(cx, log.clone(), settings, std::slice::from_ref(tail)));
                        done.extend(ready!(merge.poll(cx))?.map(|copied| copied.segment.epoch));
                        *copy = None;
                        tails.pop();
                    }
                    Step::Forget { log: log.clone(), done: std::mem::take(done), update: Update::default() }
                }
                Step::Forget { log, done, update } => {
                    let edit = |manifest| {
                        let mut manifest = log.check(manifest)?;
                        let promoted = manifest.closed.iter_mut().filter(|closed| done.contains(&closed.epoch));
                        let count = promoted.filter_map(|closed| closed.ending.tail.take()).count();
                        manifest.prune();
                        Ok(if count > 0 { Edit::Write(manifest) } else { Edit::Keep(manifest) })
                    };
                    match ready!(update.poll(cx, &key, edit)) {
                        Err(error) if error.kind != ErrorKind::NotFound => return Poll::Ready(Err(error)),
                        _ => Step::List,
                    }
                }
                Step::List if self.listing.is_done() => match self.began_with.take() {
                    Some((log, epoch)) if self.is_routine && self.passed > PASSED_MAX => {
                        Step::MoveBookmark(log, Bookmark { lsn: self.resume_from(), epoch }, Update::default())
                    }
                    _ => return self.finish(),
                },
                Step::MoveBookmark(log, bookmark, update) => {
                    let edit = |manifest| {
                        let manifest = log.check(manifest)?;
                        let old = manifest.tidied;
                        let tidied = Bookmark { lsn: bookmark.lsn.max(old.lsn), epoch: bookmark.epoch.max(old.epoch) };
                        Ok(if tidied == old {
                            Edit::Keep(manifest)
                        } else {
                            Edit::Write(Manifest { tidied, ..manifest })
                        })
                    };
                    ready!(update.poll(cx, &key, edit))?;
                    return self.finish();
                }
                Step::List => Step::Judge(ready!(self.listing.poll_entries(cx))?, None),
                Step::Judge(entries, call) => {
                    let Some(loaded) = ready!(cx.load::<Manifest>(call, &key))? else {
                        return Poll::Ready(Ok(self.tidied));
                    };
                    let entries = std::mem::take(entries);
                    match self.doubtful_blobs(&entries, &loaded.document) {
                        Some(below) => {
                            let log = self.log(&loaded.document);
                            let manifest = &loaded.document;
                            let audit = Audit::new(&log, manifest, manifest.end());
                            Step::Audit(entries, below, log, Box::new(audit))
                        }
                        None => self.act_on(entries, loaded.document),
                    }
                }
                Step::Audit(entries, below, log, audit) => {
                    ready!(audit.poll(cx))?;
                    Step::Condemn(std::mem::take(entries), *below, log.clone(), Update::default())
                }
                Step::Condemn(entries, below, log, update) => {
                    let edit = |manifest: Option<Manifest>| match manifest {
                        Some(manifest) if manifest.log_id == log.id && manifest.blobs_from < *below => {
                            Ok(Edit::Write(Manifest { blobs_from: *below, ..manifest }))
                        }
                        Some(manifest) => Ok(Edit::Keep(manifest)),
                        None => log.check(None).map(Edit::Keep),
                    };
                    let manifest = ready!(update.poll(cx, &key, edit))?;
                    let entries = std::mem::take(entries);
                    self.act_on(entries, manifest)
                }
                Step::Remove(manifest, removal) => {
                    let (removed, refusal) = ready!(removal.poll(cx))?;
                    self.tidied.removed += removed;
                    // A segment that is damaged must not be merged, nor stand in for any other.
                    if let Some(damage) = refusal.as_ref().filter(|it| it.kind == ErrorKind::Corrupt && self.merges) {
                        return Poll::Ready(Err(damage.clone()));
                    }
                    self.refusal = self.refusal.take().or(refusal);
                    let manifest = manifest.clone();
                    match choose_group(&self.kept, &manifest.settings, cx.clock()).filter(|_| self.merges) {
                        Some(group) => {
                            let merge =
                                Merge::new(cx, self.log(&manifest), &manifest.settings, &self.kept[group.clone()]);
                            Step::Merge(manifest, group, merge)
                        }
                        None => Step::List,
                    }
                }
                Step::Merge(manifest, group, merge) => {
                    let Some(merged) = ready!(merge.poll(cx))? else { return Poll::Ready(Ok(self.tidied)) };
                    let manifest = manifest.clone();
                    let inputs = self.kept.splice(group.clone(), [merged]).collect::<Vec<_>>();
                    self.tidied.merged += 1;
                    // They were checked on their way into it, and the store has either taken it or shown the same records.
                    let garbage = inputs.into_iter().map(|it| Garbage::certain(it.key)).collect();
                    let removal = Removal::new(manifest.log_id, garbage);
                    Step::Remove(manifest, removal)
                }
            };
        }
    }
}
