//! What users and operators do.

use btrlog_proto::admin::{Configure, CreateLog, DeleteLog, Drain, Fence, Hold, Trim};
use btrlog_proto::format::settings::{Choices, Compression, Mode};
use btrlog_proto::reader::{Extension, Selection};
use btrlog_proto::tidy::{Expire, Tidy};
use btrlog_proto::{Lsn, Time};

use super::{CopyUse, Trial};
use crate::dice::Dice;
use crate::{Process, WriterId};

const CLIENTS_MAX: usize = 4;
const READERS_MAX: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Job {
    Append,
    AppendLarge,
    /// Enough single appends to wrap a journal.
    Stream,
    Open,
    Close,
    Fence,
    ForceClose,
    Scan,
    /// A scan that begins while a batch of many datagrams is on its way.
    ScanAmidBatch,
    Follow,
    StallReader,
    Seek,
    Trim,
    TrimAsWriter,
    Expire,
    /// Changes the compression, which those who upload hear of at different times.
    Repack,
    Hold,
    Tidy,
    Delete,
    Drain,
    Configure,
    /// An append to a chain by anybody.
    Submit,
    Withdraw,
}

impl Trial {
    /// Each job as often as it is to be drawn.
    pub(super) fn draw_work(&mut self) -> Vec<Job> {
        let is_chain = self.settings.mode == Mode::Chain;
        let mut work = vec![Job::Append; if is_chain { self.rng.pick(&[0, 10, 40]) } else { 40 }];
        if is_chain {
            work.extend(vec![Job::Submit; 40 - work.len()]);
        }
        for (job, percent, weight_max) in [
            (Job::AppendLarge, 40, 20),
            (Job::Stream, 30, 3),
            (Job::Open, 90, 10),
            (Job::Close, 40, 4),
            (Job::Fence, 40, 3),
            (Job::ForceClose, if self.copy_use == Some(CopyUse::StrayNode) { 0 } else { 5 }, 2),
            (Job::Scan, 50, 3),
            (Job::ScanAmidBatch, 15, 4),
            (Job::Follow, 50, 2),
            (Job::StallReader, 20, 2),
            (Job::Trim, 25, 3),
            (Job::Seek, 30, 4),
            (Job::TrimAsWriter, 20, 4),
            (Job::Expire, if self.settings.retention.keeps_all() { 0 } else { 80 }, 4),
            (Job::Repack, 20, 4),
            (Job::Hold, 10, 2),
            (Job::Tidy, 30, 4),
            (Job::Delete, 8, 1),
            (Job::Drain, 8, 1),
            (
                Job::Configure,
                if is_chain {
                    0
                } else if self.settings.nodes_needed() == 0 {
                    50
                } else {
                    5
                },
                4,
            ),
            (Job::Submit, if is_chain { 50 } else { 0 }, 10),
            (Job::Withdraw, if is_chain { 30 } else { 0 }, 5),
        ] {
            if self.rng.chance(percent) {
                work.extend(vec![job; self.rng.within(1..=weight_max) as usize]);
            }
        }
        work
    }

    /// A client that is running, which may be a new one.
    pub(super) fn client(&mut self) -> Process {
        self.clients.retain(|&client| self.world.is_alive(client));
        let running: Vec<_> = self.clients.iter().copied().filter(|&client| self.world.is_running(client)).collect();
        if running.is_empty() || (self.clients.len() < CLIENTS_MAX && self.rng.chance(50)) {
            return self.add_client();
        }
        self.rng.pick(&running)
    }

    /// Any writer that has not finished, superseded ones included.
    pub(super) fn writer(&mut self) -> Option<WriterId> {
        let world = &mut self.world;
        self.writers.retain(|&id| world.is_alive(world.process_of(id)) && !world.writer(id).is_finished());
        let running: Vec<_> =
            self.writers.iter().copied().filter(|&id| world.is_running(world.process_of(id))).collect();
        (!running.is_empty()).then(|| self.rng.pick(&running))
    }

    /// A node here has room for batches of two records of the largest size.
    fn append(&mut self, writer: WriterId, sizes: &[usize]) -> Option<Lsn> {
        let fits = sizes.len() <= 2 || sizes.iter().sum::<usize>() < self.world.config.record_size_max * 3 / 2;
        match fits && self.rng.chance(self.batch_percent) {
            true => self.world.append_batch(writer, sizes),
            false => self.world.append(writer, sizes),
        }
    }

