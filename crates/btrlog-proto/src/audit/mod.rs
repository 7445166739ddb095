//! Looking past a manifest's end, before anything final is done on its word.
//!
//! A manifest that was put back from a backup is intact, and says that the log ends earlier than it does. So does a
//! `bucket` epoch that has lost a slot. Objects and nodes that know of more give both away. They race with writers, so
//! each finding is held against a manifest that was read after it.

mod findings;
mod inquiry;

use std::task::{Poll, ready};

pub use findings::Findings;
pub use inquiry::Answer;
pub(crate) use inquiry::Inquiry;

use crate::archive::Listing;
use crate::format::keys::LogRef;
use crate::format::manifest::{EpochKind, Manifest};
use crate::format::settings::Mode;
use crate::format::slot::SEAL_SIZE;
use crate::rules::Rule;
use crate::runtime::{Call, Context};
use crate::store::{Request, Response};
use crate::{Error, ErrorKind, Lsn, Result};

/// The error for a manifest that `evidence` contradicts.
pub(crate) fn outdated(evidence: impl std::fmt::Display) -> Error {
    ErrorKind::Corrupt.because(format!(
        "{evidence}; if the store or a part of it was put back from a backup, run `btrlog repair`; if this is a copy \
         of the store, run `btrlog detach` on it"
    ))
}

#[derive(Debug)]
enum Step {
    Gather(Vec<Listing>, Option<Inquiry>),
    /// A listing is no snapshot, so a slot that it lacks may have arrived meanwhile.
    ReadGap(Option<Call>),
    Reread {
        has_gap: bool,
        call: Option<Call>,
    },
    Passed,
}

#[derive(Debug)]
pub(crate) struct Audit {
    log: LogRef,
    manifest: Manifest,
    step: Step,
    findings: Findings,
    is_strict: bool,
}

impl Audit {
    /// Lists the segments that end at or after `from`.
    pub fn new(log: &LogRef, manifest: &Manifest, from: Lsn) -> Audit {
        let rest = match manifest.epoch_kind() {
            EpochKind::Chain => Listing::blobs(log),
            // Tails sort after slots, so one listing has both.
            EpochKind::Bucket { floor } => Listing::after(log, log.before_slot(manifest.epoch, floor.slot)),
            EpochKind::Quorum(_) | EpochKind::Closed => Listing::after(log, log.before_slot(manifest.epoch.next(), 0)),
        };
        // Also beside an open epoch: its own writer asks no member, and a later epoch may be on other nodes.
        let asks = manifest.settings.mode == Mode::Quorum && Rule::NodesAreAsked.holds();
        let step = Step::Gather(vec![Listing::new(log, from), rest], asks.then(|| Inquiry::brief(log.clone())));
        Audit { log: log.clone(), findings: Findings::new(manifest), manifest: manifest.clone(), step, is_strict: true }
    }

    /// Goes by the store alone.
    pub fn without_nodes(mut self) -> Audit {
        if let Step::Gather(_, inquiry) = &mut self.step {
            *inquiry = None;
        }
        self
    }

    /// Only lists, and objects to nothing.
    pub fn lenient(self) -> Audit {
        Audit { is_strict: false, ..self.without_nodes() }
    }

    /// Whether it need not be repeated for this version of the manifest, which was read later.
    pub fn holds_for(&self, manifest: &Manifest) -> bool {
        manifest.revision >= self.manifest.revision && (manifest.open.is_none() || manifest.open == self.manifest.open)
    }

    /// Fails if the manifest is old, or a slot is lost. It stays ready.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<&Findings>> {
        loop {
            self.step = match &mut self.step {
                Step::Gather(listings, inquiry) => {
                    for listing in listings.iter_mut() {
                        while !listing.is_done()
                            && let Poll::Ready(entries) = listing.poll_entries(cx)?
                        {
                            entries.into_iter().for_each(|entry| self.findings.add(&self.log, &self.manifest, entry));
                        }
                    }
                    if let Some(inquiry) = inquiry {
                        self.findings.answers = ready!(inquiry.poll(cx))?;
                    }
                    *inquiry = None;
                    if !listings.iter().all(Listing::is_done) {
                        return Poll::Pending;
                    }
                    if !self.is_strict {
                        Step::Passed
                    } else if self.findings.has_gap(self.manifest.slots_in_flight()) {
                        Step::ReadGap(None)
                    } else if self.findings.contradict(&self.manifest).is_some() {
                        Step::Reread { has_gap: false, call: None }
                    } else {
                        Step::Passed
                    }
                }
                Step::ReadGap(call) => {
                    let key = self.log.slot(self.manifest.epoch, self.findings.next_slot);
                    let found = ready!(cx.store(call, || Request::get(key)))?;
                    let has_records = matches!(found, Response::Object(bytes) if bytes.len() as u64 != SEAL_SIZE);
                    Step::Reread { has_gap: !has_records, call: None }
                }
                Step::Reread { has_gap, call } => {
                    if let Some(fresh) = ready!(cx.load_existing(call, &self.log))? {
                        let has_gap = *has_gap;
                        self.judge(&fresh, has_gap)?;
                    }
                    Step::Passed
                }
                Step::Passed => return Poll::Ready(Ok(&self.findings)),
            };
        }
    }

    fn judge(&self, fresh: &Manifest, has_gap: bool) -> Result<()> {
        if let Some(evidence) = self.findings.contradict(fresh) {
            return Err(outdated(evidence));
        }
        // Slots go once the floor has passed them, or their epoch is closed.
        let (epoch, gap) = (self.manifest.epoch, self.findings.next_slot);
        if has_gap && fresh.is_open(epoch) && fresh.floor.is_some_and(|floor| floor.slot <= gap) {
            return Err(ErrorKind::Corrupt.because(format!(
                "object {} is missing, and later slots prove that it was committed: restore it from a backup; if there \
                 is none, or the manifest was put back, run `btrlog repair`",
                self.log.slot(epoch, gap)
            )));
        }
        Ok(())
    }
}
