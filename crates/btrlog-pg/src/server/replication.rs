//! The commands of a replication session.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::str::FromStr;
use std::time::Duration;

use btrlog::ErrorKind;
use bytes::{Buf, BufMut, Bytes};
use postgres_protocol::message::frontend;

use super::Source;
use super::login::log_in;
use super::source::{Host, Role};
use super::wire::{Wire, broken, malformed, text};
use crate::archive::System;
use crate::error::state;
use crate::history::History;
use crate::link::Message;
use crate::{Error, Event, Observer, Position, Result, Time};

const VERSION_MIN: u32 = 15;
const ROWS_MAX: usize = 10_000;
/// A backup begins with a checkpoint, during which the server is silent.
pub(super) const CHECKPOINT_PATIENCE: Duration = Duration::from_secs(3600);
const BACKUP_PATIENCE: Duration = Duration::from_secs(600);

/// A replication connection.
#[derive(Debug)]
pub struct Server {
    pub(super) wire: Wire,
    pub host: Host,
    pub is_standby: bool,
}

#[derive(Clone, Debug)]
pub struct Identity {
    pub system: System,
    pub timeline: u32,
    pub history: History,
    /// It has flushed all before this.
    pub position: Position,
    pub cluster_name: String,
    /// Its `synchronous_standby_names`.
    pub standby_names: String,
}

#[derive(Debug)]
pub enum Streamed {
    Wal {
        start: Position,
        /// How far the server's WAL reaches.
        server_end: Position,
        bytes: Bytes,
    },
    Keepalive {
        wants_reply: bool,
    },
    /// The timeline has been sent whole.
    End,
}

#[derive(Debug)]
pub enum BackupPart {
    /// The next tar file begins, with its tablespace's OID and path.
    Tar(Option<(u32, String)>),
    Bytes(Bytes),
    /// The server's `backup_manifest` begins.
    Manifest,
    /// With the timeline of that position.
    End(u32, Position),
}

/// A null is an empty text.
pub type Row = Vec<String>;

pub(super) fn cell<T: FromStr>(rows: &[Row], column: usize) -> Result<T> {
    rows.first().and_then(|row| row.get(column)?.parse().ok()).ok_or(()).map_err(malformed)
}

fn row(mut body: Bytes) -> Result<Row> {
    let cell = |body: &mut Bytes| {
        let size = body.try_get_i32().ok().map(|size| size.max(0) as usize).filter(|size| *size <= body.len())?;
        Some(String::from_utf8_lossy(&body.split_to(size)).into_owned())
    };
    let count = body.try_get_u16().map_err(malformed)?;
    (0..count).map(|_| cell(&mut body)).collect::<Option<_>>().ok_or(()).map_err(malformed)
}

fn streamed(Message { tag, mut body }: Message) -> Result<Streamed> {
    match (tag, body.first()) {
        (b'd', Some(b'w')) if body.len() >= 25 => {
            let [start, end] = [1, 9].map(|offset| Position::new(body.slice(offset..).get_u64()));
            let (start, server_end) = start.zip(end).ok_or(()).map_err(malformed)?;
            Ok(Streamed::Wal { start, server_end, bytes: body.split_off(25) })
        }
        (b'd', Some(b'k')) => Ok(Streamed::Keepalive { wants_reply: body.last() == Some(&1) }),
        (b'c', _) => Ok(Streamed::End),
        (b'C', _) => Err(Error::new(ErrorKind::Unavailable, "it has shut down")),
        _ => Err(malformed(())),
    }
}

