//! Making segments of the tails and slots that an old manifest does not lead to.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::ops::Range;
use std::task::{Poll, ready};

use bytes::Bytes;

use super::inventory::Inventory;
use crate::archive::Writes;
use crate::format::keys::LogRef;
use crate::format::manifest::Manifest;
use crate::format::segment::{self, Header, Records};
use crate::format::slot::Position;
use crate::runtime::{Call, Context};
use crate::store::{Request, Response};
use crate::wire::Held;
use crate::{Epoch, ErrorKind, Lsn, Result};

#[derive(Debug)]
enum Source {
    /// A tail object of that epoch, and whether it is known to count.
    Tail(Epoch, bool),
    Slot(Epoch, u64),
    /// A link's records, whose LSNs were in a manifest that is lost. They are set aside, out of a tidying's reach.
    Blob,
}

#[derive(Debug)]
pub(super) struct Gather {
    log: LogRef,
    sources: VecDeque<(String, Source)>,
    call: Option<Call>,
    writes: Writes,
    /// The slots up to this one were committed, since there are records a window further on.
    proven: Option<u64>,
    /// The longest unnamed tail of the latest epoch. It counts if nothing else says where that epoch ends.
    last_tail: Option<Records>,
    /// The other tails that nothing has been seen to follow, newest first.
    passed_over: Vec<(String, Epoch, Range<Lsn>)>,
    /// The first slot of the latest epoch that is not known to be committed.
    pub position: Option<Position>,
    pub blobs_kept: u64,
}

/// Racing recoveries leave several tails. The one that counted ends where its epoch did.
fn is_followed(inventory: &Inventory, lsns: &Range<Lsn>) -> bool {
    inventory.covered.from(lsns.start).first().is_some_and(|it| it.start == lsns.end)
}

impl Gather {
    pub fn new(log: &LogRef, manifest: &Manifest, inventory: &Inventory, latest: Epoch) -> Gather {
        let is_settled = |epoch| epoch <= manifest.epoch && !manifest.is_open(epoch);
        let mut sources = VecDeque::new();
        // A later epoch's tail may be all that shows where an earlier epoch has ended.
        let mut tails = inventory.tails.clone();
        tails.sort_by_key(|&(epoch, _)| Reverse(epoch));
        for (epoch, nonce) in tails {
            let is_named = manifest.tails().any(|tail| (tail.0, tail.1) == (epoch, nonce));
            if is_named || !is_settled(epoch) {
                sources.push_back((log.tail(epoch, nonce), Source::Tail(epoch, is_named)));
            }
        }
        let position = manifest.floor.filter(|_| manifest.epoch == latest);
        let mut proven = None;
        if let Some((_, slots)) = inventory.row.as_ref().filter(|row| row.0 == latest && !is_settled(latest)) {
            let window =
                if position.is_some() { manifest.slots_in_flight() } else { manifest.settings.puts_in_flight as u64 };
            proven = slots.last().and_then(|last| last.checked_sub(window));
            let unfolded = slots.iter().filter(|&&slot| position.is_none_or(|floor| slot >= floor.slot));
            sources.extend(unfolded.map(|&slot| (log.slot(latest, slot), Source::Slot(latest, slot))));
        }
        let is_named = |key: &String| manifest.links.iter().any(|link| log.blob_of(link).as_ref() == Some(key));
        let blobs = inventory.blobs.iter().filter(|(revision, key)| *revision >= manifest.blobs_from && !is_named(key));
        sources.extend(blobs.map(|(_, key)| (key.clone(), Source::Blob)));
        let log = log.clone();
        let writes = Writes::new(&manifest.settings);
        Gather {
            log,
            sources,
            call: None,
            writes,
            proven,
            last_tail: None,
            passed_over: Vec::new(),
            position,
            blobs_kept: 0,
        }
    }

    /// `held` is what the nodes know of the log.
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        inventory: &mut Inventory,
        held: &[Held],
        latest: Epoch,
    ) -> Poll<Result<()>> {
        loop {
            ready!(self.writes.poll(cx))?;
            let Some((key, _)) = self.sources.front() else {
                // Members that have the epoch open will say where it ends.
                let is_held = held.iter().any(|it| it.assignment.open.epoch == latest && !it.is_closed());
                let is_closed = held.iter().any(|it| it.assignment.open.epoch == latest && it.is_closed());
                match self.last_tail.take().filter(|_| is_closed || !is_held) {
                    Some(records) => self.add_segment(inventory, latest, records),
                    None => match self.passed_over.iter().position(|(.., lsns)| is_followed(inventory, lsns)) {
                        Some(at) => {
                            let (key, epoch, _) = self.passed_over.remove(at);
                            self.sources.push_back((key, Source::Tail(epoch, true)));
                        }
                        None => return Poll::Ready(Ok(())),
                    },
                }
                continue;
            };
            let found = ready!(cx.store(&mut self.call, || Request::get(key.clone())))?;
            let (key, source) = self.sources.pop_front().expect("it has just been read");
            let Response::Object(object) = found else { continue };
            if matches!(source, Source::Blob) {
                let key = key.replace(&self.log.objects(), &super::kept_objects(&self.log));
                self.writes.add(Request::Create { key, body: vec![object] });
                self.blobs_kept += 1;
                continue;
            }
            let Some(records) = self.intact_records(&key, &object)? else { continue };
            let lsns = records.lsns();
            match source {
                Source::Tail(epoch, counts) => {
                    let ends_here = |it: &Held| match it.assignment.open.epoch {
                        own if own == epoch => it.is_closed() && it.commit + 1 == lsns.end,
                        other => other == epoch.next() && it.assignment.open.first == lsns.end,
                    };
                    if counts || is_followed(inventory, &lsns) || held.iter().any(ends_here) {
                        self.add_segment(inventory, epoch, records);
                    } else if epoch == latest && self.last_tail.as_ref().is_none_or(|other| other.lsns().end < lsns.end)
                    {
                        self.last_tail = Some(records);
                    } else if epoch < latest {
                        self.passed_over.push((key, epoch, lsns));
                    }
                }
                Source::Slot(epoch, slot) => {
                    let follows = slot == self.position.map_or(0, |it| it.slot) || lsns.start <= inventory.last() + 1;
                    if follows || self.proven.is_some_and(|proven| slot <= proven + 1) {
                        self.position = Some(Position { slot: slot.saturating_add(1), lsn: lsns.end });
                        self.add_segment(inventory, epoch, records);
                    }
                }
                Source::Blob => {}
            }
        }
    }

    /// `None` for a damaged object, whose records then count as lost.
    fn intact_records(&self, key: &str, object: &Bytes) -> Result<Option<Records>> {
        let lsns = Header::parse(object).map_or(Lsn(0)..Lsn(0), |header| header.lsns);
        match segment::copy(key, object, self.log.id, lsns.clone(), lsns.start) {
            Ok(records) => Ok(Some(records).filter(|_| !lsns.is_empty())),
            Err(error) if error.kind == ErrorKind::Corrupt => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn add_segment(&mut self, inventory: &mut Inventory, epoch: Epoch, records: Records) {
        let lsns = records.lsns();
        if inventory.covered.first_missing(lsns.start) < lsns.end {
            inventory.add_records(epoch, lsns, records.time());
            self.writes.add_segment(&self.log, epoch, records);
        }
    }
}
