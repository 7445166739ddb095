//! What must hold, judged only by what users and the store see.
//!
//! - An LSN has one value for ever, whoever acknowledges, reads or archives it.
//! - That value is what its epoch's writer appended there, and nobody sees it before it is committed.
//! - An epoch never ends below a record that was seen, and nothing beyond its end is seen later.
//! - Commit points, objects, epochs, scans and trims end where a batch does, and time never falls.
//! - The store has every untrimmed record of every closed epoch and of every folded slot or link, at every moment.
//!
//! Only a forced close may break the first and third, and only beyond the end that it records.

mod chain;
mod slots;
mod times;

use std::collections::BTreeMap;

use btrlog_proto::format::content::Content;
use btrlog_proto::format::document::Document;
use btrlog_proto::format::keys::{self, LogRef, ObjectKey};
use btrlog_proto::format::manifest::{Ending, Manifest};
use btrlog_proto::format::name::LogName;
use btrlog_proto::format::record::{Marks, Record, Stamp};
use btrlog_proto::format::segment;
use btrlog_proto::store::{Request, Response};
use btrlog_proto::{Epoch, LogId, Lsn, Nonce, RangeSet};
use bytes::Bytes;
use slots::Row;
pub(crate) use times::Found;
use times::Times;

use crate::{Store, WriterId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    Safety,
    /// The faults had healed, and something still did not finish.
    Progress,
    /// An assertion of the product's own.
    Panic,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
}

impl Failure {
    /// Unwinds without the panic hook's noise.
    pub(crate) fn raise(kind: FailureKind, message: String) -> ! {
        std::panic::resume_unwind(Box::new(Failure { kind, message }))
    }

    /// Runs `body`, and returns what went wrong in it.
    pub fn catch<T>(body: impl FnOnce() -> T) -> Result<T, Failure> {
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).map_err(|panic| {
            match panic.downcast::<Failure>() {
                Ok(failure) => *failure,
                Err(panic) => {
                    let text =
                        panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
                    Failure { kind: FailureKind::Panic, message: text.unwrap_or("a panic").into() }
                }
            }
        })
    }
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            $crate::Failure::raise($crate::FailureKind::Safety, format!($($message)+));
        }
    };
}
pub(crate) use ensure;

const SEAL: usize = btrlog_proto::format::slot::SEAL_SIZE as usize;

/// Stands for a record as its application gave it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Value {
    size: usize,
    checksum: u32,
    has_previous: bool,
    has_next: bool,
}

impl Value {
    pub fn of(content: Content<'_>, Marks { has_previous, has_next, .. }: Marks) -> Value {
        let checksum = crc32c::crc32c_append(crc32c::crc32c(content.headers), content.data);
        Value { size: content.data.len(), checksum, has_previous, has_next }
    }
}

pub(crate) fn value(record: Record<'_>) -> Value {
    Value::of(record.content(), record.marks())
}

#[derive(Debug, Default)]
struct EpochHistory {
    first: Lsn,
    writer: Option<WriterId>,
    /// The highest LSN that its writer has acknowledged.
    commit: Lsn,
    ending: Option<Ending>,
    /// In mode `bucket`.
    row: Option<Row>,
}

impl EpochHistory {
    /// The last record that may be shown while the epoch is open.
    fn committed(&self) -> Lsn {
        self.row.as_ref().map_or(self.commit, Row::commit)
    }
}

#[derive(Debug, Default)]
pub(crate) struct History {
    epochs: BTreeMap<Epoch, EpochHistory>,
    pub values: BTreeMap<Lsn, Value>,
    /// A chain's, by their first LSNs.
    links: BTreeMap<Lsn, Nonce>,
    is_chain: bool,
    times: Times,
    pub trim_lsn: Lsn,
    pub is_deleted: bool,
    pub was_forced: bool,
}

impl History {
    /// The last record that anyone has seen committed.
    pub fn last(&self) -> Lsn {
        self.values.keys().next_back().copied().unwrap_or_default()
    }

    pub fn is_closed(&self, epoch: Epoch) -> bool {
        self.epochs.get(&epoch).is_some_and(|own| own.ending.is_some())
    }

    pub fn changed_mode_at(&self, epoch: Epoch) -> bool {
        let mut modes = self.epochs.range(..=epoch).rev().map(|(_, history)| history.row.is_some());
        modes.next().zip(modes.next()).is_some_and(|(new, old)| new != old)
    }

    /// Whether another writer has had an epoch after this one.
    pub fn has_successor(&self, writer: WriterId, epoch: Epoch) -> bool {
        self.epochs.iter().any(|(&later, it)| later > epoch && it.writer.is_some_and(|other| other != writer))
    }

    /// Returns false for a record that a forced close has given up.
    fn observe(&mut self, what: &str, epoch: Epoch, lsn: Lsn, value: Value) -> bool {
        if self.is_chain {
            ensure!(self.values.get(&lsn) == Some(&value), "LSN {lsn} was {what} as no link had it");
            return true;
        }
        if let Some(Ending { end, forced, .. }) = self.epochs[&epoch].ending.filter(|ending| ending.end < lsn) {
            ensure!(forced, "LSN {lsn} was {what} in epoch {epoch}, which ended at {end}");
            return false;
        }
        ensure!(*self.values.entry(lsn).or_insert(value) == value, "LSN {lsn} was {what} with a second value");
        true
    }
}