impl Server {
    /// Connects to the first host that has the source's role, and that `accept` does not refuse.
    pub fn connect<T>(
        source: &Source,
        application: &str,
        settings: &str,
        observe: Observer<'_>,
        accept: impl Fn(&mut Server) -> Result<T>,
    ) -> Result<(Server, T)> {
        let mut failure: Option<Error> = None;
        let prefers_standby = matches!(source.role, Role::Standby | Role::PreferStandby);
        let (mut hosts, mut second_best) = (source.hosts.iter(), VecDeque::new());
        let candidates = std::iter::from_fn(|| {
            for host in hosts.by_ref() {
                match Server::connect_to(source, host, application, settings) {
                    Ok(server) if server.is_standby != prefers_standby => second_best.push_back(server),
                    connected => return Some(connected),
                }
            }
            second_best.pop_front().map(Ok)
        });
        for connected in candidates {
            let judged = connected.and_then(|mut server| {
                let verdict = accept(&mut server);
                server.relay_warnings(observe);
                verdict.map(|verdict| (server, verdict))
            });
            match judged {
                Ok(accepted) => return Ok(accepted),
                // That a host is down says least about the cause, so any other host's error is preferred.
                Err(error) if error.is_transient() && !error.has_state(state::STARTING) => {
                    _ = failure.get_or_insert(error)
                }
                Err(error) => failure = Some(error),
            }
        }
        Err(failure.expect("a source has a host"))
    }

    pub fn connect_to(source: &Source, host: &Host, application: &str, settings: &str) -> Result<Server> {
        let connected = log_in(source, host, application, settings, None).and_then(|wire| Server::with(wire, host));
        connected.and_then(|server| server.check_role(source.role)).map_err(|error| error.about(host))
    }

    pub(super) fn with(mut wire: Wire, host: &Host) -> Result<Server> {
        wire.patience = wire.patience.max(Duration::from_secs(30));
        let mut server = Server { wire, host: host.clone(), is_standby: false };
        match server.major_version()? {
            VERSION_MIN.. => Ok(server),
            version => Err(Error::invalid(format!("it is of version {version}: upgrade it to {VERSION_MIN} or later"))),
        }
    }

    fn check_role(mut self, role: Role) -> Result<Server> {
        self.is_standby = self.show("in_hot_standby")? != "off";
        match (role, self.is_standby) {
            (Role::Primary, true) => {
                Err(Error::of_server(state::STARTING, "it is a standby: promote it, or connect to the primary"))
            }
            (Role::Standby, false) => Err(Error::new(
                ErrorKind::Unavailable,
                "it is no standby, which target_session_attrs demands: name one",
            )),
            _ => Ok(self),
        }
    }

