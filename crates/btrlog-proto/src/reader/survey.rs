//! How far a log reaches right now, found without disturbing its writer.
//!
//! A record that a quorum holds need not be committed, since a writer closes its epoch at its own commit point. So a
//! survey gives two LSNs: the last that is known to be committed, and the last that may have been acknowledged.

use std::task::{Poll, ready};
use std::time::Duration;

use super::Watermark;
use crate::audit::{Audit, outdated};
use crate::bucket::Reach;
use crate::format::keys::LogRef;
use crate::format::manifest::{EpochKind, Manifest, OpenEpoch};
use crate::quorum::{Pull, Purpose};
use crate::rules::Rule;
use crate::runtime::{Call, Context, Machine};
use crate::{ErrorKind, Instant, Lsn, Result};

const LATECOMER_PATIENCE: Duration = Duration::from_millis(20);
/// After this, it turns to what the store and the members that did answer know.
const QUORUM_PATIENCE: Duration = Duration::from_millis(1500);

#[derive(Clone, Debug)]
pub struct Extent {
    pub manifest: Manifest,
    pub committed: Lsn,
    pub archived: Lsn,
    /// No record beyond this was acknowledged before the survey began. `None` if too few members have answered.
    pub bound: Option<Lsn>,
    /// How long ago any member that has answered last had a renewal of the writer's lease.
    pub silence: Option<Duration>,
}

impl Extent {
    /// False if records beyond `committed` may have been acknowledged before the survey began.
    pub fn is_complete(&self) -> bool {
        self.bound.is_some_and(|bound| bound <= self.committed)
    }
}

/// What a survey must find out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Demand {
    /// A scan needs a bound, or else to know that this record, its last, is committed.
    Through(Lsn),
    /// A follower needs that for the record before its first, by a manifest that can be trusted to the end.
    After(Lsn),
    /// Whatever is known soon, as long as the manifest can be trusted.
    Prompt,
    /// Whatever is known soon, even by a manifest that is old.
    Anything,
}

#[derive(Debug)]
enum Step {
    Load(Option<Call>),
    Ask { extent: Extent, since: Instant, enough_since: Option<Instant> },
    Audit(Extent, Box<Audit>),
    Reach(Extent, Reach),
}

#[derive(Debug)]
pub struct Survey {
    log: LogRef,
    known: Option<Watermark>,
    demand: Demand,
    step: Step,
    /// It outlives a new look at the manifest, as long as its epoch is open.
    pull: Option<Box<Pull>>,
    started_at: Option<Instant>,
    short_at: Option<Lsn>,
}

impl Survey {
    /// `known` is the watermark of a writer in this process, which the nodes may not have heard yet.
    pub fn new(log: LogRef, known: Option<Watermark>, demand: Demand) -> Survey {
        Survey { log, known, demand, step: Step::Load(None), pull: None, started_at: None, short_at: None }
    }

    fn audit(&self, extent: Extent) -> Step {
        let audit = Audit::new(&self.log, &extent.manifest, extent.archived + 1);
        Step::Audit(extent, Box::new(if self.demand == Demand::Anything { audit.lenient() } else { audit }))
    }

    fn begin(&mut self, cx: &Context<'_>, manifest: Manifest) -> Step {
        let archived = manifest.archived().max(manifest.end() - 1).max(manifest.trim_lsn - 1);
        let extent = Extent { manifest, committed: archived, archived, bound: Some(archived), silence: None };
        self.pull.take_if(|pull| !extent.manifest.is_open(pull.stamp().epoch));
        let EpochKind::Quorum(open) = extent.manifest.epoch_kind() else {
            return self.audit(extent);
        };
        let purpose = Purpose::Survey(self.log.name.clone());
        self.pull.get_or_insert_with(|| Box::new(Pull::new(self.log.id, open, purpose, archived + 1)));
        Step::Ask { extent, since: cx.now, enough_since: None }
    }

    fn is_met(&self, extent: &Extent) -> bool {
        match self.demand {
            Demand::Through(wanted) | Demand::After(wanted) => extent.bound.is_some() || extent.committed >= wanted,
            Demand::Prompt | Demand::Anything => true,
        }
    }

    /// Starts again, unless its time is up.
    fn retry(&mut self, cx: &mut Context<'_>, started_at: Instant) -> Result<Step> {
        if cx.sleep_for_timeout(started_at).is_pending() {
            return Ok(Step::Load(None));
        }
        Err(ErrorKind::Unavailable.because(match &self.pull {
            Some(pull) => format!(
                "only its nodes know how far it reaches, but {}; see `btrlog status`, or use `Log::scan_partial` for \
                 the records that can be had",
                pull.describe_silence(cx)
            ),
            None => "its manifest keeps changing while its end is looked for; try again".into(),
        }))
    }
}

