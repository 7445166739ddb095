//! Sending one timeline's WAL to one standby. It reads only what has committed, so no standby is ahead of the log.
//!
//! It sends only PostgreSQL's whole records. The next timeline may drop a part of one, and a standby that had acted on
//! that part, as it does on a switch of segments without its padding, could not follow.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Poll;
use std::time::{Duration, Instant};

use btrlog::{ErrorKind, Record};
use bytes::{Buf, BufMut};

use super::peer::{PATIENCE, Peer, silent, violation};
use super::positions::Place;
use crate::archive::record::Run;
use crate::archive::{Archive, Catalog, Timeline, Walker};
use crate::link::Message;
use crate::{Error, Event, Observer, Position, Result, Time};

/// A multiple of any page size.
const MESSAGE_SIZE: u64 = 128 << 10;
/// Of a longer record nothing is kept. It is read again once it is whole.
const HELD_SIZE_MAX: usize = 4 << 20;
const SLICE: Duration = Duration::from_millis(100);
const KEEPALIVE_PERIOD: Duration = Duration::from_secs(5);

pub struct WalStream<'a> {
    archive: &'a Archive,
    catalog: Catalog,
    peer: &'a mut Peer,
    place: &'a Place<'a>,
    timeline: u32,
    /// It has had all that has been read.
    walker: Walker,
    /// The end of what has been read. It reaches back to `sent`, unless that was too much.
    held: Vec<u8>,
    sent: Position,
    heard_at: Instant,
    /// The standby has ended its half of the stream.
    has_enough: bool,
}

impl<'a> WalStream<'a> {
    pub fn new(
        archive: &'a Archive,
        catalog: Catalog,
        peer: &'a mut Peer,
        place: &'a Place<'a>,
        timeline: u32,
        sent: Position,
    ) -> Self {
        let walker = Walker::new(&catalog.system, sent.floor(catalog.system.segment_size));
        let (held, heard_at) = (Vec::new(), Instant::now());
        WalStream { archive, catalog, peer, place, timeline, walker, held, sent, heard_at, has_enough: false }
    }

    /// Returns the timeline that follows, if there is one, and where.
    pub fn run(mut self, stop: &AtomicBool, observe: Observer<'_>) -> Result<Option<(u32, Position)>> {
        self.peer.queue(b'W', |body| body.extend([0; 3]));
        self.peer.flush()?;
        self.send_inherited()?;
        self.follow(stop, observe)?;
        self.send()?;
        self.peer.queue(b'c', |_| ());
        while !self.has_enough {
            let message = self.peer.receive()?;
            self.hear(message)?;
        }
        Ok(self.successor())
    }

    fn successor(&self) -> Option<(u32, Position)> {
        let current = self.catalog.current();
        let mut lineage = current.history.lineage(current.id).into_iter();
        lineage.find(|span| span.timeline > self.timeline).map(|span| (span.timeline, span.range.start))
    }

    fn next(&self) -> Position {
        self.walker.position()
    }

    /// A standby begins with a whole segment, whose start may be an ancestor's.
    fn send_inherited(&mut self) -> Result<()> {
        let catalog = self.catalog.clone();
        let end = match catalog.timeline(self.timeline) {
            Some(own) => own.start,
            None => self.successor().map_or(self.next(), |(_, fork)| fork),
        };
        self.archive.read(&catalog, self.source(&catalog), self.next()..end.max(self.next()), |wal| self.push(wal))
    }

