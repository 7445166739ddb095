//! The bridge: a synchronous standby that keeps WAL in a log.

mod admit;
mod advice;
mod claim;
mod compare;
mod forwarder;
mod guard;
mod retries;
mod stale_slot;
mod status;
mod store_worker;
mod watch;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use admit::Plan;
pub use admit::{admit, check_origin, check_system};
pub use advice::{Review, waits_only_for};
use advice::{always_waits_for, parse_list};
use btrlog::ErrorKind;
use btrlog::blocking::Writer;
pub use claim::{LOG_SETTING, check_not_passed};
pub use compare::compare_wal;
use forwarder::Forwarder;
use guard::Guard;
use retries::Retries;
pub use status::Status;
use store_worker::StoreWorker;
use watch::SettingsWatch;

use crate::archive::{Archive, Catalog, Timeline};
use crate::error::state;
use crate::history::Span;
use crate::server::{Identity, Server};
use crate::{Error, Event, Observer, Position, Result, Source, Time};

/// A bridge that freezes keeps its slot from the next one for this long. The server's default is a minute.
const SESSION_SETTINGS: &str = "-c wal_sender_timeout=10s";
const NAME_SIZE_MAX: usize = 63;
/// How often a bridge that stands by looks for a slot that is left over.
const STALE_SLOT_PERIOD: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Bridge {
    source: Arc<Source>,
    application: String,
    slot: String,
    /// How long it tries to stream for the first time. After that it tries for ever.
    timeout: Duration,
    /// Go on although commits do not wait for it. Otherwise it bears that for `timeout`.
    pub is_asynchronous: bool,
    /// Go on although the server has been committing to another log.
    pub takes_slot: bool,
    pub status: Arc<Status>,
}

/// The log, for as long as it is this bridge's.
struct OwnedLog {
    writer: Arc<Writer>,
    /// The server's timeline, so that an older primary's bridge can never take the log back.
    term: u32,
    store_worker: StoreWorker,
}

struct Run<'a> {
    bridge: &'a Bridge,
    archive: &'a Archive,
    stop: &'a AtomicBool,
    observe: Observer<'a>,
    owned: Option<OwnedLog>,

    guard: Guard<'a>,
}

/// The name under which the log's last bridge was a standby.
pub fn name_of_bridge(catalog: &Catalog) -> String {
    parse_list(&catalog.standby_names).1[0].into()
}

/// The slot of the log's last bridge.
pub fn slot_of(catalog: &Catalog) -> String {
    default_slot(&catalog.slot.clone().unwrap_or_else(|| name_of_bridge(catalog)))
}

fn default_slot(application: &str) -> String {
    application.to_ascii_lowercase().replace(|it: char| !it.is_ascii_alphanumeric(), "_")
}

impl Bridge {
    pub fn new(source: Source, application: &str, slot: Option<&str>, timeout: Duration) -> Result<Bridge> {
        let is_name =
            |name: &str, allows: fn(u8) -> bool| (1..=NAME_SIZE_MAX).contains(&name.len()) && name.bytes().all(allows);
        if !is_name(application, |byte| byte.is_ascii_graphic() && !b"*\"'\\".contains(&byte)) {
            let rule = "1 to 63 ASCII characters, with no space, quote, backslash or *";
            return Err(Error::invalid(format!("the application name must have {rule}")));
        }
        let slot = slot.map_or_else(|| default_slot(application), Into::into);
        if !is_name(&slot, |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_')) {
            return Err(Error::invalid("the slot's name must have 1 to 63 lower-case letters, digits or underscores"));
        }
        let source = Arc::new(source);
        let application = application.into();
        let status = Arc::new(Status::new());
        Ok(Bridge { source, application, slot, timeout, is_asynchronous: false, takes_slot: false, status })
    }

    /// Waits for a server that may be given a new log. Returns false if `stop` came first.
    pub fn await_unclaimed(&self, stop: &AtomicBool, observe: Observer<'_>) -> Result<bool> {
        let mut retries = Retries::new(observe);
        let check = |server: &mut Server| if self.takes_slot { Ok(()) } else { claim::check_unclaimed(server, self) };
        while !stop.load(Relaxed) {
            match Server::connect(&self.source, &self.application, "", observe, check) {
                Err(error) if retries.allows(&error, self.timeout) => retries.wait(error),
                outcome => return outcome.map(|_| true),
            }
        }
        Ok(false)
    }

    /// Streams until `stop` is set, and then closes the log.
    pub fn run(&self, archive: &Archive, stop: &AtomicBool, observe: Observer<'_>) -> Result<()> {
        let guard = Guard::new((!self.is_asynchronous).then_some(self.timeout), &self.status, observe);
        let mut run = Run { bridge: self, archive, stop, observe, owned: None, guard };
        let outcome = run.retry();
        let Some(owned) = run.owned else { return outcome };
        let closed = outcome.and_then(|()| Ok(owned.writer.close()?));
        closed.and_then(|()| run.guard.verdict.map_or(Ok(()), Err)).map_err(|error| match error.kind {
            ErrorKind::Fenced => archive.refuse(
                ErrorKind::Fenced,
                "a restore, a promotion or another bridge has taken it over. Unless it was a bridge, stop this server: \
                 it gets no more commits",
            ),
            _ => error,
        })
    }
}

