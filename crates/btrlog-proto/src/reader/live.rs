//! The reader on the nodes: reading the open epoch, or waiting for the next one to open.

use std::task::{Poll, ready};
use std::time::Duration;

use bytes::Bytes;

use super::{Extension, Phase, Reader};
use crate::format::keys;
use crate::format::manifest::{Manifest, Member, OpenEpoch};
use crate::format::segment::Batch;
use crate::net::REJECTION_PATIENCE;
use crate::quorum::{ASK_LONGEST, Pull, Purpose};
use crate::runtime::{Call, Context};
use crate::store::Request;
use crate::wire::Watch;
use crate::{ErrorKind, Instant, Nonce, Result};

/// News is pushed. Reading the manifest now and then only covers for nodes that missed it themselves.
const RECHECK_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Live {
    manifest: Manifest,
    pull: Box<Pull>,
    recheck_at: Instant,
    recheck: Option<Call>,
    /// How many of the nodes must not have refused.
    needed: usize,
}

impl Reader {
    pub(super) fn ask_members(&self, open: &OpenEpoch, manifest: Manifest) -> Phase {
        self.ask_nodes(open, 1, manifest)
    }

    /// Has `lookouts` announce the next epoch.
    pub(super) fn await_epoch(&self, lookouts: Vec<Member>, manifest: Manifest) -> Phase {
        let epoch = manifest.epoch.next();
        let first = manifest.next_lsn;
        let needed = lookouts.len().div_ceil(2);
        let next = OpenEpoch { epoch, nonce: Nonce::UNKNOWN, first, members: lookouts, write_quorum: 0 };
        self.ask_nodes(&next, needed, manifest)
    }

    fn ask_nodes(&self, open: &OpenEpoch, needed: usize, manifest: Manifest) -> Phase {
        let watch = if self.selection.extension == Extension::Follow { Watch::News } else { Watch::Urgent };
        let mut pull = Box::new(Pull::new(self.log.id, open, Purpose::Read(self.log.name.clone(), watch), self.next()));
        if let Some(known) = self.known.filter(|known| known.epoch == open.epoch) {
            pull.learn_commit(known.commit);
        }
        Phase::Nodes(Live { manifest, pull, recheck_at: Instant::NEVER, recheck: None, needed })
    }

    /// It answers as [`Reader::advance`] does.
    pub(super) fn poll_live(&mut self, cx: &mut Context<'_>, live: &mut Live) -> Poll<Result<Option<Phase>>> {
        if let Some(phase) = self.read_nodes(cx, &live.manifest, &mut live.pull)? {
            return Poll::Ready(Ok(Some(phase)));
        }
        if live.pull.take_refusal() {
            // A request that is under way may have been answered before the change.
            live.recheck = Some(cx.issue(Request::Load { key: keys::manifest(&self.log.name) }));
        }
        if self.progress_at.is_none() || live.recheck_at == Instant::NEVER {
            live.recheck_at = cx.now + RECHECK_INTERVAL;
        }
        let is_heard = live.pull.answered_at().is_some_and(|at| cx.now.since(at) < 2 * ASK_LONGEST);
        self.check_patience(cx, &live.pull, is_heard || live.manifest.open.is_none())?;
        if !is_heard {
            live.pull.check_access(cx, REJECTION_PATIENCE)?;
            live.recheck_at = live.recheck_at.min(cx.now + ASK_LONGEST);
        }
        if live.recheck.is_none() {
            ready!(cx.sleep_until(live.recheck_at));
        }
        let fresh = ready!(cx.manifest(&mut live.recheck, &self.log));
        live.recheck_at = cx.now + RECHECK_INTERVAL;
        Poll::Ready(match fresh {
            Ok(fresh) if fresh.revision != live.manifest.revision => self.route(fresh).map(Some),
            Ok(_) if live.pull.check_refusals(live.needed).is_err() => {
                live.pull.check_refusals(live.needed).map(|()| None)
            }
            Ok(_) if is_heard => Ok(None),
            // Without the nodes, the store may still have more.
            Ok(fresh) if fresh.open.is_some() => Ok(Some(self.prefetch(fresh))),
            Ok(fresh) => self.route(fresh).map(Some),
            // The nodes can be followed through an outage of the store.
            Err(error) if is_heard && error.is_outage() => Ok(None),
            Err(error) => Err(error),
        })
    }

    /// Takes what the members have sent. Returns the next phase if they are no longer the place to read.
    fn read_nodes(&mut self, cx: &mut Context<'_>, manifest: &Manifest, pull: &mut Pull) -> Result<Option<Phase>> {
        let stamp = pull.stamp();
        let through = self.selection.until - 1;
        let mut batch = None;
        while !self.is_full()
            && pull.next() <= through
            && pull.poll(cx, through, |run| {
                batch =
                    Some(Batch::new(stamp, run.lsns(), Bytes::copy_from_slice(run.bytes), "a node's memory".into()));
            })
        {
            self.progress_at = None;
            if let Some(batch) = batch.take() {
                self.deliver(cx, batch);
            }
        }
        // That member's store may be another. If ours has disappointed once, the other members get their say first.
        let is_archived =
            pull.floor() >= self.next() && !pull.has_holder() && !(self.gaps.tries() > 0 && pull.awaits_any(cx));
        Ok(if self.next() > through {
            Some(Phase::Finished)
        } else if is_archived {
            self.archived = pull.floor();
            Some(self.prefetch(manifest.clone()))
        } else {
            None
        })
    }

    /// A follower waits for ever for a writer, but not for nodes.
    fn check_patience(&mut self, cx: &mut Context<'_>, pull: &Pull, is_served: bool) -> Result<()> {
        if self.is_full() || (self.is_following() && is_served && pull.commit() < self.next()) {
            self.progress_at = Some(cx.now);
        } else if cx.sleep_for_timeout(*self.progress_at.get_or_insert(cx.now)).is_ready() {
            let next = self.next();
            let silence = pull.describe_silence(cx);
            let message = if is_served && pull.commit() < next {
                format!(
                    "LSN {next} may have been acknowledged, but its writer has not said so, and its nodes have not closed \
                     the epoch yet; try again; if the writer is gone, settle its end with `Log::fence`"
                )
            } else {
                format!("reading from LSN {next} on needs its nodes, but {silence}; see `btrlog status`")
            };
            return Err(ErrorKind::Unavailable.because(message));
        }
        Ok(())
    }
}
