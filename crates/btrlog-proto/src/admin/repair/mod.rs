//! Rolling a log's manifest forward over all that the store and the nodes still have. It removes nothing, leaves a
//! sound log alone, and can be stopped anywhere and run again.
//!
//! Each pass looks at the log afresh, and the last one finds nothing more to do.

mod gather;
mod inventory;
mod locate;
mod roll;
mod salvage;

use std::ops::Range;
use std::task::{Poll, ready};

use gather::Gather;
use inventory::Inventory;
use locate::{Locate, Located};
use salvage::Salvage;

use crate::archive::{Listing, Writes};
use crate::audit::{Answer, Inquiry};
use crate::format::keys::{self, LogRef};
use crate::format::manifest::EpochKind;
use crate::format::manifest::{Manifest, Member, OpenEpoch, Standing};
use crate::format::name::LogName;
use crate::format::settings::{LogSettings, Mode};
use crate::reader::{Demand, Survey};
use crate::runtime::{Call, Context, Machine};
use crate::store::{Request, Response};
use crate::transition::{Goal, Transition};
use crate::wire::Held;
use crate::{Epoch, ErrorKind, LogId, Lsn, Nonce, Result};

const PASSES_MAX: u32 = 8;
/// The versions that were lost had the next revisions, and no two versions may have the same.
const REVISION_LEAP: u64 = 1 << 32;

/// Where a repair keeps what it replaces or cannot place, until the log is deleted.
fn kept_objects(log: &LogRef) -> String {
    log.attachments() + "repair/"
}

#[derive(Clone, Debug)]
pub struct Repaired {
    pub log: LogRef,
    pub settings: LogSettings,
    /// False if all was well, or nothing could be done.
    pub is_changed: bool,
    /// What was wrong, and what was done about it.
    pub findings: Vec<String>,
    /// The log's records, the missing ones included.
    pub lsns: Range<Lsn>,
    /// Records that neither the store nor any node that answered has.
    pub missing: Vec<Range<Lsn>>,
}

#[derive(Debug)]
enum Step {
    Inquire(Inquiry),
    Survey(Box<Survey>),
    List(Listing),
    Recheck(Option<Call>),
    /// Asks nodes for lost records. It has the stretches that are left to ask for.
    Salvage(Vec<(OpenEpoch, Range<Lsn>)>, Option<Box<Salvage>>),
    Gather(Gather),
    KeepOld(Writes, Manifest),
    Swap(Call, bool),
    Fence(Box<Transition>),
}

#[derive(Debug)]
struct Pass {
    located: Located,
    step: Step,
    answers: Vec<(Member, Answer)>,
    /// Why the manifest cannot stay as it is.
    fault: Option<String>,
    /// The store must have every record up to here.
    archived: Lsn,
    committed: Lsn,
    inventory: Inventory,
    has_acted: bool,
}

#[derive(Debug)]
pub struct Repair {
    name: LogName,
    hint: Option<(LogId, Option<LogSettings>)>,
    is_forced: bool,
    is_detaching: bool,
    locate: Locate,
    pass: Option<Pass>,
    passes: u32,
    /// What the last pass found missing. A listing races with merges and trims, so only what two passes agree on is
    /// missing.
    missing: Vec<Range<Lsn>>,
    findings: Vec<String>,
}

impl Repair {
    pub fn new(name: LogName) -> Repair {
        let locate = Locate::new(name.clone(), None);
        let missing = Vec::new();
        let findings = Vec::new();
        Repair {
            name,
            hint: None,
            is_forced: false,
            is_detaching: false,
            locate,
            pass: None,
            passes: 0,
            missing,
            findings,
        }
    }

    /// Says what the log is, in case its manifest is gone and its objects do not tell.
    pub fn assuming(self, id: LogId, settings: Option<LogSettings>) -> Repair {
        let hint = Some((id, settings));
        Repair { locate: Locate::new(self.name.clone(), hint), hint, ..self }
    }

    /// Does without nodes that do not answer, and so without any records that only they hold.
    pub fn forced(self) -> Repair {
        Repair { is_forced: true, ..self }
    }