/// An acknowledged record is on a write quorum, and so on all of that but the members that have not answered.
fn bound(open: &OpenEpoch, mut lasts: Vec<Lsn>) -> Option<Lsn> {
    lasts.sort_unstable_by(|a, b| b.cmp(a));
    lasts.get(lasts.len().checked_sub(open.read_quorum())?).copied()
}

impl Machine for Survey {
    type Output = Extent;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Extent>> {
        let started_at = *self.started_at.get_or_insert(cx.now);
        loop {
            self.step = match &mut self.step {
                Step::Load(call) => {
                    let manifest = ready!(cx.manifest(call, &self.log))?;
                    match self.demand {
                        // What lies past the manifest's end changes nothing before it.
                        Demand::Through(wanted) if wanted < manifest.end() => {
                            let archived = manifest.end() - 1;
                            let extent = Extent { manifest, committed: archived, archived, bound: None, silence: None };
                            return Poll::Ready(Ok(extent));
                        }
                        _ => self.begin(cx, manifest),
                    }
                }
                Step::Ask { extent, since, enough_since } => {
                    let (Some(pull), Some(open)) = (&mut self.pull, &extent.manifest.open) else {
                        unreachable!("only an open epoch has members")
                    };
                    pull.poll(cx, Lsn(0), |_| {});
                    if pull.take_refusal() {
                        self.step = Step::Load(None);
                        continue;
                    }
                    if self.demand != Demand::Anything {
                        pull.check_refusals(open.read_quorum())?;
                    }
                    let own = self.known.filter(|known| known.epoch == open.epoch).map(|known| known.commit);
                    let by_members = bound(open, pull.lasts().collect());
                    extent.archived = extent.archived.max(pull.floor());
                    extent.committed = extent.archived.max(pull.commit()).max(own.unwrap_or_default());
                    extent.bound = own.or(by_members);
                    extent.silence = pull.answers().map(|answer| answer.silence).min();
                    let is_enough = matches!(self.demand, Demand::Through(wanted) | Demand::After(wanted) if extent.committed >= wanted);
                    if by_members.is_none() && !is_enough {
                        ready!(cx.sleep_until((*since + QUORUM_PATIENCE).min(started_at + cx.settings.timeout)));
                        pull.check_access(cx, Duration::ZERO)?;
                    } else if matches!(self.demand, Demand::Prompt | Demand::Anything) && !pull.has_heard_from_all(cx) {
                        ready!(cx.sleep_until(*enough_since.get_or_insert(cx.now) + LATECOMER_PATIENCE));
                    }
                    // Members that hold records of the epoch vouch for the manifest. Others may have closed and
                    // forgotten it, and joined it again on an old manifest's word.
                    let vouchers = pull.answers().filter(|answer| answer.is_sure && !answer.held.is_empty()).count();
                    if vouchers >= open.read_quorum() || is_enough && matches!(self.demand, Demand::Through(_)) {
                        return Poll::Ready(Ok(extent.clone()));
                    }
                    let extent = extent.clone();
                    self.audit(extent)
                }
                Step::Audit(extent, audit) => {
                    let findings = ready!(audit.poll(cx))?;
                    extent.archived = findings.covered.first_missing(extent.archived + 1) - 1;
                    extent.committed = extent.committed.max(extent.archived);
                    extent.bound = extent.bound.map(|bound| bound.max(findings.last_archived()));
                    let extent = extent.clone();
                    match extent.manifest.epoch_kind() {
                        EpochKind::Bucket { floor } => {
                            let reach = Reach::new(&self.log, extent.manifest.epoch, floor, findings);
                            Step::Reach(extent, reach)
                        }
                        _ if self.is_met(&extent) => return Poll::Ready(Ok(extent)),
                        _ => self.retry(cx, started_at)?,
                    }
                }
                Step::Reach(extent, reach) => match ready!(reach.poll(cx))? {
                    // Segments have records beyond the last slot. Once may be a race between the two listings.
                    Some(commit)
                        if Some(commit) < extent.bound
                            && self.demand != Demand::Anything
                            && Rule::EndIsListed.holds() =>
                    {
                        if self.short_at.replace(commit) == Some(commit) {
                            return Poll::Ready(Err(outdated(format_args!(
                                "its slots end at LSN {commit}, but segments have later records than its manifest knows"
                            ))));
                        }
                        Step::Load(None)
                    }
                    Some(commit) => {
                        let committed = commit.max(extent.manifest.trim_lsn - 1);
                        let bound = Some(committed);
                        return Poll::Ready(Ok(Extent { committed, archived: committed, bound, ..extent.clone() }));
                    }
                    None => self.retry(cx, started_at)?,
                },
            };
        }
    }
}
