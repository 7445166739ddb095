//! Answering the commands of one standby.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use btrlog::ErrorKind;

use super::command::Command;
use super::peer::{Peer, Type, put_text, violation};
use super::positions::Positions;
use super::wal::WalStream;
use crate::archive::{Archive, Catalog};
use crate::link::Message;
use crate::{Error, Event, Observer, Position, Result};

pub struct Session<'a> {
    pub archive: &'a Archive,
    pub peer: &'a mut Peer,
    pub stop: &'a AtomicBool,
    pub observe: Observer<'a>,
    pub positions: &'a Positions,
    /// See the sender's fields.
    pub claimed: &'a AtomicU32,
    pub learned: &'a AtomicU32,
    /// The timeline that this standby was last told of.
    pub identified: u32,
}

fn unsupported(what: impl std::fmt::Display) -> Error {
    Error::of_server("0A000", format!("{what}: this only sends WAL. For a new standby, run `btrlog pg restore`"))
}

fn text<'a>(name: &'a str, value: Option<&'a str>) -> (&'a str, Type, Option<&'a str>) {
    (name, Type::Text, value)
}

impl Session<'_> {
    /// Ends only with an error, which may be that the standby has left.
    pub fn run(mut self) -> Result<()> {
        let version = format!("{}.0 (btrlog)", self.archive.catalog()?.system.major_version);
        for (name, value) in [("server_version", &*version), ("integer_datetimes", "on"), ("client_encoding", "UTF8")] {
            self.peer.queue(b'S', |body| [name, value].into_iter().for_each(|text| put_text(body, text)));
        }
        // Nothing can be cancelled, but clients expect a key for that.
        self.peer.queue(b'K', |body| body.extend([0, 0, 0, 1, 0, 0, 0, 0]));
        loop {
            self.peer.queue(b'Z', |body| body.push(b'I'));
            let Message { tag: b'Q', body } = self.peer.receive()? else { return Err(violation("that is no command")) };
            let line = String::from_utf8_lossy(body.strip_suffix(b"\0").unwrap_or(&body));
            let name = line.split([' ', ';']).next().unwrap_or_default().to_ascii_uppercase();
            let command = Command::parse(&line).ok_or_else(|| unsupported(format_args!("{name:.40} is refused")))?;
            self.answer(command)?;
            self.peer.queue_completion(&name);
        }
    }

    fn answer(&mut self, command: Command) -> Result<()> {
        let catalog = self.archive.catalog()?;

        match command {
            Command::Identify => {
                self.identified = catalog.current().id.max(self.claimed.load(Relaxed));
                let (timeline, end) = (self.identified.to_string(), self.archive.end_of(catalog.current())?.position);
                self.peer.queue_row(&[
                    text("systemid", Some(&catalog.system.id)),
                    ("timeline", Type::BigInteger, Some(&timeline)),
                    text("xlogpos", Some(&end.to_string())),
                    text("dbname", None),
                ]);
            }
            Command::Show(name) => {
                let value = match &*name {
                    "wal_segment_size" => format!("{}MB", catalog.system.segment_size >> 20),
                    "data_directory_mode" => "0700".into(),
                    _ => return Err(unsupported(format_args!("there is no setting {name:.70}"))),
                };
                self.peer.queue_row(&[text(&name, Some(&value))]);
            }
            Command::History(id) => {
                let history = catalog.history_file(id, self.identified);
                let history = history.ok_or_else(|| Error::of_server("58P01", format!("there is no timeline {id}")))?;
                let name = format!("{id:08X}.history");
                self.peer.queue_row(&[text("filename", Some(&name)), text("content", Some(&history))]);
            }
            Command::CreateSlot(name) => self.peer.queue_row(&[
                text("slot_name", Some(&name)),
                text("consistent_point", Some("0/0")),
                text("snapshot_name", None),
                text("output_plugin", None),
            ]),
            Command::DropSlot => {}
            Command::Start { start, timeline } => {
                self.learned.store(self.identified, Relaxed);
                let timeline = timeline.unwrap_or(catalog.current().id);
                self.check_start(&catalog, timeline, start)?;
                (self.observe)(Event::Sending { standby: self.peer.name.clone(), timeline, position: start });
                self.stream(catalog, timeline, start)?;
            }
        }
        Ok(())
    }

    fn check_start(&self, catalog: &Catalog, id: u32, start: Position) -> Result<()> {
        let current = catalog.current();
        let rebuild = "rewind it with pg_rewind, or make a new one with `btrlog pg restore --standby`";
        if !current.history.lineage(current.id).iter().any(|span| span.timeline == id && start <= span.range.end) {
            let problem = format!("the standby is at {start} on timeline {id}, which is not on the way to timeline");
            return Err(self.archive.refuse(ErrorKind::Conflict, format!("{problem} {}: {rebuild}", current.id)));
        }
        if id == current.id
            && start > self.archive.end_of(current)?.position
            && start > self.archive.settled_end_of(current)?
        {
            let problem = format!("the standby is at {start}, and so ahead of it: wait for the bridge, or {rebuild}");
            return Err(self.archive.refuse(ErrorKind::Conflict, problem));
        }
        if catalog.timeline(id).and_then(|timeline| catalog.pieces(timeline, start..start + 1)).is_none()
            && (id, start) < (catalog.timelines[0].id, catalog.timelines[0].start)
        {
            let problem = format!("it does not keep the WAL at {start}: make a new standby with `btrlog pg restore`");
            return Err(self.archive.refuse(ErrorKind::Trimmed, problem));
        }
        Ok(())
    }

    fn stream(&mut self, catalog: Catalog, timeline: u32, start: Position) -> Result<()> {
        let place = self.positions.enter(self.peer, timeline, start);
        let stream = WalStream::new(self.archive, catalog, self.peer, &place, timeline, start);
        if let Some((next, fork)) = stream.run(self.stop, self.observe)? {
            self.peer.queue_row(&[
                ("next_tli", Type::BigInteger, Some(&next.to_string())),
                text("next_tli_startpos", Some(&fork.to_string())),
            ]);
        }
        self.peer.queue_completion("START_STREAMING");
        Ok(())
    }
}