#[derive(Debug, Default)]
pub(crate) struct Checker {
    pub logs: BTreeMap<LogId, History>,
    /// By key.
    pub manifests: BTreeMap<String, (LogName, Option<Manifest>)>,
    appended: BTreeMap<(Lsn, WriterId), Value>,
    submitted: BTreeMap<Value, chain::Fate>,
    /// Scripts that damage the store on purpose turn this off.
    pub trusts_store: bool,
    /// The store has gone back, which makes nonsense of the history here.
    pub is_off: bool,
    /// A node has been on the copy of the store, so that it may contradict the real one.
    pub has_stray_node: bool,
}

impl Checker {
    pub fn watch(&mut self, name: &LogName) {
        self.manifests.entry(keys::manifest(name)).or_insert((name.clone(), None));
    }

    pub fn appended(&mut self, writer: WriterId, lsn: Lsn, value: Value) {
        ensure!(self.appended.insert((lsn, writer), value).is_none(), "a writer gave out LSN {lsn} twice");
    }

    /// Whether this writer's record is followed by another of its batch.
    pub fn splits_batch(&self, writer: WriterId, last: Lsn) -> bool {
        self.appended.get(&(last, writer)).is_some_and(|value| value.has_next)
    }

    pub fn writes_in(&mut self, writer: WriterId, log: LogId, epoch: Epoch) {
        let history = self.logs.entry(log).or_default();
        let is_own = history.epochs.get_mut(&epoch).is_some_and(|own| *own.writer.get_or_insert(writer) == writer);
        ensure!(is_own || history.is_chain, "a writer uses epoch {epoch}, which is not its own");
    }

    pub fn acknowledged(&mut self, writer: WriterId, log: LogId, epoch: Epoch, lsn: Lsn) {
        let history = self.logs.entry(log).or_default();
        let value = self.appended.get(&(lsn, writer));
        ensure!(value.is_some(), "LSN {lsn} was acknowledged to a writer that never appended it");
        history.observe("acknowledged", epoch, lsn, value.copied().unwrap_or_default());
        let own = history.epochs.entry(epoch).or_default();
        own.commit = lsn;
        ensure!(lsn <= own.committed(), "LSN {lsn} was acknowledged beyond the slots that the store has in a row");
    }

    /// `what` is "read" or "archived".
    pub fn seen(&mut self, what: &str, log: LogId, epoch: Epoch, lsn: Lsn, record: Record<'_>) {
        let history = self.logs.entry(log).or_default();
        let value = value(record);
        if !history.is_chain {
            let own = history.epochs.entry(epoch).or_default();
            let appended = own.writer.and_then(|writer| self.appended.get(&(lsn, writer)));
            ensure!(
                lsn >= own.first && appended == Some(&value),
                "LSN {lsn} was {what} as nobody appended it in epoch {epoch}"
            );
            ensure!(
                lsn <= own.committed() || own.ending.is_some(),
                "LSN {lsn} was {what} before it was committed in epoch {epoch}"
            );
        }
        if history.observe(what, epoch, lsn, value) {
            history.times.observe(lsn, record.content().time);
        }
    }

    /// After the store has applied `request`.
    pub fn stored(&mut self, store: &Store, request: &Request, response: &Response) {
        match (request, response) {
            _ if self.is_off => {}
            (Request::Swap { key, body, .. }, Response::Swapped(_)) if self.manifests.contains_key(key) => {
                let manifest = Manifest::decode(key, body).expect("a manifest that was just encoded");
                if manifest.is_chain() {
                    self.linked(store, &LogRef { name: self.manifests[key].0.clone(), id: manifest.log_id }, &manifest);
                }
                self.swapped(key, manifest);
                self.check_coverage(store, key);
            }
            (Request::Create { key, .. }, Response::Created) => self.created(key, &store.objects[key]),
            (Request::Create { key, body }, _) if self.trusts_store => {
                // A seal competes with records for a slot.
                let is_slot =
                    key.contains("/slot/") && [store.objects[key].len(), request.upload_size()].contains(&SEAL);
                let (first, second) = (&store.objects[key], body.concat().into());
                ensure!(
                    is_slot || *first == second || has_same_records(first, &second),
                    "{key} was written with different records"
                );
            }
            (Request::Delete { key }, _) => self.check_coverage(store, &manifest_key(key)),
            _ => {}
        }
    }

