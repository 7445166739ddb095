//! The life of a log: create, find, fence, delete.

use std::task::{Poll, ready};

use super::headroom::Headroom;
use super::no_nodes;
use crate::archive::{Chores, Tidy};
use crate::client::{Call, Context, Edit, Machine, Update};
use crate::format::keys::{self, LogRef};
use crate::format::manifest::Manifest;
use crate::format::name::LogName;
use crate::format::settings::{LogSettings, Mode};
use crate::transition::{Goal, Outcome, Transition};
use crate::{ErrorKind, LogId, Lsn, Result};

#[derive(Debug)]
pub struct Created {
    pub log: LogRef,
    pub settings: LogSettings,
    /// False if the log was there already.
    pub is_new: bool,
}

#[derive(Debug)]
pub struct CreateLog {
    name: LogName,
    settings: LogSettings,
    chooses_mode: bool,
    is_shard: bool,
    load: Option<Call>,
    /// The id, and the number of nodes.
    drawn: Option<(LogId, usize)>,
    headroom: Option<Headroom>,
    update: Update<Manifest>,
}

impl CreateLog {
    pub fn new(name: LogName, settings: LogSettings) -> CreateLog {
        let update = Update::default();
        CreateLog {
            name,
            settings,
            chooses_mode: false,
            is_shard: false,
            load: None,
            drawn: None,
            headroom: None,
            update,
        }
    }

    /// In mode `quorum` if the store has any node, up or down, and in mode `bucket` otherwise.
    pub fn choosing_mode(self) -> CreateLog {
        CreateLog { chooses_mode: true, ..self }
    }

    /// Finds a shard, and creates it if whoever created its log did not get that far. `settings` are that log's.
    pub fn shard(shard: LogRef, settings: LogSettings) -> CreateLog {
        let create = CreateLog::new(shard.name, LogSettings { shards: 1, ..settings });
        CreateLog { is_shard: true, drawn: Some((shard.id, usize::MAX)), ..create }
    }

    /// Refuses what no store would change.
    pub fn check(&self) -> Result<()> {
        self.settings.check()?;
        if self.name.is_shard() && !self.is_shard {
            return Err(
                ErrorKind::Invalid.because("names that end in `/@` and a number are those of shards: choose another")
            );
        }
        if self.settings.shards > 1 { self.name.shard(self.settings.shards - 1).map(drop) } else { Ok(()) }
    }
}

impl Machine for CreateLog {
    type Output = Created;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Created>> {
        self.check()?;
        let (id, nodes) = match self.drawn {
            Some(drawn) => drawn,
            None => {
                let registry = ready!(cx.registry(&mut self.load))?;
                if self.chooses_mode {
                    self.settings.mode = if registry.nodes.is_empty() { Mode::Bucket } else { Mode::Quorum };
                }
                let nodes = registry.candidates().count();
                self.headroom = Headroom::new(registry.limits, &self.name, self.settings.shards);
                *self.drawn.insert((LogId(cx.rng.word().max(1)), nodes))
            }
        };
        if let Some(headroom) = &mut self.headroom {
            ready!(headroom.poll(cx))?;
            self.headroom = None;
        }
        let settings = self.settings;
        let edit = |manifest: Option<Manifest>| match manifest {
            Some(manifest) if !manifest.deleted || manifest.log_id == id => Ok(Edit::Keep(manifest)),
            Some(tombstone) if tombstone.predecessors.contains(&id) => Ok(Edit::Keep(tombstone)),
            _ if nodes < settings.nodes_needed() => Err(no_nodes(nodes, settings.write_quorum)),
            Some(tombstone) => Ok(Edit::Write(tombstone.succeed(id, settings))),
            None => Ok(Edit::Write(Manifest::new(id, settings))),
        };
        let mut manifest = ready!(self.update.poll(cx, &keys::manifest(&self.name), edit))?;
        if self.is_shard {
            manifest = LogRef { name: self.name.clone(), id }.check(Some(manifest))?;
        }
        let log = LogRef { name: self.name.clone(), id: manifest.log_id };
        Poll::Ready(Ok(Created { log, settings: manifest.settings, is_new: manifest.log_id == id }))
    }
}

#[derive(Debug)]
pub struct FindLog(LogName, Option<Call>);

impl FindLog {
    pub fn new(name: LogName) -> FindLog {
        FindLog(name, None)
    }
}

impl Machine for FindLog {
    type Output = (LogRef, LogSettings);

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Self::Output>> {
        let loaded = ready!(cx.load::<Manifest>(&mut self.1, &keys::manifest(&self.0)))?;
        Poll::Ready(match loaded.map(|loaded| loaded.document).filter(|manifest| !manifest.deleted) {
            Some(manifest) => Ok((LogRef { name: self.0.clone(), id: manifest.log_id }, manifest.settings)),
            None => Err(ErrorKind::NotFound.because("not found in this store; create it first, or see `btrlog list`")),
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Fenced {
    pub end: Lsn,
    /// Records beyond `end` may have been acknowledged.
    pub is_forced: bool,
}

/// Evicts the writer and settles the end.
#[derive(Debug)]
pub struct Fence {
    log: LogRef,
    transition: Transition,
    fenced: Option<(Fenced, Chores)>,
}

impl Fence {
    pub fn new(log: LogRef, force: bool) -> Fence {
        Fence { transition: Transition::new(log.clone(), Goal::Fence { force }), log, fenced: None }
    }
}

impl Machine for Fence {
    type Output = Fenced;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Fenced>> {
        loop {
            if let Some((fenced, chores)) = &mut self.fenced {
                return if chores.poll(cx) { Poll::Ready(Ok(*fenced)) } else { Poll::Pending };
            }
            let manifest = match ready!(self.transition.poll(cx))? {
                Outcome::Done(manifest) => manifest,
                Outcome::Lost(manifest) => self.log.check(manifest)?,
            };
            let fenced = match manifest.closed.iter().find(|it| Some(it.operation) == self.transition.operation()) {
                Some(closed) => Fenced { end: closed.ending.end, is_forced: closed.ending.forced },
                None => Fenced { end: manifest.end() - 1, is_forced: false },
            };
            self.fenced = Some((fenced, self.transition.chores()));
        }
    }
}

/// Seals the log, leaves a tombstone, and only then removes its objects.
#[derive(Debug)]
pub struct DeleteLog {
    transition: Option<Transition>,
    sweep: Tidy,
}

impl DeleteLog {
    pub fn new(log: LogRef) -> DeleteLog {
        DeleteLog { sweep: Tidy::sweep(log.name.clone()), transition: Some(Transition::new(log, Goal::Delete)) }
    }
}

impl Machine for DeleteLog {
    type Output = ();

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if let Some(transition) = &mut self.transition {
            ready!(transition.poll(cx))?;
            self.transition = None;
        }
        self.sweep.poll(cx).map_ok(drop)
    }
}