    /// Reads up to the message `last`.
    pub(super) fn rows(&mut self, last: u8) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        loop {
            match self.wire.receive()? {
                Message { tag, .. } if tag == last => return Ok(rows),
                Message { tag: b'D', body } if rows.len() < ROWS_MAX => rows.push(row(body)?),
                Message { tag: b'T' | b'C' | b'c' | b'd', .. } => {}
                _ => return Err(malformed(())),
            }
        }
    }

    pub(super) fn command(&mut self, command: &str, last: u8) -> Result<Vec<Row>> {
        self.wire.send(|buffer| frontend::query(command, buffer))?;
        self.rows(last)
    }

    pub fn show(&mut self, setting: &str) -> Result<String> {
        cell(&self.command(&format!("SHOW {setting}"), b'Z')?, 0)
    }

    /// For a setting that is not PostgreSQL's own, and so exists only if it is set.
    pub fn show_custom(&mut self, setting: &str) -> Result<Option<String>> {
        match self.show(setting) {
            Err(error) if error.has_state(state::NO_SUCH_SETTING) => self.rows(b'Z').map(|_| None),
            outcome => outcome.map(Some),
        }
    }

    fn major_version(&mut self) -> Result<u32> {
        Ok(self.show("server_version_num")?.parse::<u32>().map_err(malformed)? / 10_000)
    }

    pub fn identify(&mut self) -> Result<Identity> {
        self.ask_identity().map_err(|error| error.about(&self.host))
    }

    fn ask_identity(&mut self) -> Result<Identity> {
        let rows = self.command("IDENTIFY_SYSTEM", b'Z')?;
        let (id, timeline, position): (u64, u32, _) = (cell(&rows, 0)?, cell(&rows, 1)?, cell(&rows, 2)?);
        let size = self.show("wal_segment_size")?.replace("1GB", "1024MB");
        let system = System {
            id: id.to_string(),
            major_version: self.major_version()?,
            segment_size: u64::from(size.trim_end_matches("MB").parse::<u16>().map_err(malformed)?) << 20,
            page_size: self.show("wal_block_size")?.parse().map_err(malformed)?,
        };
        let history = match timeline {
            1 => History::default(),
            _ => {
                let text: String = cell(&self.command(&format!("TIMELINE_HISTORY {timeline}"), b'Z')?, 1)?;
                text.try_into().map_err(malformed)?
            }
        };
        let cluster_name = self.show("cluster_name")?;
        let standby_names = self.show("synchronous_standby_names")?;
        match system.is_supported() && history.fits(timeline) {
            true => Ok(Identity { system, timeline, history, position, cluster_name, standby_names }),
            false => Err(malformed(())),
        }
    }

    /// Whether the slot exists, and from where it keeps WAL. `slot` needs no quoting.
    fn read_slot(&mut self, slot: &str) -> Result<(bool, Option<Position>)> {
        let rows = self.command(&format!("READ_REPLICATION_SLOT \"{slot}\""), b'Z')?;
        let (kind, restart): (String, String) = (cell(&rows, 0)?, cell(&rows, 1)?);
        Ok((!kind.is_empty(), (!restart.is_empty()).then(|| cell(&rows, 1)).transpose()?))
    }

    pub fn slot_position(&mut self, slot: &str) -> Result<Option<Position>> {
        self.read_slot(slot).map(|(_, position)| position).map_err(|error| error.about(&self.host))
    }

    /// Makes the slot keep WAL from now on, unless it does so already. Returns whether it has made one.
    pub fn reserve(&mut self, slot: &str) -> Result<bool> {
        let (exists, None) = self.read_slot(slot)? else { return Ok(false) };
        if exists {
            self.drop_slot(slot)?;
        }
        self.command(&format!("CREATE_REPLICATION_SLOT \"{slot}\" PHYSICAL (RESERVE_WAL)"), b'Z').map(|_| true)
    }

    pub fn drop_slot(&mut self, slot: &str) -> Result<()> {
        self.command(&format!("DROP_REPLICATION_SLOT \"{slot}\""), b'Z').map(drop)
    }

    pub fn start_streaming(&mut self, slot: &str, timeline: u32, start: Position) -> Result<()> {
        match self.command(&format!("START_REPLICATION SLOT \"{slot}\" PHYSICAL {start} TIMELINE {timeline}"), b'W') {
            // The WAL may still be there, although the slot has stopped keeping it.
            Err(error) if error.has_state(state::SLOT_INVALID) => {
                self.rows(b'Z')?;
                self.drop_slot(slot)?;
                Err(Error::new(ErrorKind::Unavailable, format!("{error}: making a new slot")))
            }
            outcome => outcome.map(drop),
        }
    }

    /// Reads once from the connection, if anything comes within `wait`.
    pub fn listen(&mut self, wait: Duration) -> Result<bool> {
        self.wire.fill(wait)
    }

    /// The next message of the stream that `listen` has read.
    pub fn next_streamed(&mut self) -> Result<Option<Streamed>> {
        self.wire.take()?.map(streamed).transpose()
    }

    /// Lets the server acknowledge every commit up to `durable`.
    pub fn report(&mut self, durable: Position, wants_reply: bool) -> Result<()> {
        let mut status = Vec::with_capacity(34);
        status.put_u8(b'r');
        // Written, flushed and applied. With `remote_write`, the first is a promise too.
        // Without the last, the server would show a `replay_lag` that only grows.
        (0..3).for_each(|_| status.put_u64(durable.0));
        status.put_i64(Time::now().for_postgres());
        status.put_u8(wants_reply.into());
        self.wire.send(|buffer| frontend::CopyData::new(&status[..]).map(|message| message.write(buffer)))
    }

    fn stop_streaming(&mut self) -> Result<()> {
        self.wire.send(|buffer| {
            frontend::copy_done(buffer);
            Ok(())
        })?;
        match self.rows(b'Z') {
            // The server has run on beyond the WAL that was wanted, so this error takes nothing from the sample.
            Err(error) if error.has_state(state::WAL_REMOVED) => self.rows(b'Z').map(drop),
            outcome => outcome.map(drop),
        }
    }

    /// Moves the slot, also backwards. The log must have all before `position`.
    pub fn move_slot(&mut self, slot: &str, timeline: u32, position: Position) -> Result<()> {
        self.start_streaming(slot, timeline, position)?;
        self.report(position, false)?;
        self.stop_streaming()
    }

    /// Some WAL that the server has flushed. This acknowledges nothing. `None` if it has been removed.
    pub fn sample(&mut self, timeline: u32, Range { start, end }: Range<Position>) -> Result<Option<Vec<u8>>> {
        self.command(&format!("START_REPLICATION PHYSICAL {start} TIMELINE {timeline}"), b'W')?;
        let mut sample = Vec::new();
        while start + (sample.len() as u64) < end {
            match self.wire.receive().and_then(streamed) {
                Ok(Streamed::Wal { start: at, bytes, .. }) if at == start + sample.len() as u64 => {
                    sample.extend_from_slice(&bytes);
                    // The server drops a silent reader, and on a slow link its keepalives come too late behind the WAL.
                    self.report(Position(0), false)?;
                }
                Ok(Streamed::Keepalive { .. }) => {}
                Ok(_) => return Err(broken(io::Error::other("its timeline has changed"))),
                Err(error) if error.has_state(state::WAL_REMOVED) => return self.rows(b'Z').map(|_| None),
                Err(error) => return Err(error),
            }
        }
        sample.truncate((end - start) as usize);
        self.stop_streaming().map(|()| Some(sample))
    }

    /// Returns the backup's first timeline and its start. `rate_max` is in KiB a second.
    pub fn start_backup(&mut self, is_checkpoint_fast: bool, rate_max: Option<u32>) -> Result<(u32, Position)> {
        // A spread checkpoint that is under way must end before the backup's own begins.
        let spread = if is_checkpoint_fast { Duration::ZERO } else { 2 * self.checkpoint_timeout()? };
        self.wire.patience = CHECKPOINT_PATIENCE + spread;
        let pace = if is_checkpoint_fast { "fast" } else { "spread" };
        let limit = rate_max.map(|rate| format!(", MAX_RATE {rate}")).unwrap_or_default();
        let options = format!("LABEL 'btrlog', CHECKPOINT '{pace}', WAIT false, MANIFEST 'yes'{limit}");
        let rows = self.command(&format!("BASE_BACKUP ({options})"), b'H')?;
        self.wire.patience = BACKUP_PATIENCE;
        Ok((cell(&rows, 1)?, cell(&rows, 0)?))
    }

    fn checkpoint_timeout(&mut self) -> Result<Duration> {
        let text = self.show("checkpoint_timeout")?;
        let mut units = [("s", 1), ("min", 60), ("h", 3600), ("d", 86_400)].into_iter();
        let seconds =
            units.find_map(|(unit, size)| Some(u64::from(text.strip_suffix(unit)?.parse::<u32>().ok()?) * size));
        seconds.map(Duration::from_secs).ok_or(()).map_err(malformed)
    }

    pub fn next_backup_part(&mut self) -> Result<BackupPart> {
        loop {
            let Message { tag, mut body } = self.wire.receive()?;
            match (tag, body.try_get_u8()) {
                (b'd', Ok(b'd')) => return Ok(BackupPart::Bytes(body)),
                (b'd', Ok(b'n')) => {
                    let name = text(&mut body)?;
                    let path = text(&mut body)?;
                    let oid = (name != "base.tar").then(|| name.trim_end_matches(".tar").parse().map_err(malformed));
                    return Ok(BackupPart::Tar(oid.transpose()?.map(|oid| (oid, path))));
                }
                (b'd', Ok(b'm')) => return Ok(BackupPart::Manifest),
                (b'd', Ok(b'p')) => {}
                // A page with a wrong checksum is reported only after this.
                (b'c', _) => {
                    return self.rows(b'Z').and_then(|rows| Ok(BackupPart::End(cell(&rows, 1)?, cell(&rows, 0)?)));
                }
                _ => return Err(malformed(())),
            }
        }
    }

    /// Passes on what the server has warned of since the last call.
    pub fn relay_warnings(&mut self, observe: Observer<'_>) {
        for warning in self.wire.take_warnings() {
            observe(Event::Warning(format!("{}: {warning}", self.host)));
        }
    }
}
