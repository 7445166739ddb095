//! The life of a log: create, find, fence, delete.

use std::task::{Poll, ready};

use super::headroom::Headroom;
use crate::archive::Remains;
use crate::epoch::no_nodes;
use crate::format::keys::{self, LogRef};
use crate::format::manifest::Manifest;
use crate::format::name::LogName;
use crate::format::settings::{LogSettings, Mode};
use crate::rules::Rule;
use crate::runtime::{Call, Context, Edit, Machine, Update, deleted};
use crate::tidy::{Tidier, Tidy};
use crate::transition::{Goal, Outcome, Transition};
use crate::{Error, ErrorKind, Instant, LogId, Lsn, Result};

#[derive(Debug)]
pub struct Created {
    pub log: LogRef,
    pub settings: LogSettings,
    /// False if the log was there already.
    pub is_new: bool,
    /// Its shards have yet to be created, after which [`FinishLog`] makes it a log that can be found.
    pub is_unfinished: bool,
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
    /// Looks for a log of this name, or for objects that have lost their manifest.
    find: Option<FindLog>,
    headroom: Option<Headroom>,
    update: Update<Manifest>,
}

impl CreateLog {
    pub fn new(name: LogName, settings: LogSettings) -> CreateLog {
        let update = Update::default();
        CreateLog {
            find: Some(FindLog::new(name.clone())).filter(|_| Rule::CreateSparesObjects.holds()),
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

    /// Chooses mode `quorum` if the store has any node, up or down, and mode `bucket` otherwise.
    pub fn choosing_mode(self) -> CreateLog {
        CreateLog { chooses_mode: true, ..self }
    }

    /// Creates a shard of an unfinished log. `settings` are that log's.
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
        // It runs beside the reading of the registry.
        if let Some(Poll::Ready(found)) = self.find.as_mut().map(|find| find.poll(cx)) {
            self.find = None;
            found.map(drop).or_else(|error| if error.kind == ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
        }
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
        if self.find.is_some() {
            return Poll::Pending;
        }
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
        Poll::Ready(Ok(Created {
            log,
            settings: manifest.settings,
            is_new: manifest.log_id == id,
            is_unfinished: manifest.unfinished,
        }))
    }
}

/// Records that all shards of a log have been created. From then on, one that is missing is damage.
#[derive(Debug)]
pub struct FinishLog(LogRef, Update<Manifest>);

impl FinishLog {
    pub fn new(log: LogRef) -> FinishLog {
        FinishLog(log, Update::default())
    }
}

impl Machine for FinishLog {
    type Output = ();

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let edit = |manifest| match self.0.check(manifest)? {
            manifest if manifest.unfinished => Ok(Edit::Write(Manifest { unfinished: false, ..manifest })),
            manifest => Ok(Edit::Keep(manifest)),
        };
        self.1.poll(cx, &keys::manifest(&self.0.name), edit).map_ok(drop)
    }
}

/// Finds a log by its name. A name with objects that no manifest accounts for is damaged, not free.
#[derive(Debug)]
pub struct FindLog {
    name: LogName,
    call: Option<Call>,
    /// The look for objects under the name, with the tombstone if there is one.
    remains: Option<(Option<Manifest>, Remains)>,
    /// A creation whose objects have been seen. The manifest is read again, since it may have been created just now.
    stray: Option<LogId>,
    /// The log of a shard has no objects of its own.
    shard: Option<(LogName, Option<Call>)>,
}

impl FindLog {
    pub fn new(name: LogName) -> FindLog {
        FindLog { name, call: None, remains: None, stray: None, shard: None }
    }
}

impl Machine for FindLog {
    type Output = (LogRef, LogSettings);

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Self::Output>> {
        let absent = |problem| Poll::Ready(Err(ErrorKind::NotFound.because(problem)));
        loop {
            if let Some((shard, call)) = &mut self.shard {
                let found = cx.load::<Manifest>(call, &keys::manifest(shard));
                // The listing need not wait for it.
                if let Some((_, remains)) = self.remains.as_mut().filter(|_| found.is_pending()) {
                    let _ = remains.poll(cx, None)?;
                }
                // A key for one log may not reach further, and a damaged shard is reported when it is used.
                let first = ready!(found).ok().flatten().map(|it| it.document).filter(|it| !it.deleted);
                self.shard = None;
                self.stray = first.map(|first| LogRef::parent_id(first.log_id, 0));
                self.remains.take_if(|_| self.stray.is_some());
            }
            if let Some((tombstone, remains)) = &mut self.remains {
                self.stray = ready!(remains.poll(cx, tombstone.as_ref()))?.pop();
                self.remains = None;
                if self.stray.is_none() {
                    return absent("not found in this store; create it first, or see `btrlog list`");
                }
            }
            let manifest =
                ready!(cx.load::<Manifest>(&mut self.call, &keys::manifest(&self.name)))?.map(|it| it.document);
            let is_known = |id| manifest.as_ref().is_some_and(|it| it.log_id == id || it.predecessors.contains(&id));
            match (&manifest, self.stray) {
                (Some(manifest), _) if manifest.unfinished => {
                    return absent("its creation has not finished; create it again");
                }
                (Some(manifest), _) if !manifest.deleted => {
                    return Poll::Ready(Ok((
                        LogRef { name: self.name.clone(), id: manifest.log_id },
                        manifest.settings,
                    )));
                }
                (_, Some(stray)) if !is_known(stray) => return Poll::Ready(Err(orphaned(stray))),
                _ => {
                    self.shard = self
                        .name
                        .shard(0)
                        .ok()
                        .filter(|_| manifest.is_none() && !self.name.is_shard())
                        .map(|shard| (shard, None));
                    self.remains = Some((manifest, Remains::new(self.name.clone())));
                }
            }
        }
    }
}

fn orphaned(id: LogId) -> Error {
    ErrorKind::Corrupt.because(format!(
        "it has lost its manifest, but the store still has objects or shards of it, with the id {id}: rebuild it with \
         `btrlog repair`; nothing was changed"
    ))
}

/// Finds one shard of a log that is finished.
#[derive(Debug)]
pub struct FindShard(LogRef, Option<Call>);

impl FindShard {
    pub fn new(shard: LogRef) -> FindShard {
        FindShard(shard, None)
    }
}

impl Machine for FindShard {
    type Output = LogSettings;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<LogSettings>> {
        cx.manifest(&mut self.1, &self.0).map_ok(|manifest| manifest.settings)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Fenced {
    pub end: Lsn,
    /// Records beyond `end` may have been acknowledged.
    pub is_forced: bool,
}

/// Evicts the writer, settles the end, and waits out that writer's lease.
#[derive(Debug)]
pub struct Fence {
    transition: Transition,
    fenced: Option<(Fenced, Tidier)>,
    /// When the manifest's grace is over, its revision, and the change that spares the next writer the same wait.
    grace: Option<(Instant, u64, Update<Manifest>)>,
    log: LogRef,
}

impl Fence {
    pub fn new(log: LogRef, force: bool) -> Fence {
        Fence { transition: Transition::new(log.clone(), Goal::Fence { force }), fenced: None, grace: None, log }
    }

    fn poll_grace(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some((ends_at, revision, update)) = &mut self.grace else { return Poll::Ready(()) };
        ready!(cx.sleep_until(*ends_at));
        let edit = |manifest| match self.log.check(manifest)? {
            manifest if manifest.revision != *revision => Ok(Edit::Keep(manifest)),
            manifest => Ok(Edit::Write(Manifest { grace_millis: 0, ..manifest })),
        };
        // The fence stands, whether or not this succeeds.
        let _ = ready!(update.poll(cx, &keys::manifest(&self.log.name), edit));
        self.grace = None;
        Poll::Ready(())
    }
}

impl Machine for Fence {
    type Output = Fenced;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Fenced>> {
        loop {
            if let Some((fenced, tidier)) = &mut self.fenced {
                let fenced = *fenced;
                return if tidier.poll(cx) { self.poll_grace(cx).map(|()| Ok(fenced)) } else { Poll::Pending };
            }
            let manifest = match ready!(self.transition.poll(cx))? {
                Outcome::Done(manifest) => manifest,
                Outcome::Lost(manifest) => manifest.ok_or_else(deleted)?,
            };
            let fenced = match manifest.closed.iter().find(|it| Some(it.operation) == self.transition.operation()) {
                Some(closed) => Fenced { end: closed.ending.end, is_forced: closed.ending.forced },
                None => Fenced { end: manifest.end() - 1, is_forced: false },
            };
            self.fenced = Some((fenced, self.transition.tidier()));

            let ends_at = cx.now + manifest.grace();
            self.grace = (manifest.grace_millis > 0).then(|| (ends_at, manifest.revision, Update::default()));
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
