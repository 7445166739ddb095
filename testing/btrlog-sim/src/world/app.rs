//! What applications do in a world, and the reporting of their results to the checker.

use std::collections::BTreeMap;
use std::task::Poll;
use std::time::Duration;

use btrlog_proto::admin::{CreateLog, Seek, Trim};
use btrlog_proto::client::Client;
use btrlog_proto::format::keys::{self, LogRef};
use btrlog_proto::format::manifest::Manifest;
use btrlog_proto::format::name::LogName;
use btrlog_proto::format::settings::LogSettings;
use btrlog_proto::reader::{Extension, Reader, Selection};
use btrlog_proto::runtime::{Handle, Machine};
use btrlog_proto::writer::Writer;
use btrlog_proto::{Epoch, Error, ErrorKind, Lsn, Result, Time};

use crate::checker::{Found, Value, ensure};
use crate::dice::Dice;
use crate::{Failure, FailureKind, Process, World, WriterId};
use btrlog_proto::format::content::{Content, put_header};
use btrlog_proto::format::record::Marks;

/// Far longer than anything takes once the faults have healed.
pub(crate) const PROGRESS_LIMIT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReaderId(usize);

#[derive(Debug)]
struct Writing {
    process: Process,
    handle: Handle<Writer>,
    epoch: Epoch,
    /// Its application has dropped it. It may still be giving its log up.
    is_dropped: bool,
    /// `None` until the writer has its first epoch.
    acknowledged: Option<Lsn>,
}

#[derive(Debug)]
pub struct Reading {
    pub process: Process,
    pub log: LogRef,
    pub selection: Selection,
    /// `None` until the first record, if reading began wherever the log did.
    pub next: Option<Lsn>,
    pub count: u64,
    /// The last record that it got is not the last of its batch.
    is_within_batch: bool,
    /// With whether the scan was complete.
    pub outcome: Option<Result<bool>>,
    /// It takes no records for now.
    pub is_stalled: bool,
    handle: Handle<Reader>,
    /// A complete scan reaches at least this far.
    committed_before: Lsn,
}

type Pending = Box<dyn FnMut(&mut World) -> Option<Result<()>>>;

#[derive(Default)]
pub(crate) struct Apps {
    writers: BTreeMap<WriterId, Writing>,
    /// The process of each writer that was ever opened.
    processes: Vec<Process>,
    readers: Vec<Reading>,
    /// Operations whose results nobody waits for.
    pending: Vec<(Process, Pending)>,
}

impl std::fmt::Debug for Apps {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Apps").field("writers", &self.writers).finish_non_exhaustive()
    }
}

impl World {
    pub(crate) fn alive(&mut self, process: Process) -> &mut Client {
        self.client(process).expect("the client is alive")
    }

    /// Fails the run unless `is_done` comes true.
    pub fn expect(&mut self, what: &str, is_done: impl FnMut(&mut World) -> bool) {
        if !self.run_until(PROGRESS_LIMIT, is_done) {
            Failure::raise(FailureKind::Progress, format!("waited in vain until {what}"));
        }
    }

    /// Runs an operation to its end.
    pub fn finish<M: Machine>(&mut self, process: Process, machine: M) -> Result<M::Output> {
        let (now, mut result) = (self.now_at(process), None);
        let handle = self.alive(process).run(now, machine);
        self.pump(process);
        self.expect(&format!("{} ends", std::any::type_name::<M>()), |world| {
            result = world.alive(process).result(&handle);
            result.is_some()
        });
        self.alive(process).remove(handle.id());
        result.expect("it has ended")
    }

    /// Starts an operation. It may fail, but not by finding corruption.
    pub fn launch<M: Machine>(&mut self, process: Process, machine: M) {
        self.launch_checked(process, machine, |_, _| {});
    }

