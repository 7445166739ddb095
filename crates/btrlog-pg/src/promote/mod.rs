//! Making a standby the primary, with every commit that the log has.
//!
//! The standby is fed from the log here, whatever it followed before. All that can be refused is found out before the
//! old primary is fenced.

mod originals;
mod settings;
mod standing;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use btrlog::{ErrorKind, Nonce};
use originals::Originals;
use postgres_protocol::escape::escape_literal;
use standing::Standing;

use crate::archive::{Archive, Branch, Catalog, Reservation, random_password};
use crate::send::{Route, Sender};
use crate::server::Server;
use crate::stream::{admit, check_system, slot_of};
use crate::{Error, Event, Observer, Position, Result, Source, Time, fence};

const APPLICATION: &str = "btrlog promote";
/// The standby's name at our sender.
const FED_AS: &str = "btrlog-promotion";
/// The key of an advisory lock: "btrlogpr".
const LOCK: i64 = 0x6274_726c_6f67_7072;
/// A standby of a busy primary is ahead of the log now and then, for as long as a commit takes.
const BRIDGE_PATIENCE: Duration = Duration::from_millis(500);
/// A standby that has failed to connect sleeps for seconds, unless a reload wakes it.
const WAKING_PERIOD: Duration = Duration::from_millis(200);
const POLL_PERIOD: Duration = Duration::from_millis(3);

#[derive(Debug)]
pub struct Promotion {
    pub source: Source,
    /// Where the standby can reach this process. By default, the address that it sees, with any port.
    pub listen: Option<SocketAddr>,
    /// Takes a standby that has more WAL than the log.
    pub allows_ahead: bool,
    /// Leaves the last step to the caller.
    pub only_prepares: bool,
    /// How long it waits without progress.
    pub timeout: Duration,
}

#[derive(Debug)]
pub struct Promoted {
    /// The timeline that the server is on, or will be.
    pub timeline: u32,
    /// Where that begins.
    pub position: Position,
    pub is_primary: bool,
}

struct Run<'a> {
    promotion: &'a Promotion,
    archive: &'a Archive,
    server: Server,
    stop: &'a AtomicBool,
    observe: Observer<'a>,
    /// As it was when the run got its turn. Whoever has taken the log since then keeps it.
    planned: Catalog,
    /// From here on there is no way back.
    has_fenced: bool,
}

/// Our sender, and its password.
type Feed<'a> = (&'a Sender, &'a str);

impl Promotion {
    pub fn run(&self, archive: &Archive, stop: &AtomicBool, observe: Observer<'_>) -> Result<Promoted> {
        let planned = archive.catalog()?;
        let server = Server::connect_to_database(&self.source, APPLICATION)?;
        let mut run = Run { promotion: self, archive, server, stop, observe, planned, has_fenced: false };
        let outcome = run.promote();
        run.server.relay_warnings(observe);
        outcome.map_err(|error| match error.kind {
            // Another has won, and a further run would replace that.
            ErrorKind::Fenced => error,
            kind if run.has_fenced => Error::new(kind, format!("{error}. The old primary is fenced, so promote again")),
            _ => error,
        })
    }
}