    /// For a copy whose registry has been [detached](super::Detach): ends the log where the copy's records end, and
    /// asks no node.
    pub fn detaching(self) -> Repair {
        Repair { is_detaching: true, ..self }
    }

    fn note(&mut self, finding: String) {
        if !self.findings.contains(&finding) {
            self.findings.push(finding);
        }
    }

    /// Ready with true if the log is as good as it gets, and with false for another pass.
    fn advance(&mut self, cx: &mut Context<'_>, pass: &mut Pass) -> Poll<Result<bool>> {
        let log = pass.located.log.clone();
        loop {
            pass.step = match &mut pass.step {
                Step::Inquire(inquiry) => {
                    pass.answers = ready!(inquiry.poll(cx))?;
                    self.judge_answers(pass)?;
                    match pass.fault.is_some() || self.is_detaching {
                        true => Step::List(Listing::after(&log, String::new())),
                        false => Step::Survey(Box::new(Survey::new(log.clone(), None, Demand::Prompt))),
                    }
                }
                Step::Survey(survey) => {
                    match ready!(survey.poll(cx)) {
                        // Slots are not listed as records, so a `bucket` epoch counts up to its floor.
                        Ok(extent) if matches!(extent.manifest.epoch_kind(), EpochKind::Bucket { .. }) => {
                            pass.committed = extent.committed
                        }
                        Ok(extent) => (pass.archived, pass.committed) = (extent.archived, extent.committed),
                        Err(error) if error.kind == ErrorKind::Corrupt => {
                            pass.fault = Some("the store or the nodes had more than its manifest led to".into())
                        }
                        Err(error) => return Poll::Ready(Err(error)),
                    }
                    Step::List(Listing::after(&log, String::new()))
                }
                Step::List(listing) => {
                    ready!(pass.inventory.poll(cx, listing, &log, Some(&pass.located.manifest)))?;
                    let manifest = &pass.located.manifest;
                    let missing = pass.inventory.missing(&log, manifest, pass.archived);
                    let is_certain = std::mem::replace(&mut self.missing, missing) == self.missing;
                    if pass.fault.is_none() && !self.is_detaching && (self.missing.is_empty() || !is_certain) {
                        return Poll::Ready(Ok(self.missing.is_empty()));
                    }
                    // A takeover refuses to pass over them, and a tail that is gone cannot be folded.
                    if self.missing.last().is_some_and(|last| manifest.open.is_some() && last.end > manifest.next_lsn) {
                        pass.fault.get_or_insert_with(|| "records of its open epoch are missing from the store".into());
                    }
                    Step::Recheck(None)
                }
                Step::Recheck(call) => {
                    // A writer that has moved on since the manifest was read makes it look old too.
                    if let Some((_, known)) = pass.located.stored.as_ref().filter(|_| pass.fault.is_some()) {
                        let reload = || Request::Reload { key: keys::manifest(&self.name), known: known.clone() };
                        let found = ready!(cx.store(call, reload))?;
                        if matches!(found, Response::Document { version, .. } if version != *known) {
                            return Poll::Ready(Ok(false));
                        }
                    }
                    roll::check_one_history(&pass.located, &pass.held())?;
                    Step::Salvage(pass.salvageable(), None)
                }
                Step::Salvage(stretches, salvage) => {
                    while let Some((open, lsns)) = stretches.last() {
                        let settings = &pass.located.manifest.settings;
                        let current = salvage
                            .get_or_insert_with(|| Box::new(Salvage::new(cx, &log, settings, open, lsns.clone())));
                        if ready!(current.poll(cx))? {
                            self.note(format!(
                                "copied records of epoch {} from the node at {}",
                                open.epoch, open.members[0].address
                            ));
                            // The next pass lists them.
                            return Poll::Ready(Ok(false));
                        }
                        *salvage = None;
                        stretches.pop();
                    }
                    if pass.fault.is_none() && !self.is_detaching {
                        return Poll::Ready(Ok(true));
                    }
                    Step::Gather(Gather::new(&log, &pass.located.manifest, &pass.inventory, pass.latest_epoch()))
                }
                Step::Gather(_) => {
                    let held = pass.held();
                    let latest = pass.latest_epoch();
                    let Step::Gather(gather) = &mut pass.step else { unreachable!("it has just been matched") };
                    ready!(gather.poll(cx, &mut pass.inventory, &held, latest))?;
                    let (position, is_detaching, blobs_kept) = (gather.position, self.is_detaching, gather.blobs_kept);
                    let evidence =
                        roll::Evidence { inventory: &pass.inventory, held: &held, latest, position, is_detaching };
                    let next = roll::roll_forward(pass.located.manifest.clone(), &evidence, Nonce(cx.rng.word()));
                    match self.replace(cx, pass, next, blobs_kept) {
                        Some(step) => step,
                        None => return Poll::Ready(Ok(true)),
                    }
                }
                Step::KeepOld(writes, next) => {
                    ready!(writes.poll(cx))?;
                    let expected = pass.located.stored.as_ref().map(|(_, version)| version.clone());
                    Step::Swap(cx.swap(keys::manifest(&self.name), expected, next)?, next.open.is_some())
                }
                Step::Swap(call, is_open) => {
                    if !ready!(cx.poll_swap(call))? {
                        return Poll::Ready(Ok(false));
                    }
                    pass.has_acted = true;
                    if !*is_open {
                        return Poll::Ready(Ok(false));
                    }
                    self.fence(&log)
                }
                Step::Fence(transition) => {
                    ready!(transition.poll(cx))?;
                    pass.has_acted = true;
                    return Poll::Ready(Ok(false));
                }
            };
        }
    }