    /// Also hands what the operation returns to `check`, if it succeeds.
    pub(super) fn launch_checked<M: Machine>(
        &mut self,
        process: Process,
        machine: M,
        check: impl Fn(&mut World, M::Output) + 'static,
    ) {
        self.note(|| format!("{process:?} launches {}", std::any::type_name::<M>()));
        let now = self.now_at(process);
        let handle = self.alive(process).run(now, machine);
        let poll = move |world: &mut World| Some(world.alive(process).result(&handle)?.map(|it| check(world, it)));
        self.apps.pending.push((process, Box::new(poll)));
        self.pump(process);
    }

    /// Starts a search for the first record at or after `time`.
    pub fn seek(&mut self, process: Process, log: &LogRef, time: Time) {
        let (id, committed_before) = (log.id, self.checker.logs[&log.id].last());
        self.stats.seeks += 1;
        self.launch_checked(process, Seek::new(log.clone(), time, None), move |world, lsn| {
            world.checker.found(id, Found { time, lsn, committed_before });
        });
    }

    /// Starts a trim in the name of a writer. It must fail if another writer has followed that one.
    pub fn trim_as(&mut self, id: WriterId, before: Lsn) {
        let writer = self.writer(id);
        if writer.opened() != Some(Ok(())) {
            return;
        }
        let (log, epoch) = (writer.log().clone(), writer.epoch());
        let trim = Trim::new(log.clone(), before, Some(writer.watermark())).by(Some(writer.ownership()));
        let is_fenced = self.checker.logs[&log.id].has_successor(id, epoch);
        self.stats.fenced_trims += u64::from(is_fenced);
        self.launch_checked(self.process_of(id), trim, move |_, _| ensure!(!is_fenced, "a fenced writer has trimmed"));
    }

    pub fn has_pending_operations(&self) -> bool {
        self.apps.pending.iter().any(|(process, _)| self.is_alive(*process) && !self.uses_copy(*process))
    }

    pub fn create(&mut self, process: Process, name: &str, settings: LogSettings) -> LogRef {
        let name = LogName::new(name).expect("a valid name");
        self.checker.watch(&name);
        match self.finish(process, CreateLog::new(name, settings)) {
            Ok(created) => created.log,
            Err(error) => Failure::raise(FailureKind::Progress, format!("no log could be created: {error}")),
        }
    }

    /// As the store has it now.
    pub fn manifest(&self, name: &LogName) -> &Manifest {
        self.checker.manifests[&keys::manifest(name)].1.as_ref().expect("the log has been created")
    }

    pub fn open(&mut self, process: Process, log: &LogRef, take_over: bool) -> WriterId {
        let writer = Writer::new(log.clone(), take_over, &mut self.rng);
        self.start_writer(process, writer)
    }

    pub(super) fn writer_ids(&self) -> impl Iterator<Item = WriterId> {
        self.apps.writers.iter().filter(|(_, writing)| !writing.is_dropped).map(|(&id, _)| id)
    }

    pub(super) fn start_writer(&mut self, process: Process, writer: Writer) -> WriterId {
        self.apps.processes.push(process);
        let now = self.now_at(process);
        let id = WriterId(self.apps.processes.len());
        self.note(|| format!("{process:?} opens {id:?} on {}", writer.log().id));
        let handle = self.alive(process).start(now, writer);
        self.apps
            .writers
            .insert(id, Writing { process, handle, is_dropped: false, epoch: Epoch(0), acknowledged: None });
        self.pump(process);
        id
    }

    /// Takes the log over, and waits until that is done.
    pub fn take_over(&mut self, process: Process, log: &LogRef) -> WriterId {
        let id = self.open(process, log, true);
        self.expect("the takeover ends", |world| world.writer(id).opened().is_some());
        if let Some(Err(error)) = self.writer(id).opened() {
            Failure::raise(FailureKind::Progress, format!("a takeover failed: {error}"));
        }
        id
    }

    pub fn process_of(&self, id: WriterId) -> Process {
        self.apps.processes[id.0 - 1]
    }