impl Run<'_> {
    fn refuse(&self, kind: ErrorKind, problem: impl std::fmt::Display) -> Error {
        Error::new(kind, problem).about(&self.server.host)
    }

    fn promote(&mut self) -> Result<Promoted> {
        if !self.server.value::<bool>("current_setting('is_superuser')::bool")? {
            return Err(self.refuse(ErrorKind::Unauthorized, "a promotion changes its settings: log in as a superuser"));
        }
        // Two runs would each reserve a timeline, and the server might take the one that has lost.
        self.wait("another `btrlog pg promote` is at work on it", |run| {
            Ok((run.server.value(&format!("pg_try_advisory_lock({LOCK})"))?, Position(0)))
        })?;
        let originals = Originals::read(&mut self.server, FED_AS)?;
        self.planned = self.archive.catalog()?;
        self.has_fenced = self.own_reservation()?.is_some();
        if self.ask_if_recovering()? {
            self.check_role(&slot_of(&self.planned)).and_then(|()| self.judge()).inspect_err(|_| {
                if originals.were_left_aside {
                    _ = originals.put_back(&mut self.server, originals.conninfo());
                }
            })?;
            let prepared = self.feed(|run, feed| {
                let timeline = run.take_over(feed, &originals)?;
                if run.promotion.only_prepares { Ok(timeline) } else { run.open().map(|()| None) }
            });
            let prepared = prepared.inspect_err(|error| {
                if error.kind == ErrorKind::Fenced {
                    _ = settings::unpin_timeline(&mut self.server);
                }
                _ = originals.put_back(&mut self.server, originals.conninfo());
            })?;
            if let Some(timeline) = prepared {
                // Detached, it cannot go back to the old primary before it is promoted.
                originals.put_back(&mut self.server, Some(""))?;
                let position = self.server.value("pg_last_wal_replay_lsn()")?;
                return Ok(Promoted { timeline, position, is_primary: false });
            }
        }
        self.finish(&originals)
    }

    fn ask_if_recovering(&mut self) -> Result<bool> {
        self.server.value("pg_is_in_recovery()")
    }

    fn own_reservation(&mut self) -> Result<Option<Reservation>> {
        let id = settings::read(&mut self.server, settings::RESERVATION)?;
        Ok(self.planned.reservation.clone().filter(|reservation| reservation.id.to_string() == id))
    }

    /// Refuses a server that would end its recovery by itself, too early, or that no bridge could stream.
    fn check_role(&mut self, slot: &str) -> Result<()> {
        let targets = "SELECT name FROM pg_settings WHERE setting <> '' AND name IN ('recovery_target', \
                       'recovery_target_lsn', 'recovery_target_name', 'recovery_target_time', 'recovery_target_xid')";
        let target: String = self.server.value(&format!("{targets} LIMIT 1"))?;
        // The file goes just before recovery ends.
        if !self.has_fenced && self.server.value("(pg_stat_file('standby.signal', true)).size IS NULL")? {
            return Err(self.refuse(ErrorKind::Conflict, "it is recovering, but is no standby: check --source"));
        }
        if !target.is_empty() {
            return Err(
                self.refuse(ErrorKind::Conflict, format!("it would stop at its {target}: clear that, and restart it"))
            );
        }
        let others = format!("SELECT count(*) FROM pg_replication_slots WHERE slot_name <> {}", escape_literal(slot));
        if self.server.value(&format!("({others}) >= current_setting('max_replication_slots')::int"))? {
            return Err(
                self.refuse(ErrorKind::Conflict, "it has no slot left for a bridge: raise max_replication_slots")
            );
        }
        Ok(())
    }

    fn judge(&mut self) -> Result<()> {
        let standing = self.standing()?;
        standing.compare(self.archive, &mut self.server)
    }

    /// Refuses a standby that is ahead, while that can still be done without harm.
    fn standing(&mut self) -> Result<Standing> {
        let standing = Standing::of(self.archive, &mut self.server, false)?;
        if self.promotion.allows_ahead || self.has_fenced || !standing.is_ahead() {
            return Ok(standing);
        }
        let (current, position) = (standing.catalog.current(), standing.identity.position);
        let began = Instant::now();
        while standing.identity.timeline == current.id && began.elapsed() < BRIDGE_PATIENCE {
            if self.archive.settled_end_of(current)? >= position {
                return Ok(standing);
            }
            thread::sleep(10 * POLL_PERIOD);
        }
        let problem = format!(
            "the standby is ahead of it: at {position} on timeline {}, where the log ends at {} on timeline {}. No \
             commit beyond the log was acknowledged. To keep them all the same, add --allow-ahead. To drop them, \
             promote a standby that `btrlog pg send` feeds, or run `btrlog pg restore`. Nothing was fenced",
            standing.identity.timeline, standing.end, current.id,
        );
        Err(self.archive.refuse(ErrorKind::Conflict, problem))
    }

    /// Runs a sender during `work`.
    fn feed<T>(&mut self, work: impl FnOnce(&mut Self, Feed<'_>) -> Result<T>) -> Result<T> {
        let password = random_password()?;
        let address = self.promotion.listen.map_or_else(|| self.server.own_address().map(|ip| (ip, 0).into()), Ok)?;
        let sender = Sender::listen(address, &password, None)?;
        let (archive, is_done, last_warning) = (self.archive, AtomicBool::new(false), Mutex::new(None));
        // Some are to be expected, such as that the standby is ahead. They matter only if it does not catch up.
        let note = |event| {
            if let Event::Warning(_) = event {
                *last_warning.lock().unwrap_or_else(PoisonError::into_inner) = Some(event);
            }
        };
        let outcome = thread::scope(|scope| {
            let builder = thread::Builder::new().name("pg-send".into());
            builder.spawn_scoped(scope, || sender.run(archive, &is_done, &note)).map_err(Error::no_thread)?;
            let outcome = work(self, (&sender, &password));
            is_done.store(true, Relaxed);
            outcome
        });
        let last_warning = last_warning.into_inner().unwrap_or_else(PoisonError::into_inner);
        outcome.inspect_err(|error| last_warning.into_iter().filter(|_| error.is_transient()).for_each(self.observe))
    }

    fn conninfo(&self, (sender, password): Feed<'_>) -> Result<String> {
        let address = sender.address();
        let ip = if address.ip().is_unspecified() { self.server.own_address()? } else { address.ip() };
        // A new name makes the standby connect again, and ask which timelines there are.
        let name = format!("{FED_AS}-{}", sender.timeline_claimed.load(Relaxed));
        Ok(Route { host: ip.to_string(), port: address.port(), name, password: password.into() }.conninfo())
    }

    /// Leaves a standby that has all of the log, and will pick the timeline that this returns. `None` if it turns out
    /// to have been promoted already.
    fn take_over(&mut self, feed: Feed<'_>, originals: &Originals) -> Result<Option<u32>> {
        let conninfo = self.conninfo(feed)?;
        originals.set_aside(&mut self.server, &conninfo)?;
        // The old primary may have sent it more meanwhile.
        let goal = self.standing()?.goal;
        self.catch_up(feed.0, goal)?;
        if !self.ask_if_recovering()? {
            return Ok(None);
        }
        let before = self.standing()?;
        if !self.has_fenced {
            before.check_sequel(self.archive, &mut self.server)?;
        }
        let reservation = self.fence(before.identity.timeline)?;

        let standing = Standing::of(self.archive, &mut self.server, true)?;
        self.make_slot(&standing).map_err(|error| error.about(&self.server.host))?;
        let Standing { catalog, identity, goal, .. } = standing;
        if reservation.branch.is_none() {
            let branch = Branch { parent: catalog.current().id, fork: goal, fenced_at: Time::now() };
            fence::record_branch(self.archive, &reservation, branch)?;
        }
        // The server takes the first timeline that it has no history for.
        let newest = catalog.current().id.max(identity.timeline);
        if reservation.timeline - 1 > newest {
            // After --prepare, nobody would take it back.
            if !self.promotion.only_prepares {
                settings::pin_timeline(&mut self.server, newest)?;
            }
            feed.0.timeline_claimed.store(reservation.timeline - 1, Relaxed);
            let conninfo = self.conninfo(feed)?;
            settings::apply(&mut self.server, &[(settings::CONNINFO, &conninfo)])?;
        }
        self.catch_up(feed.0, goal)?;
        Ok(Some(reservation.timeline))
    }

    /// Its first checkpoint as a primary would remove WAL that the bridge has yet to stream.
    fn make_slot(&mut self, standing: &Standing) -> Result<()> {
        let (slot, (timeline, start)) = (slot_of(&standing.catalog), standing.sequel());
        self.server.reserve(&slot)?;
        match self.server.slot_position(&slot)? > Some(start) {
            true => self.server.move_slot(&slot, timeline, start),
            false => Ok(()),
        }
    }

    fn fence(&mut self, own_timeline: u32) -> Result<Reservation> {
        let own = self.own_reservation()?;
        // Once that is recorded, the server may have been promoted, and the log may be its own bridge's.
        if let Some(own) = own.clone().filter(|own| own.branch.is_some()) {
            return Ok(own);
        }
        let id = own.map_or_else(Nonce::random, |own| Ok(own.id))?;
        settings::protect(&mut self.server, &self.planned.standby_names, self.archive.log.name())?;
        settings::apply(&mut self.server, &[(settings::RESERVATION, &id.to_string())])?;
        let reservation = fence::fence(self.archive, &self.planned, id, None, own_timeline)?;
        self.has_fenced = true;
        Ok(reservation)
    }

    /// Returns once the standby has been connected to `sender` and has replayed up to `goal`, or is no standby any more.
    fn catch_up(&mut self, sender: &Sender, goal: Position) -> Result<()> {
        let problem = format!(
            "it does not replay the log up to {goal}. See its own log, and check that it can reach this process at \
             {}: run this on its machine, or give --listen",
            sender.address()
        );
        let mut woken_at = Instant::now();
        self.wait(&problem, |run| {
            let replayed: Position = run.server.value("pg_last_wal_replay_lsn()")?;
            let has_connected = sender.was_reached.load(Relaxed)
                && sender.timeline_learned.load(Relaxed) >= sender.timeline_claimed.load(Relaxed);
            if woken_at.elapsed() > WAKING_PERIOD && run.server.value("NOT EXISTS (TABLE pg_stat_wal_receiver)")? {
                settings::reload(&mut run.server)?;
                woken_at = Instant::now();
            }
            Ok((has_connected && replayed >= goal || !run.ask_if_recovering()?, replayed))
        })
    }

    fn open(&mut self) -> Result<()> {
        if self.ask_if_recovering()? {
            self.server.query("SELECT pg_promote(false)")?;
        }
        self.wait("it does not end its recovery: see its log", |run| {
            Ok((!run.ask_if_recovering()?, run.server.value("pg_last_wal_replay_lsn()")?))
        })
    }

    /// For a server that is a primary now, whether by this run, by an earlier one, or by none.
    fn finish(&mut self, originals: &Originals) -> Result<Promoted> {
        let (identity, catalog) = (self.server.identify()?, self.archive.catalog()?);
        check_system(self.archive, &catalog, &identity)?;
        if !self.has_fenced
            && (identity.timeline != catalog.current().id || admit(self.archive, &mut self.server)?.is_none())
        {
            let advice = "start `btrlog pg stream` on it, which fences the old one if this one lacks no commit";
            return Err(self.refuse(ErrorKind::Conflict, format!("something else has promoted it: {advice}")));
        }
        let is_fed = settings::read(&mut self.server, settings::CONNINFO)?.contains(FED_AS);
        if self.has_fenced || is_fed || originals.were_left_aside {
            settings::unpin_timeline(&mut self.server)?;
            originals.put_back(&mut self.server, None)?;
        }
        let own = identity.history.lineage(identity.timeline).pop().expect("a lineage ends in its own timeline");
        Ok(Promoted { timeline: identity.timeline, position: own.range.start, is_primary: true })
    }

    /// `look` says whether the wait is over, and gives a position that counts as progress when it moves.
    fn wait(&mut self, problem: &str, mut look: impl FnMut(&mut Self) -> Result<(bool, Position)>) -> Result<()> {
        let (mut reached, mut moved_at) = (Position(0), Instant::now());
        loop {
            let (false, position) = look(self)? else { return Ok(()) };
            if self.stop.load(Relaxed) {
                return Err(Error::new(ErrorKind::Other, "it was interrupted"));
            } else if position != reached {
                reached = position;
                moved_at = Instant::now();
            } else if moved_at.elapsed() > self.promotion.timeout {
                return Err(self.refuse(ErrorKind::Unavailable, problem));
            }
            thread::sleep(POLL_PERIOD);
        }
    }
}