    fn fence(&self, log: &LogRef) -> Step {
        Step::Fence(Box::new(Transition::new(log.clone(), Goal::Fence { force: self.is_forced }).accepting_holes()))
    }

    fn judge_answers(&self, pass: &mut Pass) -> Result<()> {
        let manifest = &pass.located.manifest;
        let silent = pass.answers.iter().filter(|(_, answer)| *answer == Answer::Silent);
        let silent: Vec<_> = silent.map(|(member, _)| member.address.to_string()).collect();
        if manifest.settings.mode == Mode::Quorum && silent.len() >= manifest.settings.write_quorum && !self.is_forced {
            return Err(ErrorKind::Unavailable.because(format!(
                "the nodes at {} do not answer, and may hold records that no other has: start them, or, if they are gone \
                 for good, force the repair",
                silent.join(", ")
            )));
        }
        let is_member = |id| manifest.open.iter().flat_map(|open| &open.members).any(|member| member.id == id);
        for (member, answer) in &pass.answers {
            let problem = match answer {
                Answer::Held(Held { assignment, .. }) => {
                    let standing = manifest.standing(assignment.open.epoch, assignment.open.nonce, Lsn(0));
                    (standing == Standing::Foreign).then_some("knows an epoch that its manifest lacks")
                }
                Answer::StoreIsBehind => is_member(member.id).then_some("may have closed and forgotten its open epoch"),
                Answer::Silent | Answer::Nothing => None,
            };
            pass.fault = pass.fault.take().or(problem.map(|it| format!("the node at {} {it}", member.address)));
        }
        Ok(())
    }

    /// The step that puts `next` in the store and ends its epoch, unless there is no need to.
    fn replace(&mut self, cx: &mut Context<'_>, pass: &mut Pass, mut next: Manifest, blobs_kept: u64) -> Option<Step> {
        let Located { log, stored, manifest, is_rebuilt } = &pass.located;
        let last_blob = pass.inventory.blobs.iter().map(|(revision, _)| *revision).max().unwrap_or(0);
        if blobs_kept > 0 && (last_blob > manifest.revision || *is_rebuilt) {
            pass.fault = Some(format!(
                "{blobs_kept} batches have no place in the log, and may have been acknowledged: they are kept under {}",
                kept_objects(log)
            ));
        }
        if next == *manifest && !is_rebuilt && last_blob <= manifest.revision {
            return next.open.is_some().then(|| self.fence(log));
        }
        next.revision = next.revision.max(last_blob).saturating_add(REVISION_LEAP);
        let mut writes = Writes::default();
        if let Some((body, _)) = stored {
            let key = format!("{}manifest-{}", kept_objects(log), Nonce(cx.rng.word()));
            writes.add(Request::Create { key, body: vec![body.clone()] });
        }
        Some(Step::KeepOld(writes, next))
    }
}

