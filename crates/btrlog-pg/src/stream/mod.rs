//! The bridge: a synchronous standby that keeps WAL in a log.

mod admit;
mod advice;
mod chores;
mod pump;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use admit::{Plan, admit};
pub use admit::{check_system, sample_range};
use advice::{always_waits_for, is_same_list};
use btrlog::ErrorKind;
use btrlog::blocking::Writer;
use chores::Chores;
use pump::Pump;

use crate::archive::{Archive, Catalog, Timeline};
use crate::error::state;
use crate::history::Span;
use crate::server::{Identity, Server};
use crate::{Error, Event, Observer, Position, Result, Source, Time};

/// A bridge that freezes keeps its slot from the next one for this long. The server's default is a minute.
const SESSION_SETTINGS: &str = "-c wal_sender_timeout=10s";
const PAUSE_MIN: Duration = Duration::from_millis(20);
const PAUSE_MAX: Duration = Duration::from_millis(500);
const NAME_SIZE_MAX: usize = 63;

#[derive(Debug)]
pub struct Bridge {
    source: Source,
    application: String,
    slot: String,
    /// How long it tries to stream for the first time. After that it tries for ever.
    timeout: Duration,
}

/// The log, for as long as it is this bridge's.
struct Lease {
    writer: Arc<Writer>,
    /// The server's timeline, so that an older primary's bridge can never take the log back.
    term: u32,
    chores: Chores,
}

struct Run<'a> {
    bridge: &'a Bridge,
    archive: &'a Archive,
    stop: &'a AtomicBool,
    observe: Observer<'a>,
    lease: Option<Lease>,
    /// How often streaming has begun.
    sessions: u64,
    advice: BTreeSet<String>,
}

impl Bridge {
    pub fn new(source: Source, application: &str, slot: Option<&str>, timeout: Duration) -> Result<Bridge> {
        let is_name =
            |name: &str, allows: fn(u8) -> bool| (1..=NAME_SIZE_MAX).contains(&name.len()) && name.bytes().all(allows);
        if !is_name(application, |byte| byte.is_ascii_graphic() && !b"*\"'\\".contains(&byte)) {
            let rule = "1 to 63 ASCII characters, with no space, quote, backslash or *";
            return Err(Error::invalid(format!("the application name must have {rule}")));
        }
        let derived = application.to_ascii_lowercase().replace(|it: char| !it.is_ascii_alphanumeric(), "_");
        let slot = slot.map_or(derived, Into::into);
        if !is_name(&slot, |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_')) {
            return Err(Error::invalid("the slot's name must have 1 to 63 lower-case letters, digits or underscores"));
        }
        Ok(Bridge { source, application: application.into(), slot, timeout })
    }

    /// Streams until `stop` is set, and then closes the log.
    pub fn run(&self, archive: &Archive, stop: &AtomicBool, observe: Observer<'_>) -> Result<()> {
        let mut run = Run { bridge: self, archive, stop, observe, lease: None, sessions: 0, advice: BTreeSet::new() };
        let outcome = run.retry();
        let Some(lease) = run.lease else { return outcome };
        outcome.and_then(|()| Ok(lease.writer.close()?)).map_err(|error| match error.kind {
            ErrorKind::Fenced => archive.refuse(
                ErrorKind::Fenced,
                "a restore or another bridge has taken it over. After a restore, stop this server: it gets no more commits",
            ),
            _ => error,
        })
    }
}

impl Lease {
    fn may_hold(&self) -> bool {
        self.writer.confirm().map_err(Error::from).err().is_none_or(|error| error.is_transient())
    }
}