    fn swapped(&mut self, key: &str, manifest: Manifest) {
        let history = self.logs.entry(manifest.log_id).or_default();
        for closed in &manifest.closed {
            let (epoch, end) = (closed.epoch, closed.ending.end);
            let own = history.epochs.entry(epoch).or_default();
            let last = own.writer.filter(|_| end >= own.first).and_then(|writer| self.appended.get(&(end, writer)));
            ensure!(last.is_none_or(|last| !last.has_next), "epoch {epoch} ended at LSN {end}, within a batch");
            match own.ending.replace(closed.ending) {
                Some(before) => ensure!(before.end == end, "epoch {epoch} ended at {} and then at {end}", before.end),
                None if closed.ending.forced => {
                    history.was_forced = true;
                    history.values.split_off(&(end + 1));
                    history.times.forget_from(end + 1);
                }
                None => ensure!(history.last() <= end, "epoch {epoch} ended at {end}, and lost LSN {}", history.last()),
            }
        }
        let mut committed = history.last().max(manifest.end() - 1);
        if let Some(open) = &manifest.open {
            let own = history.epochs.entry(open.epoch).or_default();
            own.first = open.first;
            own.row = own.row.take().or(manifest.floor.map(Row::new));
            committed = committed.max(own.committed());
        }
        if manifest.deleted {
            // A tombstone has no entries, but its epoch ended all the same.
            let ending = Ending { end: manifest.next_lsn - 1, tail: None, forced: false };
            history.epochs.entry(manifest.epoch).or_default().ending.get_or_insert(ending);
        }
        let trim_lsn = manifest.trim_lsn;
        let hold = manifest.holds.values().min().copied().unwrap_or(Lsn::MAX);
        ensure!((history.trim_lsn..=hold.min(committed + 1)).contains(&trim_lsn), "a trim went to LSN {trim_lsn}");
        let splits_batch = history.values.get(&(trim_lsn - 1)).is_some_and(|last| last.has_next);
        ensure!(!splits_batch, "a trim went to LSN {trim_lsn}, within a batch");
        history.trim_lsn = trim_lsn;
        history.is_deleted = manifest.deleted;
        self.manifests.entry(key.into()).and_modify(|entry| entry.1 = Some(manifest));
    }

    fn created(&mut self, key: &str, object: &Bytes) {
        let folder = manifest_key(key).replace("/manifest", "/");
        let (log, segment) = match keys::parse(&folder, key) {
            Some((log, ObjectKey::Segment(segment))) => (log, segment),
            Some((log, ObjectKey::Slot(epoch, slot))) => {
                let own = self.logs.get_mut(&log).and_then(|history| history.epochs.get_mut(&epoch));
                let row = own.and_then(|own| own.row.as_mut());
                ensure!(row.is_some(), "{key} belongs to no epoch in mode bucket");
                return row.into_iter().for_each(|row| row.created(key, object, Stamp { log, epoch }, slot));
            }
            _ => return,
        };
        let batches = segment::decode(key, object, log, segment.lsns.clone());
        ensure!(batches.is_ok(), "{key} was written with a bad header");
        for mut batch in batches.into_iter().flatten() {
            let epoch = batch.epoch();
            while let Some(record) = batch.next_record().transpose() {
                ensure!(record.is_ok(), "{key} was written with a bad record");
                for (lsn, record) in record.into_iter() {
                    self.seen("archived", log, epoch, lsn, record);
                    if lsn + 1 == segment.lsns.end {
                        ensure!(!record.marks().has_next, "{key} ends within a batch");
                        ensure!(record.content().time == segment.time, "{key} does not have its last record's time");
                    }
                }
            }
        }
    }

    fn check_coverage(&self, store: &Store, key: &str) {
        let Some((name, Some(manifest))) = self.manifests.get(key).filter(|_| self.trusts_store) else { return };
        let log = LogRef { name: name.clone(), id: manifest.log_id };
        let folder = keys::folder(name);
        let mut covered = RangeSet::default();
        for (key, _) in Store::below(&store.objects, &log.segments(), None) {
            if let Some((_, ObjectKey::Segment(segment))) = keys::parse(&folder, key) {
                covered.insert(manifest.clip(&segment));
            }
        }
        for (_, _, lsns) in
            manifest.tails().filter(|(epoch, nonce, _)| store.objects.contains_key(&log.tail(*epoch, *nonce)))
        {
            covered.insert(lsns);
        }
        let missing = covered.first_missing(manifest.trim_lsn);
        ensure!(manifest.deleted || missing > manifest.archived(), "LSN {missing} is not in the store's segments");
        for key in manifest.links.iter().filter_map(|link| log.blob_of(link)) {
            ensure!(store.objects.contains_key(&key), "{key} has a link, but is not in the store");
        }
    }
}

/// Uploaders may pack one range in different ways.
fn has_same_records(first: &Bytes, second: &Bytes) -> bool {
    let records = |object: &Bytes| {
        let header = segment::Header::parse(object)?;
        segment::copy("an object", object, header.log, header.lsns.clone(), header.lsns.start).ok()
    };
    records(first).zip(records(second)).is_some_and(|(first, second)| first.is_same(&second))
}

fn manifest_key(object_key: &str) -> String {
    let name = object_key.split_once(keys::LOG_MARKER).map_or("", |(name, _)| name);
    format!("{name}{}/manifest", keys::LOG_MARKER)
}