impl OwnedLog {
    fn may_hold(&self) -> bool {
        self.writer.confirm().map_err(Error::from).err().is_none_or(|error| error.is_transient())
    }
}

impl Run<'_> {
    fn sessions(&self) -> u64 {
        self.bridge.status.sessions.load(Relaxed)
    }

    fn retry(&mut self) -> Result<()> {
        let Bridge { source, slot, status, .. } = self.bridge;
        let mut retries = Retries::new(self.observe);
        let mut looked_at: Option<Instant> = None;
        while !self.stop.load(Relaxed) && self.guard.verdict.is_none() {
            let sessions = self.sessions();
            let Err(error) = self.session() else { continue };
            self.owned.iter().try_for_each(|owned| owned.store_worker.check())?;
            status.is_standing_by.store(error.has_state(state::STARTING), Relaxed);
            if error.has_state(state::STARTING) && looked_at.is_none_or(|at| at.elapsed() > STALE_SLOT_PERIOD) {
                // A failure is tried again in the next round.
                _ = stale_slot::drop_stale_slots(self.archive, source, slot, self.observe);
                looked_at = Some(Instant::now());
            }
            if self.sessions() > sessions {
                retries = Retries::new(self.observe);
            }
            // Commits hang while there is no bridge, so one that has worked outlasts a changed password too.
            let goes_on = match self.sessions() {
                0 => retries.allows(&error, self.bridge.timeout),
                // While the log is this bridge's, what has been replaced is only the server that has answered.
                _ if error.kind == ErrorKind::Fenced => self.owned.as_ref().is_some_and(OwnedLog::may_hold),
                _ => !matches!(error.kind, ErrorKind::Conflict | ErrorKind::Corrupt),
            };
            if !goes_on {
                return Err(error);
            }
            retries.wait(error);
        }
        Ok(())
    }

    /// Streams one timeline on one connection.
    fn session(&mut self) -> Result<()> {
        let Bridge { source, application, .. } = self.bridge;
        // What the last session left in flight decides where this one starts.
        self.owned.iter().try_for_each(|owned| owned.writer.sync(owned.writer.next_lsn() - 1))?;
        // A server that does not belong here must not evict the bridge of one that does.
        let (mut server, (term, plan)) =
            Server::connect(source, application, SESSION_SETTINGS, self.observe, |it| self.examine(it))?;
        let outcome = self.take_log(&mut server, term, plan).and_then(|plan| self.stream(&mut server, &plan));
        server.relay_warnings(self.observe);
        outcome
    }

    fn stream(&mut self, server: &mut Server, Plan { catalog, identity, span, start }: &Plan) -> Result<()> {
        let Bridge { source, application, slot, status, .. } = self.bridge;
        let owned = self.owned.as_ref().expect("the log has been taken");
        let host = server.host.clone();
        if !self.guard.judge(Ok(Review::of(server, application)?)) {
            return Ok(());
        }
        let watch = SettingsWatch::start(source, server, application)?;
        server.start_streaming(slot, span.timeline, *start).map_err(|error| error.about(&host))?;
        if self.sessions() == 0 && catalog.newest_backup().is_none() {
            let warning = "the log has no base backup, so nothing can be restored yet: run `btrlog pg backup`";
            (self.observe)(Event::Warning(warning.into()));
        }
        status.sessions.fetch_add(1, Relaxed);
        status.timeline.store(span.timeline, Relaxed);
        status.note_backups(catalog);
        status.is_standing_by.store(false, Relaxed);
        status.is_streaming.store(true, Relaxed);
        (self.observe)(Event::Streaming { timeline: span.timeline, position: *start });

        let forwarder = Forwarder::new(server, owned, &identity.system, span.timeline, *start..span.range.end);
        let goes_on = || !self.stop.load(Relaxed) && watch.news().is_none_or(|review| self.guard.judge(review));

        let outcome = forwarder.run(goes_on, self.observe);
        status.is_streaming.store(false, Relaxed);
        status.set_waiting(None);
        outcome
            .map_err(|error| if error.has_state(state::WAL_REMOVED) { admit::gap(self.archive, *start) } else { error })
    }

    /// Returns the server's timeline, and a plan if the log has had it before.
    fn examine(&self, server: &mut Server) -> Result<(u32, Option<Plan>)> {
        let Bridge { application: own, slot, takes_slot, .. } = self.bridge;
        let is_first = self.sessions() == 0;
        let Some(plan) = admit(self.archive, server)? else {
            // With a term, a bridge has passed this check, and may have made the slot before it was cut short.
            if !takes_slot && self.archive.log.info()?.term == 0 {
                claim::check_unclaimed(server, self.bridge)?;
            }
            return Ok((server.identify()?.timeline, None));
        };
        let names = &plan.identity.standby_names;
        let waits_for_last = parse_list(&plan.catalog.standby_names).1.iter().any(|it| always_waits_for(it, names));
        if is_first && waits_for_last && !always_waits_for(own, names) {
            return Err(Error::invalid(format!(
                "the server waits for {names}, not for {own}: check --application-name"
            )));
        }
        if is_first && !takes_slot {
            claim::check_not_passed(self.archive, server, slot, &plan)?;
        }
        Ok((plan.identity.timeline, Some(plan)))
    }

    fn take_log(&mut self, server: &mut Server, term: u32, first_plan: Option<Plan>) -> Result<Plan> {
        let archive = self.archive;
        let host = server.host.clone();
        let slot = &self.bridge.slot;
        let reserve = |server: &mut Server| server.reserve(slot).map_err(|error| error.about(&host));
        // A new slot starts at the last checkpoint. Left ahead of the log, it would pass for another log's.
        let align = |server: &mut Server, plan: &Plan| {
            server.move_slot(slot, plan.span.timeline, plan.start).map_err(|error| error.about(&host))
        };
        // A bridge that can get no slot must evict no other.
        if let Some(plan) = &first_plan
            && reserve(server)?
        {
            align(server, plan)?;
        }
        if self.owned.as_ref().is_none_or(|owned| owned.term != term) {
            self.owned.iter().try_for_each(|owned| owned.writer.confirm())?;
            let writer = Arc::new(archive.log.take_over_in_term(term.into())?);
            self.owned = Some(OwnedLog {
                store_worker: StoreWorker::start(archive, &writer, &self.bridge.status)?,
                writer,
                term,
            });
        }
        let owned = self.owned.as_ref().expect("it has just been set");
        let is_new_slot = first_plan.is_none() && reserve(server)?;
        // The server's other standbys cannot be counted on to follow a restored one.
        let standby_names = format!("\"{}\"", self.bridge.application);
        let own_slot = Some(slot.clone()).filter(|slot| *slot != default_slot(&self.bridge.application));
        loop {
            // Only now has the log's end stopped moving.
            let plan = admit(archive, server)?;
            // Were the log another's by now, the end that this has seen would not be this writer's.
            owned.writer.confirm()?;
            let next_lsn = owned.writer.next_lsn();
            match plan {
                None => create_catalog(archive, server.identify()?, &standby_names, next_lsn)?,
                Some(plan) if next_lsn < plan.catalog.current().first_lsn => {
                    return Err(admit::gap(archive, plan.start));
                }
                Some(plan) if plan.catalog.standby_names != standby_names || plan.catalog.slot != own_slot => {
                    archive.update(|catalog| {
                        catalog.standby_names.clone_from(&standby_names);
                        catalog.slot.clone_from(&own_slot);
                        Ok(())
                    })?;
                }
                Some(plan) if plan.span.timeline == plan.catalog.current().id => {
                    archive.keep_hold(&plan.catalog)?;
                    return if is_new_slot { align(server, &plan).map(|()| plan) } else { Ok(plan) };
                }
                Some(plan) => add_timeline(archive, &plan, next_lsn)?,
            }
        }
    }
}