    pub fn writer(&mut self, id: WriterId) -> &Writer {
        let process = self.apps.writers[&id].process;
        let task = self.apps.writers[&id].handle.id();
        self.alive(process).writer(task).expect("writers stay until their client crashes")
    }

    pub(super) fn with_writer<R>(
        &mut self,
        id: WriterId,
        call: impl FnOnce(&mut Writer, &mut btrlog_proto::runtime::Context<'_>) -> R,
    ) -> R {
        let now = self.now_at(self.process_of(id));
        let writers = std::mem::take(&mut self.apps.writers);
        let result = self.alive(writers[&id].process).with(now, &writers[&id].handle, call);
        self.apps.writers = writers;
        result
    }

    pub(crate) fn payload(&mut self, size: usize) -> Vec<u8> {
        if self.rng.chance(15) {
            return std::iter::repeat_with(|| self.rng.word().to_le_bytes()).flatten().take(size).collect();
        }
        let mut payload = self.rng.word().to_le_bytes().repeat(size.div_ceil(8));
        payload.truncate(size);
        payload.iter_mut().step_by(101).zip(0..=255).for_each(|(byte, index)| *byte ^= index);
        payload
    }

    /// Appends records of these sizes, each unlike any other. Returns the last LSN, if any was taken.
    pub fn append(&mut self, id: WriterId, sizes: &[usize]) -> Option<Lsn> {
        let last = sizes.iter().map_while(|&size| self.offer(id, &[size])).last();
        self.pump(self.process_of(id));
        last
    }

    /// Like `append`, but as one batch.
    pub fn append_batch(&mut self, id: WriterId, sizes: &[usize]) -> Option<Lsn> {
        let last = self.offer(id, sizes);
        self.stats.batches += u64::from(last.is_some() && sizes.len() > 1);
        self.pump(self.process_of(id));
        last
    }

    fn offer(&mut self, id: WriterId, sizes: &[usize]) -> Option<Lsn> {
        let payloads: Vec<_> = sizes.iter().map(|&size| self.payload(size)).collect();
        let mut headers = Vec::new();
        if sizes.iter().all(|&size| size < 100) && self.rng.chance(10) {
            put_header(&mut headers, b"name", &self.payload(5));
        }
        let contents = payloads.iter().map(|data| Content { headers: &headers, ..Content::of(data) });
        let lsns = self.with_writer(id, |writer, cx| writer.append_batch(cx, contents.clone())).ok()??;
        for ((content, marks), offset) in Marks::of_batch(contents).zip(0..) {
            self.checker.appended(id, lsns.start + offset, Value::of(content, marks));
        }
        Some(lsns.end - 1)
    }

    /// Tells the writer that somebody waits for `lsn`.
    pub fn hurry(&mut self, id: WriterId, lsn: Lsn) {
        self.with_writer(id, |writer, cx| writer.hurry(cx, lsn));
        self.pump(self.process_of(id));
    }

    /// Waits for the outcome of `lsn`.
    pub fn sync(&mut self, id: WriterId, lsn: Lsn) -> Result<()> {
        self.hurry(id, lsn);
        self.expect(&format!("{id:?} learns the outcome of LSN {lsn}"), |world| world.writer(id).synced(lsn).is_some());
        self.writer(id).synced(lsn).expect("it is known")
    }

    /// Appends and syncs, waiting for room in the window.
    pub fn commit(&mut self, id: WriterId, count: usize, size: usize) -> Lsn {
        let end = self.writer(id).next_lsn() + count as u64;
        while self.writer(id).commit() + 1 < end {
            let missing = end.0 - self.writer(id).next_lsn().0;
            self.expect(&format!("{id:?} has room"), |world| {
                world.append(id, &vec![size; missing.min(64) as usize]).is_some()
                    || missing == 0
                    || world.writer(id).is_finished()
            });
            let last = self.writer(id).next_lsn() - 1;
            if let Some(error) = self.sync(id, last).err().or(self.writer(id).finished().and_then(Result::err)) {
                Failure::raise(FailureKind::Progress, format!("{id:?} failed: {error}"));
            }
        }
        end - 1
    }

    pub fn close(&mut self, id: WriterId) {
        self.note(|| format!("{id:?} closes"));
        self.with_writer(id, Writer::close);
        self.pump(self.process_of(id));
    }

    /// Drops a writer, as its crash would, and leaves its client alive.
    pub fn abandon(&mut self, id: WriterId) {
        let writing = self.apps.writers.get_mut(&id).expect("it has been opened");
        writing.is_dropped = true;
        let (process, task) = (writing.process, writing.handle.id());
        self.alive(process).remove(task);
        // One with a lease stays in its client until it has given the log up. Every event looks at all that are kept.
        if self.alive(process).writer(task).is_none() {
            self.apps.writers.remove(&id);
        }
    }

    pub fn read(&mut self, process: Process, log: &LogRef, selection: Selection) -> ReaderId {
        let now = self.now_at(process);
        let id = ReaderId(self.apps.readers.len());
        self.note(|| format!("{process:?} reads {} as {id:?}: {selection:?}", log.id));
        let client = self.alive(process);
        let known = client.writers_of(log.id).map(Writer::watermark).max_by_key(|known| known.epoch);
        let handle = client.start(now, Reader::new(log.clone(), selection, known));
        let committed_before = self.checker.logs[&log.id].last();
        let log = log.clone();
        let next = selection.from;
        self.apps.readers.push(Reading {
            process,
            log,
            selection,
            next,
            count: 0,
            is_within_batch: false,
            outcome: None,
            is_stalled: false,
            handle,
            committed_before,
        });
        self.pump(process);
        id
    }

    pub fn reading(&mut self, id: ReaderId) -> &mut Reading {
        &mut self.apps.readers[id.0]
    }

    pub fn unstall(&mut self, id: ReaderId) {
        self.reading(id).is_stalled = false;
        self.pump(self.apps.readers[id.0].process);
    }

    /// Reads the whole log, and returns how many records it has.
    pub fn read_all(&mut self, process: Process, log: &LogRef) -> Result<u64> {
        let id = self.read(process, log, Selection { from: None, until: Lsn::MAX, extension: Extension::Whole });
        self.expect("the scan ends", |world| world.reading(id).outcome.is_some());
        let reading = self.reading(id);
        reading.outcome.clone().expect("it has ended").map(|_| reading.count)
    }

    /// Shows the checker whatever a client has learned.
    pub(crate) fn observe(&mut self, process: Process) {
        let Some(client) = self.client(process) else { return };
        while client.poll_news().is_some() {}
        if self.checker.is_off || self.uses_copy(process) {
            return;
        }
        let mut apps = std::mem::take(&mut self.apps);
        for (&id, writing) in apps.writers.iter_mut().filter(|(_, it)| it.process == process) {
            self.observe_writer(id, writing);
        }
        for reading in
            apps.readers.iter_mut().filter(|it| it.process == process && it.outcome.is_none() && !it.is_stalled)
        {
            self.observe_reader(reading);
        }
        apps.pending.retain_mut(|(own, poll)| {
            let result = if *own == process { poll(self) } else { None };
            result.iter().filter_map(|result| result.as_ref().err()).for_each(|error| self.judge(error));
            result.is_none()
        });
        self.apps = apps;
        self.observe_submissions(process);
    }

    /// Nothing in a world destroys data behind the product's back, so nobody should ever find it corrupt.
    pub(crate) fn judge(&self, error: &Error) {
        let is_excused = !self.checker.trusts_store
            || (self.checker.has_stray_node && error.kind == ErrorKind::Corrupt)
            || ["a forced close lost", "have been trimmed since"].iter().any(|excuse| error.message.contains(excuse));
        ensure!(
            !matches!(error.kind, ErrorKind::Corrupt | ErrorKind::Other) || is_excused,
            "a client was told: {error}"
        );
    }

    fn observe_writer(&mut self, id: WriterId, writing: &mut Writing) {
        let Some(writer) = self.alive(writing.process).writer(writing.handle.id()) else { return };
        let log = writer.log().id;
        let epoch = writer.epoch();
        let commit = writer.commit();
        let finished = writer.finished();
        if std::mem::replace(&mut writing.epoch, epoch) != epoch {
            self.checker.writes_in(id, log, epoch);
            self.stats.mode_changes += u64::from(self.checker.logs[&log].changed_mode_at(epoch));
            self.stats.epochs += 1;
            self.stats.epochs_resumed += u64::from(writing.acknowledged.is_some());
            writing.acknowledged.get_or_insert(commit);
        }
        if let Some(acknowledged) = &mut writing.acknowledged {
            ensure!(commit >= *acknowledged, "a writer took back its acknowledgement of LSN {acknowledged}");
            while *acknowledged < commit {
                *acknowledged = *acknowledged + 1;
                self.checker.acknowledged(id, log, epoch, *acknowledged);
                self.stats.acknowledged += 1;
            }
            ensure!(!self.checker.splits_batch(id, commit), "the commit point, LSN {commit}, is within a batch");
        }
        finished.iter().filter_map(|result| result.as_ref().err()).for_each(|error| self.judge(error));
    }

    fn observe_reader(&mut self, reading: &mut Reading) {
        let (now, log) = (self.now_at(reading.process), reading.log.id);
        while let Poll::Ready(next) = self.alive(reading.process).with(now, &reading.handle, Reader::next_batch) {
            let error = match next {
                Ok(Some(mut batch)) => loop {
                    let epoch = batch.epoch();
                    match batch.next_record() {
                        Ok(Some((lsn, record))) => {
                            let expected = reading.next.replace(lsn + 1);
                            let is_next = expected.map_or(lsn <= self.checker.logs[&log].trim_lsn, |next| lsn == next);
                            ensure!(
                                is_next && lsn < reading.selection.until,
                                "a reader got LSN {lsn} in place of {expected:?}"
                            );
                            self.checker.seen("read", log, epoch, lsn, record);
                            reading.is_within_batch = record.marks().has_next;
                            reading.count += 1;
                            self.stats.read += 1;
                        }
                        other => break other.err(),
                    }
                },
                Ok(None) => {
                    let is_complete = self.alive(reading.process).get(&reading.handle).is_complete();
                    let history = &self.checker.logs[&log];
                    let reached = reading.next.unwrap_or(history.trim_lsn);
                    let is_short = reached < reading.selection.until.min(reading.committed_before + 1);
                    ensure!(
                        !is_short || !is_complete || history.was_forced,
                        "a scan stopped at LSN {reached} without a warning"
                    );
                    ensure!(
                        !reading.is_within_batch || reached >= reading.selection.until,
                        "a scan stopped at LSN {reached}, within a batch"
                    );
                    reading.outcome = Some(Ok(is_complete));
                    break;
                }
                Err(error) => Some(error),
            };
            if let Some(error) = error {
                self.judge(&error);
                let history = &self.checker.logs[&log];
                ensure!(
                    error.kind != ErrorKind::Trimmed || reading.next < Some(history.trim_lsn),
                    "a reader was told: {error}"
                );
                let is_past_end = reading.selection.from > Some(reading.committed_before + 1) && reading.count == 0;
                let may_be_absent = history.is_deleted || is_past_end || history.was_forced;
                ensure!(error.kind != ErrorKind::NotFound || may_be_absent, "a reader was told: {error}");
                if error.kind != ErrorKind::Unavailable || reading.selection.extension != Extension::Follow {
                    reading.outcome = Some(Err(error));
                    break;
                }
            }
        }
        if reading.outcome.is_some() {
            self.alive(reading.process).remove(reading.handle.id());
        }
    }
}