impl Run<'_> {
    fn retry(&mut self) -> Result<()> {
        let (mut began, mut pause, mut last_said) = (Instant::now(), PAUSE_MIN, String::new());
        while !self.stop.load(Relaxed) {
            let sessions = self.sessions;
            let Err(error) = self.session() else { continue };
            self.lease.iter().try_for_each(|lease| lease.chores.check())?;
            if self.sessions > sessions {
                (pause, last_said) = (PAUSE_MIN, String::new());
            }
            // Recovery takes as long as it takes.
            if error.has_state(state::STARTING) {
                began = Instant::now();
            }
            // Commits hang while there is no bridge, so one that has worked outlasts a changed password too.
            let goes_on = match self.sessions {
                0 => error.is_transient() && began.elapsed() < self.bridge.timeout,
                // While the log is this bridge's, what has been replaced is only the server that has answered.
                _ if error.kind == ErrorKind::Fenced => self.lease.as_ref().is_some_and(Lease::may_hold),
                _ => !matches!(error.kind, ErrorKind::Conflict | ErrorKind::Corrupt),
            };
            if !goes_on {
                return Err(error);
            }
            if error.message != last_said {
                (self.observe)(Event::Warning(format!("{error}; trying again")));
                last_said = error.message;
            }
            std::thread::sleep(pause);
            pause = PAUSE_MAX.min(2 * pause);
        }
        Ok(())
    }

    /// Streams one timeline on one connection.
    fn session(&mut self) -> Result<()> {
        let Bridge { source, application, slot, .. } = self.bridge;
        // What the last session left in flight decides where this one starts.
        self.lease.iter().try_for_each(|lease| lease.writer.sync(lease.writer.next_lsn() - 1))?;
        // A server that does not belong here must not evict the bridge of one that does.
        let (mut server, identity) = Server::connect(source, application, SESSION_SETTINGS, |it| self.examine(it))?;
        let plan = self.take_log(&mut server, &identity)?;
        let Plan { catalog, identity, span, start } = &plan;
        self.advise(&mut server, catalog)?;
        let lease = self.lease.as_ref().expect("the log has been taken");
        let host = server.host.clone();
        server.start_streaming(slot, span.timeline, *start).map_err(|error| error.about(&host))?;
        self.sessions += 1;
        (self.observe)(Event::Streaming { timeline: span.timeline, position: *start });
        let pump = Pump::new(&mut server, lease, &identity.system, span.timeline, *start..span.range.end);
        pump.run(self.stop, self.observe).map_err(|error| match error.has_state(state::WAL_REMOVED) {
            true => admit::gap(self.archive, *start),
            false => error,
        })
    }

    fn examine(&self, server: &mut Server) -> Result<Identity> {
        let Some(Plan { catalog, identity, .. }) = admit(self.archive, server)? else { return server.identify() };
        let (names, own) = (&identity.standby_names, &self.bridge.application);
        match self.lease.is_none() && is_same_list(names, &catalog.standby_names) && !always_waits_for(own, names) {
            true => {
                Err(Error::invalid(format!("the server waits for {names}, not for {own}: check --application-name")))
            }
            false => Ok(identity),
        }
    }

    fn take_log(&mut self, server: &mut Server, identity: &Identity) -> Result<Plan> {
        let (archive, host) = (self.archive, server.host.clone());
        server.reserve(&self.bridge.slot).map_err(|error| error.about(&host))?;
        if self.lease.as_ref().is_none_or(|lease| lease.term != identity.timeline) {
            self.lease.iter().try_for_each(|lease| lease.writer.confirm())?;
            let writer = Arc::new(archive.log.take_over_in_term(identity.timeline.into())?);
            self.lease = Some(Lease { chores: Chores::start(archive, &writer)?, writer, term: identity.timeline });
        }
        let lease = self.lease.as_ref().expect("it has just been set");
        let standby_names = match always_waits_for(&self.bridge.application, &identity.standby_names) {
            true => identity.standby_names.clone(),
            false => format!("\"{}\"", self.bridge.application),
        };
        loop {
            // Only now has the log's end stopped moving.
            let plan = admit(archive, server)?;
            // Were the log another's by now, the end that this has seen would not be this writer's.
            lease.writer.confirm()?;
            let next_lsn = lease.writer.next_lsn();
            match plan {
                None => found(archive, server.identify()?, &standby_names, next_lsn)?,
                Some(plan) if next_lsn < plan.catalog.current().first_lsn => {
                    return Err(admit::gap(archive, plan.start));
                }
                Some(plan) if plan.catalog.standby_names != standby_names => {
                    archive.update(|catalog| {
                        catalog.standby_names.clone_from(&standby_names);
                        Ok(())
                    })?;
                }
                Some(plan) if plan.span.timeline == plan.catalog.current().id => return Ok(plan),
                Some(plan) => add_timeline(archive, &plan, next_lsn)?,
            }
        }
    }

    fn advise(&mut self, server: &mut Server, catalog: &Catalog) -> Result<()> {
        let mut advice = advice::of(&self.bridge.application, |setting| server.show(setting))?;
        if !catalog.backups.iter().any(|backup| catalog.leads_to(backup, catalog.current())) {
            advice.insert("the log has no base backup, so nothing can be restored yet: run `btrlog pg backup`".into());
        }
        advice.difference(&self.advice).for_each(|line| (self.observe)(Event::Warning(line.clone())));
        self.advice = advice;
        Ok(())
    }
}

fn timeline(identity: &Identity, id: u32, start: Position, first_lsn: btrlog::Lsn) -> Timeline {
    Timeline { id, history: identity.history.of_ancestor(id), start, end: None, first_lsn, started_at: Time::now() }
}

/// `identity` is from after the slot was made, so the slot keeps its segment.
fn found(archive: &Archive, identity: Identity, standby_names: &str, next_lsn: btrlog::Lsn) -> Result<()> {
    let start = identity.position.floor(identity.system.segment_size);
    let timelines = vec![timeline(&identity, identity.timeline, start, next_lsn)];
    let (system, standby_names) = (identity.system, standby_names.into());
    archive.found(&Catalog {
        revision: 0,
        system,
        standby_names,
        timelines,
        backups: Vec::new(),
        kept_from: None,
        reservation: None,
    })
}

/// Stores a timeline's history, which must come before any of its WAL is acknowledged.
fn add_timeline(archive: &Archive, plan: &Plan, next_lsn: btrlog::Lsn) -> Result<()> {
    let (known, Span { timeline: id, range }) = (plan.catalog.current(), &plan.span);
    let end = archive.end_of(known)?.position;
    let add = |catalog: &mut Catalog| {
        // Otherwise a bridge or a restore has come between, and the server is judged again.
        if catalog.current().id == known.id && catalog.reservation == plan.catalog.reservation {
            catalog.timelines.last_mut().expect("a catalog has a timeline").end = Some(end);
            catalog.timelines.push(timeline(&plan.identity, *id, range.start, next_lsn));
            catalog.reservation.take_if(|reservation| reservation.timeline <= *id);
        }
        Ok(())
    };
    archive.update(add).map(drop)
}