fn timeline(identity: &Identity, id: u32, start: Position, first_lsn: btrlog::Lsn) -> Timeline {
    let history = identity.history.of_ancestor(id);
    Timeline { id, history, start, end: None, first_lsn, started_at: Time::now(), fenced_at: None }
}

/// `identity` is from after the slot was made, so the slot keeps its segment.
fn create_catalog(archive: &Archive, identity: Identity, standby_names: &str, next_lsn: btrlog::Lsn) -> Result<()> {
    let start = identity.position.floor(identity.system.segment_size);
    let timelines = vec![timeline(&identity, identity.timeline, start, next_lsn)];
    let system = identity.system;
    let standby_names = standby_names.into();
    // A sender or a restore may have only the right to read.
    archive.standby_password()?;
    archive.create_catalog(&Catalog {
        revision: 0,
        system,
        standby_names,
        slot: None,
        timelines,
        backups: Vec::new(),
        kept_from: None,
        reservation: None,
        pins: Vec::new(),
        trusted_from: 0,
    })
}

/// Stores a timeline's history, which must come before any of its WAL is acknowledged.
fn add_timeline(archive: &Archive, plan: &Plan, next_lsn: btrlog::Lsn) -> Result<()> {
    let known = plan.catalog.current();
    let Span { timeline: id, range } = &plan.span;
    let end = archive.end_of(known)?.position;
    let add = |catalog: &mut Catalog| {
        // Otherwise a bridge or a restore has come between, and the server is judged again.
        if catalog.current().id == known.id && catalog.reservation == plan.catalog.reservation {
            catalog.timelines.last_mut().expect("a catalog has a timeline").end = Some(end);
            let reservation = catalog.reservation.take_if(|reservation| reservation.timeline <= *id);
            let fenced_at = reservation.and_then(|it| it.branch).map(|it| it.fenced_at);
            catalog.timelines.push(Timeline { fenced_at, ..timeline(&plan.identity, *id, range.start, next_lsn) });
        }
        Ok(())
    };
    archive.update(add).map(drop)
}