    pub(super) fn work(&mut self, job: Job) {
        let index = self.rng.index(self.names.len());
        let log = self.log(index);
        let last = self.world.checker.logs[&log.id].last();
        let some_lsn = Lsn(self.rng.within(1..=last.0 + 2));
        match (job, self.writer()) {
            (Job::Append, Some(writer)) => {
                let size_max = self.rng.pick(&[0, 20, 200, 200, 1500]);
                let sizes: Vec<_> =
                    (0..self.rng.pick(&[1, 1, 1, 3, 12])).map(|_| self.rng.index(size_max + 1)).collect();
                if let Some(lsn) = self.append(writer, &sizes).filter(|_| self.rng.chance(50)) {
                    self.world.hurry(writer, lsn);
                }
            }
            (Job::AppendLarge, Some(writer)) => {
                let size_max = self.world.config.record_size_max;
                let sizes: Vec<_> =
                    (0..self.rng.pick(&[1, 1, 3])).map(|_| size_max.min(self.rng.index(size_max * 5 / 4))).collect();
                self.append(writer, &sizes);
            }
            (Job::Stream, Some(writer)) => {
                let size_max = self.rng.pick(&[50, 50, 4000]);
                let gap = self.world.config.disk_latency;
                for _ in 0..self.rng.within(10..=80) {
                    let count = if self.rng.chance(self.batch_percent / 2) { 3 } else { 1 };
                    let sizes = vec![self.rng.index(size_max) / count; count];
                    self.world.append_batch(writer, &sizes);
                    self.wait(gap);
                }
            }
            (Job::TrimAsWriter, Some(writer)) => self.world.trim_as(writer, some_lsn),
            (Job::ScanAmidBatch, Some(writer)) => {
                self.world.append_batch(writer, &[900; 20]);
                self.work(Job::Scan);
            }
            (Job::Close, Some(writer)) => self.world.close(writer),
            (Job::Withdraw, _) => self.last_submission.take().into_iter().for_each(|id| self.world.withdraw(id)),
            (Job::StallReader, _) if !self.readers.is_empty() => {
                let id = self.rng.pick(&self.readers);
                self.world.reading(id).is_stalled ^= true;
            }
            _ => {
                let client = self.client();
                match job {
                    _ if self.world.manifest(&log.name).deleted => {
                        self.world.launch(client, CreateLog::new(log.name, self.settings))
                    }
                    Job::Fence | Job::ForceClose => self.world.launch(client, Fence::new(log, job == Job::ForceClose)),
                    Job::Scan | Job::Follow if self.readers.len() < READERS_MAX => {
                        let from = Some(some_lsn).filter(|_| self.rng.chance(60));
                        let until = if self.rng.chance(70) { Lsn::MAX } else { some_lsn + self.rng.below(20) };
                        let scan = self.rng.pick(&[Extension::Whole, Extension::Whole, Extension::Partial]);
                        let extension = if job == Job::Follow { Extension::Follow } else { scan };
                        self.readers.push(self.world.read(client, &log, Selection { from, until, extension }));
                    }
                    Job::Trim => self.world.launch(client, Trim::new(log, some_lsn, None)),
                    Job::Seek => {
                        let time = self.world.checker.time_near(log.id, some_lsn);
                        self.world.seek(client, &log, Time(time.0 + self.rng.below(2)));
                    }
                    Job::Expire => self.world.launch(client, Expire::new(log)),
                    Job::Repack => {
                        let compression = Some(self.rng.pick(&[Compression::None, Compression::Zstd]));
                        self.world.launch(client, Configure::new(log, Choices { compression, ..Choices::default() }));
                    }
                    Job::Hold => self
                        .world
                        .launch(client, Hold::new(log, "hold", Some(some_lsn).filter(|_| self.rng.chance(60)))),
                    Job::Configure => {
                        let choices = Choices {
                            mode: self.rng.pick(&[None, Some(Mode::Quorum), Some(Mode::Bucket)]),
                            falls_back: self.rng.pick(&[None, None, Some(false), Some(true)]),
                            ..Choices::default()
                        };
                        self.world.launch(client, Configure::new(log, choices));
                    }
                    Job::Submit => {
                        let size_max = self.rng.pick(&[20, 200, 3000]);
                        let sizes: Vec<_> = (0..self.rng.pick(&[1, 1, 3])).map(|_| self.rng.index(size_max)).collect();
                        let expected = self.rng.pick(&[None, None, None, Some(last + 1), Some(some_lsn)]);
                        self.last_submission = self.world.submit(client, &log, &sizes, expected);
                    }
                    Job::Tidy => self.world.launch(client, Tidy::new(log.name)),
                    Job::Delete => self.world.launch(client, DeleteLog::new(log)),
                    Job::Drain => {
                        let node = self.world.node_id(self.rng.pick(&self.nodes));
                        self.add_node();
                        self.world.launch(
                            client,
                            if self.rng.chance(70) { Drain::new(node) } else { Drain::and_forget(node) },
                        );
                    }
                    _ => self.writers.push(self.world.open(client, &log, self.rng.chance(90))),
                }
            }
        }
    }
}