impl Pass {
    fn new(located: Located) -> Pass {
        let fault = match (located.is_rebuilt, &located.stored) {
            (false, _) => None,
            (true, stored) => Some(format!(
                "its manifest was {}, and has been rebuilt: its holds and its term are lost, so check its settings",
                if stored.is_some() { "damaged or another log's" } else { "missing" }
            )),
        };
        let step = Step::Inquire(Inquiry::thorough(located.log.clone()));
        let archived = located.manifest.archived();
        Pass {
            located,
            step,
            answers: Default::default(),
            fault,
            archived,
            committed: archived,
            inventory: Default::default(),
            has_acted: false,
        }
    }

    fn held(&self) -> Vec<Held> {
        let held =
            |(_, answer): &(Member, Answer)| if let Answer::Held(held) = answer { Some(held.clone()) } else { None };
        self.answers.iter().filter_map(held).collect()
    }

    fn latest_epoch(&self) -> Epoch {
        let held = self.held().into_iter().map(|held| held.assignment.open.epoch);
        held.fold(self.located.manifest.epoch.max(self.inventory.latest_epoch()), Epoch::max)
    }

    /// For each node with an open epoch, the committed records of it that no segment has.
    fn salvageable(&self) -> Vec<(OpenEpoch, Range<Lsn>)> {
        let all = self.held();
        let manifest = &self.located.manifest;
        let mut stretches = Vec::new();
        for (member, answer) in &self.answers {
            let Answer::Held(held) = answer else { continue };
            let open = &held.assignment.open;
            // A node that has taken a new identity serves the epoch under its old one, which recovery asks for.
            let Some(own) = open.members.iter().find(|it| it.id == member.id) else { continue };
            let same = all
                .iter()
                .filter(|it| (it.assignment.open.epoch, it.assignment.open.nonce) == (open.epoch, open.nonce));
            let end = manifest.closed_epoch(open.epoch).filter(|it| it.nonce == open.nonce).map(|it| it.ending.end);
            let commit = end.unwrap_or(same.fold(held.commit, |commit, it| commit.max(it.commit)));
            // A sound open epoch is its members' to archive.
            let last = if self.fault.is_none() { commit.min(self.archived) } else { commit };
            let holder = OpenEpoch { members: vec![own.clone()], ..open.clone() };
            let gaps = self.inventory.covered.gaps(open.first.max(manifest.trim_lsn)..last + 1);
            stretches.extend(gaps.map(|lsns| (holder.clone(), lsns)));
        }
        stretches
    }
}

impl Machine for Repair {
    type Output = Repaired;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Repaired>> {
        loop {
            let mut pass = match self.pass.take() {
                Some(pass) => pass,
                None => Pass::new(ready!(self.locate.poll(cx))?),
            };
            let is_over = match pass.located.manifest.settings.shards > 1 && !pass.located.is_rebuilt {
                true => Poll::Ready(true),
                false => self.advance(cx, &mut pass)?,
            };
            let Poll::Ready(is_over) = is_over else {
                self.pass = Some(pass);
                return Poll::Pending;
            };
            let Pass { located: Located { log, manifest, .. }, fault, committed, has_acted, .. } = pass;
            if has_acted {
                if manifest.is_chain() && fault.is_some() {
                    self.note(
                        "commits that only a later manifest had are lost, and their LSNs will be used again".into(),
                    );
                }
                self.note(fault.unwrap_or_else(|| "ended it where the records of this copy end".into()));
            }
            if is_over {
                let findings = std::mem::take(&mut self.findings);
                let missing = std::mem::take(&mut self.missing);
                let lsns = manifest.trim_lsn..manifest.end().max(committed + 1);
                let is_changed = !findings.is_empty();
                return Poll::Ready(Ok(Repaired {
                    log,
                    settings: manifest.settings,
                    is_changed,
                    findings,
                    lsns,
                    missing,
                }));
            }
            self.passes += 1;
            if self.passes >= PASSES_MAX {
                let message = "it keeps changing during its repair: stop its writers, and try again";
                return Poll::Ready(Err(ErrorKind::Unavailable.because(message)));
            }
            self.locate = Locate::new(self.name.clone(), self.hint);
        }
    }
}
