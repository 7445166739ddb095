//! Dropping old records, and the holds that keep them.

use std::task::{Poll, ready};
use std::time::Duration;

use crate::format::keys::{self, LogRef};
use crate::format::manifest::Manifest;
use crate::format::name::check_label;
use crate::limits::HOLDS_MAX;
use crate::reader::{Demand, Survey, Watermark};
use crate::rules::Rule;
use crate::runtime::{Context, Edit, Machine, Update};
use crate::tidy::Tidy;
use crate::{ErrorKind, Instant, Lsn, Result};

/// A writer in another process may have committed a moment before the nodes hear of it.
const WATERMARK_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Debug)]
enum Step {
    Survey(Instant, Survey),
    Swap(Watermark, Update<Manifest>),
    Sweep(Lsn, Tidy),
}

/// Trims the records below an LSN, as far as holds allow, and returns the first record that is left.
#[derive(Debug)]
pub struct Trim {
    log: LogRef,
    before: Lsn,
    has_waited: bool,
    step: Step,
}

impl Trim {
    pub fn new(log: LogRef, before: Lsn, known: Option<Watermark>) -> Trim {
        Trim {
            step: Step::Survey(Instant(0), Survey::new(log.clone(), known, Demand::Through(before - 1))),
            log,
            before,
            has_waited: false,
        }
    }
}

impl Machine for Trim {
    type Output = Lsn;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Lsn>> {
        loop {
            self.step = match &mut self.step {
                Step::Survey(not_before, survey) => {
                    ready!(cx.sleep_until(*not_before));
                    let extent = ready!(survey.poll(cx))?;
                    extent.manifest.check_unsharded()?;
                    let (before, commit) = (self.before, extent.committed);
                    if before <= commit + 1 {
                        Step::Swap(Watermark { epoch: extent.manifest.epoch, commit }, Update::default())
                    } else if !extent.is_complete() && !std::mem::replace(&mut self.has_waited, true) {
                        Step::Survey(
                            cx.now + WATERMARK_PATIENCE,
                            Survey::new(self.log.clone(), None, Demand::Through(before - 1)),
                        )
                    } else {
                        let kind = if extent.is_complete() { ErrorKind::Invalid } else { ErrorKind::Unavailable };
                        return Poll::Ready(Err(kind.because(format!(
                            "cannot trim before LSN {before}, since the last record known to be committed is {commit}: \
                             trim before {} at most",
                            commit + 1
                        ))));
                    }
                }
                Step::Swap(seen, update) => {
                    let edit = |manifest| {
                        let mut manifest = self.log.check(manifest)?;
                        manifest.check_unsharded()?;
                        // A forced close may have ended the epoch below the watermark that we saw.
                        let end = manifest.closed_epoch(seen.epoch).map_or(seen.commit, |closed| closed.ending.end);
                        let holds = manifest.holds.values().filter(|_| Rule::TrimObeysHolds.holds());
                        let first = holds.fold(self.before.min(end + 1), |first, &hold| first.min(hold));
                        if first <= manifest.trim_lsn {
                            return Ok(Edit::Keep(manifest));
                        }
                        manifest.trim_lsn = first;
                        manifest.prune();
                        Ok(Edit::Write(manifest))
                    };
                    let manifest = ready!(update.poll(cx, &keys::manifest(&self.log.name), edit))?;
                    Step::Sweep(manifest.trim_lsn, Tidy::sweep(self.log.name.clone()))
                }
                Step::Sweep(first, sweep) => return sweep.poll(cx).map_ok(|_| *first),
            };
        }
    }
}

/// Places or moves a named hold, or releases it.
#[derive(Debug)]
pub struct Hold {
    log: LogRef,
    name: String,
    lsn: Option<Lsn>,
    update: Update<Manifest>,
}

impl Hold {
    pub fn new(log: LogRef, name: &str, lsn: Option<Lsn>) -> Hold {
        Hold {
            log,
            name: name.into(),
            lsn: lsn.map(|lsn| lsn.clamp(Lsn::FIRST, Lsn::MAX - 1)),
            update: Update::default(),
        }
    }
}

impl Machine for Hold {
    type Output = ();

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        check_label("hold", &self.name)?;
        let edit = |manifest| {
            let mut manifest = self.log.check(manifest)?;
            manifest.check_unsharded()?;
            let before = manifest.holds.remove(&self.name);
            let first = manifest.trim_lsn;
            if let Some(lsn) = self.lsn {
                if lsn < first {
                    let message = format!("LSN {lsn} has been trimmed already; the first record is {first}: hold that");
                    return Err(ErrorKind::Trimmed.because(message));
                }
                if manifest.holds.len() >= HOLDS_MAX {
                    return Err(
                        ErrorKind::Invalid.because(format!("it has the most holds it can, {HOLDS_MAX}: release one"))
                    );
                }
                manifest.holds.insert(self.name.clone(), lsn);
            }
            Ok(if before == self.lsn { Edit::Keep(manifest) } else { Edit::Write(manifest) })
        };
        self.update.poll(cx, &keys::manifest(&self.log.name), edit).map_ok(drop)
    }
}
