//! Writers with leases, and the check that none has one once a successor has been handed out.

use std::collections::BTreeMap;

use btrlog_proto::admin::Fence;
use btrlog_proto::format::keys::LogRef;
use btrlog_proto::writer::{Claim, Writer};
use btrlog_proto::{Epoch, LogId};

use crate::checker::ensure;
use crate::{Process, World, WriterId};

#[derive(Debug, Default)]
pub(crate) struct Successions {
    /// No writer of this epoch or an earlier one may have a lease.
    deposed: BTreeMap<LogId, Epoch>,
    /// The writers that have been handed out, with their first epoch.
    handed_out: BTreeMap<WriterId, Epoch>,
}

impl World {
    pub fn claim(&mut self, process: Process, log: &LogRef, claim: Claim) -> WriterId {
        self.note(|| format!("{process:?} claims {}: {claim:?}", log.id));
        let writer = Writer::claiming(log.clone(), claim, &mut self.rng);
        self.start_writer(process, writer)
    }

    /// Answers as the public client does. A process that is paused is asked as if it woke now.
    pub fn check_lease(&mut self, id: WriterId) -> bool {
        let now = self.now_at(self.process_of(id));
        self.writer(id).validity().is_some_and(|validity| validity.includes(now))
            || self.with_writer(id, |writer, cx| writer.has_lease(cx))
    }

    /// Drops a writer as an application would.
    pub fn drop_writer(&mut self, id: WriterId) {
        let process = self.process_of(id);
        self.note(|| format!("{id:?} is dropped"));
        self.stats.lease_drops += u64::from(self.writer(id).lease().is_some());
        self.with_writer(id, |writer, cx| writer.abandon(cx, writer.opened() == Some(Ok(()))));
        self.pump(process);
        self.abandon(id);
    }

    /// An application drops a writer that has failed, and the client one that could not be opened.
    pub(crate) fn drop_finished_writers(&mut self) {
        for id in self.writer_ids().collect::<Vec<_>>() {
            if self.is_running(self.process_of(id)) && self.writer(id).is_finished() {
                self.drop_writer(id);
            }
        }
    }

    /// Starts a fence, which is to end only when the lease of the writer that it found is over.
    pub fn fence(&mut self, process: Process, log: &LogRef) {
        let (id, epoch) = (log.id, self.manifest(&log.name).epoch);
        self.launch_checked(process, Fence::new(log.clone(), false), move |world, _| world.depose(id, epoch));
    }

    fn depose(&mut self, log: LogId, epoch: Epoch) {
        let deposed = self.successions.deposed.entry(log).or_default();
        *deposed = epoch.max(*deposed);
    }

    /// Looks at every writer, since a lease can hold for too long while its process does nothing.
    pub(crate) fn check_leases(&mut self) {
        let ids: Vec<_> = self.writer_ids().filter(|&id| self.is_alive(self.process_of(id))).collect();
        for &id in &ids {
            let writer = self.writer(id);
            let (log, epoch) = (writer.log().id, writer.epoch());
            if writer.opened() == Some(Ok(())) && !self.successions.handed_out.contains_key(&id) {
                self.successions.handed_out.insert(id, epoch);
                self.depose(log, Epoch(epoch.0 - 1));
            }
        }
        for id in ids {
            let writer = self.writer(id);
            let (log, epoch) = (writer.log().id, writer.epoch());
            let is_deposed = self.successions.deposed.get(&log).is_some_and(|&deposed| epoch <= deposed);
            // Asking also keeps the published validity fresh, as a busy application would.
            let has_lease = self.check_lease(id);
            self.stats.lease_reads += u64::from(has_lease);
            ensure!(
                !(has_lease && is_deposed) || self.checker.logs[&log].was_forced,
                "{id:?} still has a lease in epoch {epoch}, though a successor has been handed out"
            );
        }
    }
}