    /// The first timeline's first segment repeats the bytes of ancestors that are not kept.
    fn source<'c>(&self, catalog: &'c Catalog) -> &'c Timeline {
        catalog.timeline(self.timeline).unwrap_or(&catalog.timelines[0])
    }

    fn follow(&mut self, stop: &AtomicBool, observe: Observer<'_>) -> Result<()> {
        let Some(timeline) = self.catalog.timeline(self.timeline) else { return Ok(()) };
        let mut records = self.archive.log.follow(self.archive.locate(timeline, self.next())?..);
        let mut end = self.successor().map_or(Position::MAX, |(_, fork)| fork);
        let mut kept_alive_at = Instant::now();
        while self.next() < end && !self.has_enough {
            match records.next_timeout(SLICE) {
                Poll::Ready(Some(Ok(record))) => end = self.take(&record, end)?,
                // The scan goes on, and so the standby stays connected.
                Poll::Ready(Some(Err(error))) if error.kind() == ErrorKind::Unavailable => {
                    observe(Event::Warning(format!("{} waits: {error}", self.peer)));
                }
                Poll::Ready(Some(Err(error))) => return Err(error.into()),
                Poll::Ready(None) => return Err(self.archive.refuse(ErrorKind::NotFound, "it has been deleted")),
                Poll::Pending => {}
            }
            if !records.is_ready() {
                self.send()?;
            }
            if stop.load(Relaxed) {
                return Err(Error::of_server("57P01", "the sender is stopping"));
            }
            if kept_alive_at.elapsed() > KEEPALIVE_PERIOD {
                self.keep_alive(true)?;
                kept_alive_at = Instant::now();
            }
        }
        Ok(())
    }

    /// Returns the timeline's end, which the first record of the next one brings to light.
    fn take(&mut self, record: &Record, end: Position) -> Result<Position> {
        let run = Run::of(record)?;
        if run.timeline > self.timeline && end == Position::MAX {
            self.catalog = self.archive.catalog()?;
            // After a restore to an earlier time, that may lie before what has been sent.
            if let Some((_, fork)) = self.successor().filter(|(_, fork)| *fork <= self.next()) {
                return Ok(fork);
            }
        }
        if run.timeline != self.timeline || run.start > self.next() {
            let lack = format!("it lacks timeline {}'s WAL at {}", self.timeline, self.next());
            return Err(self.archive.refuse(ErrorKind::Corrupt, format!("{lack}: run `btrlog verify`")));
        }
        run.parts(self.next()..end).try_for_each(|part| self.push(part))?;
        Ok(end)
    }

    fn push(&mut self, wal: &[u8]) -> Result<()> {
        self.walker.feed(wal, |_, _| ())?;
        self.held.extend_from_slice(wal);
        if self.walker.boundary() > self.sent + MESSAGE_SIZE {
            self.send()?;
        }
        if self.held.len() > HELD_SIZE_MAX {
            self.held.clear();
        }
        Ok(())
    }

    /// Sends the whole records that have been read.
    fn send(&mut self) -> Result<()> {
        let (end, held_from) = (self.walker.boundary(), Position(self.next().0 - self.held.len() as u64));
        if self.sent < end {
            let mut message = Vec::new();
            if self.sent < held_from {
                let catalog = self.catalog.clone();
                let dropped = self.sent..held_from.min(end);
                self.archive.read(&catalog, self.source(&catalog), dropped, |wal| self.add(&mut message, wal))?;
            }
            let mut held = std::mem::take(&mut self.held);
            let offset = |position: Position| (position.max(held_from) - held_from) as usize;
            let part = offset(self.sent + message.len() as u64)..offset(end);
            self.add(&mut message, &held[part.clone()])?;
            self.emit(&mut message)?;
            held.drain(..part.end);
            self.held = held;
        }
        self.listen()
    }

    /// A standby takes the end of a message for the end of a record or of a page, so one ends nowhere else.
    fn add(&mut self, message: &mut Vec<u8>, mut wal: &[u8]) -> Result<()> {
        while !wal.is_empty() {
            let room = (MESSAGE_SIZE - (self.sent.0 + message.len() as u64) % MESSAGE_SIZE) as usize;
            let (part, rest) = wal.split_at(room.min(wal.len()));
            message.extend_from_slice(part);
            if part.len() == room {
                self.emit(message)?;
                self.listen()?;
            }
            wal = rest;
        }
        Ok(())
    }

    fn emit(&mut self, message: &mut Vec<u8>) -> Result<()> {
        if message.is_empty() {
            return Ok(());
        }
        let (start, end) = (self.sent, self.walker.boundary());
        self.sent = start + message.len() as u64;
        self.peer.queue(b'd', |body| {
            body.put_u8(b'w');
            [start.0, end.0, Time::now().for_postgres() as u64].into_iter().for_each(|it| body.put_u64(it));
            body.append(message);
        });
        self.peer.flush()
    }

    /// Called after each message, or both ends could wait for each other to read.
    fn listen(&mut self) -> Result<()> {
        if !self.has_enough && self.peer.listen(Duration::ZERO)? {
            self.heard_at = Instant::now();
        }
        while !self.has_enough
            && let Some(message) = self.peer.take()?
        {
            if self.hear(message)? {
                self.keep_alive(false)?;
            }
        }
        Ok(())
    }

    /// Returns whether it asks for an answer.
    fn hear(&mut self, Message { tag, mut body }: Message) -> Result<bool> {
        match (tag, body.try_get_u8()) {
            (b'd', Ok(b'r')) if body.len() >= 33 => {
                let [_written, flushed, replayed, _time] = [(); 4].map(|()| body.get_u64());
                // After a restart it asks again for the record that it was replaying. Some clients replay nothing.
                let needed = [flushed, replayed].into_iter().filter(|position| *position > 0).min();
                needed.into_iter().for_each(|position| self.place.advance(Position(position).min(self.sent)));
                return Ok(body.get_u8() == 1);
            }
            // Its `hot_standby_feedback` has no primary to go to.
            (b'd', Ok(b'h')) => {}
            (b'c', _) => self.has_enough = true,
            _ => return Err(violation("that is no message of a standby")),
        }
        Ok(false)
    }

    fn keep_alive(&mut self, wants_reply: bool) -> Result<()> {
        if self.heard_at.elapsed() > PATIENCE {
            return Err(silent());
        }
        let sent = self.sent;
        self.peer.queue(b'd', |body| {
            body.put_u8(b'k');
            body.put_u64(sent.0);
            body.put_i64(Time::now().for_postgres());
            body.put_u8(wants_reply.into());
        });
        self.peer.flush()
    }
}
