//! Writers and janitors: the steps of a transition, each decided by the shipped [`Goal`], and committing.

use btrlog_proto::Nonce;
use btrlog_proto::format::manifest::{Ending, Manifest, NextEpoch, TailObject};
use btrlog_proto::transition::{Goal, Plan};

use super::bounds::{Bounds, Role};
use super::recovery::Walk;
use super::state::State;
use crate::cache::{Pool, Shared};
use crate::records::{ByEpoch, Records, lsn, members, small, stamp};

/// An ending whose records have been uploaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Prepared {
    pub end: u8,
    pub tail: Records,
    pub has_skipped: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Phase {
    #[default]
    Loading,
    Loaded(Shared<Manifest>, Option<Prepared>),
    Replicating,
    Fenced,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Client {
    pub phase: Phase,
    /// The last epoch that it wrote in, or 0.
    pub epoch: u8,
    /// Its commit point in each epoch that it wrote in. Its appends and watermarks there stay deliverable for ever.
    pub commits: ByEpoch<Option<u8>>,
}

impl Client {
    pub fn commit(&self) -> u8 {
        self.commits[self.epoch].expect("it has written in its epoch")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Load,
    Recover(Walk),
    /// Ends its own epoch at its commit point, asking no node.
    EndOwnEpoch,
    Swap {
        is_heard: bool,
    },
    Commit(u8),
}

/// One client taking one step.
pub(crate) struct Turn<'a> {
    pub state: &'a mut State,
    pub who: u8,
    pub bounds: &'a Bounds,
    pub manifests: &'a Pool<Manifest>,
}

impl Turn<'_> {
    /// `None` if the step is not possible within the bounds.
    pub fn take(mut self, step: Step) -> Option<()> {
        match (step, self.client().phase) {
            (Step::Load, _) => self.load()?,
            (Step::Commit(commit), _) => {
                self.acknowledge(commit);
                let client = self.client();
                client.commits[client.epoch] = Some(commit);
            }
            (Step::Recover(walk), Phase::Loaded(loaded, _)) => self.upload(loaded, walk),
            (Step::EndOwnEpoch, Phase::Loaded(loaded, _)) => {
                let end = self.client().commit();
                let mut records = Records::default();
                (small(loaded.next_lsn.0)..=end).for_each(|at| records.set(at, self.who));
                self.upload(loaded, Walk { end, commit: end, records, has_skipped: false });
            }
            (Step::Swap { is_heard }, Phase::Loaded(loaded, prepared)) => self.swap(loaded, prepared, is_heard),
            (step, phase) => unreachable!("{step:?} is not offered in {phase:?}"),
        }
        Some(())
    }

    fn client(&mut self) -> &mut Client {
        &mut self.state.clients[usize::from(self.who)]
    }

    fn nonce(&self) -> Nonce {
        Nonce(self.who.into())
    }

    fn goal(&mut self, loaded: &Manifest) -> Goal {
        match (self.bounds.clients[usize::from(self.who)], self.client().epoch) {
            (Role::Janitor, _) => Goal::Close { epoch: loaded.epoch },
            (_, 0) => Goal::Open { owner: self.nonce(), take_over: true, term: 0 },
            (_, epoch) => Goal::Resume { owner: self.nonce(), epoch: stamp(epoch).epoch },
        }
    }

    fn load(&mut self) -> Option<()> {
        let loaded = self.state.manifest;
        let goal = self.goal(&loaded);
        match goal.plan(&loaded, self.nonce()).expect("taking over is never a conflict") {
            Plan::Proceed if goal.opens() && self.state.last_epoch() == self.bounds.epochs => return None,
            Plan::Proceed => self.client().phase = Phase::Loaded(loaded, None),
            Plan::Done if goal.opens() => self.begin_epoch(),
            Plan::Done => return None,
            Plan::Lost => {
                let epoch = self.client().epoch;
                self.acknowledge(self.state.end(epoch).unwrap_or(0));
                self.client().phase = Phase::Fenced;
            }
        }
        Some(())
    }

    /// Tells the application that its records up to `last` are durable.
    fn acknowledge(&mut self, last: u8) {
        (self.client().commit() + 1..=last).for_each(|at| self.state.show(at, self.who));
    }

    fn upload(&mut self, loaded: Shared<Manifest>, Walk { end, commit, records, has_skipped }: Walk) {
        if commit > end {
            self.state.has_alarm = true;
            return;
        }
        self.state.archive(small(loaded.epoch.0), records.filter(|at| at <= commit));
        let prepared = Prepared { end, tail: records.filter(|at| at > commit), has_skipped };
        self.client().phase = Phase::Loaded(loaded, Some(prepared));
    }

    fn swap(&mut self, loaded: Shared<Manifest>, prepared: Option<Prepared>, is_heard: bool) {
        self.client().phase = Phase::Loading;
        if loaded.revision != self.state.manifest.revision {
            return;
        }
        let goal = self.goal(&loaded);
        let nonce = self.nonce();
        let ending = prepared.map(|Prepared { end, tail, .. }| {
            self.state.tails[small(loaded.epoch.0)] = tail;
            tail.iter().for_each(|(at, writer)| self.state.show(at, writer));
            let tail = tail.iter().next().map(|(first, _)| TailObject { first: lsn(first), nonce });
            Ending { end: lsn(end), tail, forced: false }
        });
        let mut next = goal.apply(Manifest::clone(&loaded), ending, Some(NextEpoch::Quorum(members())), nonce);
        next.revision += 1;
        self.state.manifest = self.manifests.share(next);
        if is_heard && goal.opens() {
            self.begin_epoch();
        }
    }

    /// A writer that resumes takes all below the new epoch for its own records, and sends the rest again.
    fn begin_epoch(&mut self) {
        let open = self.state.manifest.open.as_ref().expect("the goal was to open an epoch");
        let epoch = small(open.epoch.0);
        let first = small(open.first.0);
        if self.client().epoch > 0 {
            self.state.has_alarm |= first <= self.client().commit();
            self.acknowledge(first - 1);
        }
        let client = self.client();
        client.phase = Phase::Replicating;
        client.epoch = epoch;
        client.commits[epoch] = Some(first - 1);
    }
}
