//! An operator's mishap at the end of a run: something goes back, or an object is lost or damaged. It is only staged
//! where some witness is left. Whatever is done next must be right or be refused, and a repair must bring the log back.

use std::collections::BTreeMap;
use std::ops::Range;
use std::task::Poll;

use btrlog_proto::admin::{CreateLog, Fence, Readmit};
use btrlog_proto::format::document::Document;
use btrlog_proto::format::keys::{self, LogRef, ObjectKey, SegmentKey};
use btrlog_proto::format::manifest::Manifest;
use btrlog_proto::format::settings::Mode;
use btrlog_proto::reader::{Extension, Reader, Selection};
use btrlog_proto::tidy::Tidy;
use btrlog_proto::{ErrorKind, Lsn, Result};

use super::finale::must;
use super::{Trial, millis};
use crate::checker::{Value, ensure, value};
use crate::dice::Dice;
use crate::{Process, Store};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mishap {
    OldManifest,
    OldStore,
    LostManifest,
    LostSlot,
    /// A damaged object has the key that the next close will write.
    TakenKey,
    /// A damaged segment has the records of intact ones.
    RottenMerge,
    /// A node's disk goes back to before its last start, and its peers have restarted too.
    SnapshotOfEarlierRun,
    SnapshotOfLastRun,
    /// A member archives into a copy of the store, while its peers cannot reach the real one.
    ArchiveOnCopy,
}

impl Mishap {
    pub const ALL: [Mishap; 9] = [
        Mishap::OldManifest,
        Mishap::OldStore,
        Mishap::LostManifest,
        Mishap::LostSlot,
        Mishap::TakenKey,
        Mishap::RottenMerge,
        Mishap::SnapshotOfEarlierRun,
        Mishap::SnapshotOfLastRun,
        Mishap::ArchiveOnCopy,
    ];
}

/// What was acknowledged before the mishap, and is not trimmed.
#[derive(Debug)]
struct Truth {
    log: LogRef,
    values: BTreeMap<Lsn, Value>,
    lsns: Range<Lsn>,
}

impl Trial {
    pub(super) fn stage(&mut self, mishap: Mishap, client: Process) {
        let log = self.log(0);
        self.world.note(|| format!("staging {mishap:?}"));
        if matches!(mishap, Mishap::SnapshotOfEarlierRun | Mishap::SnapshotOfLastRun) {
            return self.stage_snapshot(client, &log, mishap == Mishap::SnapshotOfLastRun);
        }
        if mishap == Mishap::ArchiveOnCopy {
            return self.stage_archive_on_copy(client, &log);
        }
        let recent = self.world.back_up();
        self.write_on(&log, mishap);
        let history = &self.world.checker.logs[&log.id];
        let truth =
            Truth { values: history.values.clone(), lsns: history.trim_lsn..history.last() + 1, log: log.clone() };
        // The ends of forced closes are in the manifest alone.
        let was_forced = history.was_forced;
        let early = self.backup.take().filter(|_| self.rng.chance(50) && mishap == Mishap::OldManifest && !was_forced);
        let key = keys::manifest(&log.name);
        let backup = early.unwrap_or(recent);
        let old = Manifest::decode(&key, &backup.documents[&key]).expect("it was in the store");
        let current = self.world.manifest(&log.name).clone();
        // A chain's newest records are in its manifest alone, so only a fold leaves a witness.
        let is_witnessed = !current.is_chain() || current.next_lsn > old.end();
        let may_lose = match mishap {
            Mishap::OldManifest if is_witnessed && old.log_id == log.id && !old.deleted => {
                self.world.stop_checking();
                self.world.store.documents.insert(key.clone(), backup.documents[&key].clone());
                current.is_chain()
            }
            Mishap::OldStore if current.settings.nodes_needed() > 0 => {
                self.world.put_back(&backup);
                self.world.refresh_nodes();
                self.world.run_for(millis(500));
                true
            }
            Mishap::LostManifest if self.segments(&log).next().is_some() && !was_forced => {
                self.world.stop_checking();
                self.world.store.documents.remove(&key);
                let created = self.world.finish(client, CreateLog::new(log.name.clone(), self.settings));
                ensure!(created.is_err(), "a log was created over the objects of another");
                current.is_chain()
            }
            Mishap::LostSlot if self.lose_slot(&log, &current) => true,
            Mishap::TakenKey | Mishap::RottenMerge => return self.stage_damage(client, &truth, mishap),
            _ => return,
        };
        self.world.stats.mishaps += 1;
        let has_written = self.blunder_on(client, &truth);
        self.check_repair(client, &truth, may_lose, has_written);
    }

    /// Adds a few epochs, of which the last may stay open, and ends every client that the run has left.
    fn write_on(&mut self, log: &LogRef, mishap: Mishap) {
        let rounds = self.rng.within(1..=3);
        for round in 1..=rounds {
            let client = self.add_client();
            let writer = self.world.take_over(client, log);
            let commits = if mishap == Mishap::LostSlot { 20 } else { self.rng.pick(&[1, 3, 12]) };
            (0..commits).for_each(|_| _ = self.world.commit(writer, 2, 200));
            if self.rng.chance(50) && !(round == rounds && matches!(mishap, Mishap::LostSlot | Mishap::TakenKey)) {
                self.world.close(writer);
                self.world.expect("the writer has closed", |world| world.writer(writer).is_finished());
            }
            self.world.run_for(millis(self.rng.pick(&[0, 5, 3000])));
            self.world.crash(client);
        }
        // So that no swap of theirs is still on its way.
        self.world.run_for(40 * self.world.store.latency);
    }

    fn segments(&self, log: &LogRef) -> impl Iterator<Item = SegmentKey> {
        let folder = keys::folder(&log.name);
        let id = log.id;
        self.world.store.objects.keys().filter_map(move |key| match keys::parse(&folder, key)? {
            (own, ObjectKey::Segment(segment)) if own == id => Some(segment),
            _ => None,
        })
    }

    fn lose_slot(&mut self, log: &LogRef, manifest: &Manifest) -> bool {
        let Some(floor) = manifest.floor else { return false };
        let witness = log.slot(manifest.epoch, floor.slot + 1 + manifest.slots_in_flight());
        self.world.stop_checking();
        let objects = &mut self.world.store.objects;
        objects.contains_key(&witness) && objects.remove(&log.slot(manifest.epoch, floor.slot + 1)).is_some()
    }

    /// Reads the log from `from`, and returns the LSN after the last record that came.
    fn read_against(&mut self, client: Process, truth: &Truth, from: Lsn) -> (Lsn, Result<()>) {
        let now = self.world.now;
        let selection = Selection { from: Some(from), until: Lsn::MAX, extension: Extension::Whole };
        let handle = self.world.alive(client).start(now, Reader::new(truth.log.clone(), selection, None));
        let (mut next, mut outcome) = (from, None);
        self.world.expect("the scan ends", |world| {
            let now = world.now;
            while outcome.is_none()
                && let Poll::Ready(batch) = world.alive(client).with(now, &handle, Reader::next_batch)
            {
                let Ok(Some(mut batch)) = batch else {
                    outcome = Some(batch.map(drop));
                    break;
                };
                while let Some(record) = batch.next_record().transpose() {
                    let (lsn, value) = match record {
                        Ok((lsn, record)) => (lsn, value(record)),
                        Err(error) => {
                            world
                                .alive(client)
                                .with(now, &handle, |reader, cx| reader.handle_damage(cx, &batch, error));
                            break;
                        }
                    };
                    ensure!(truth.values.get(&lsn).is_none_or(|it| *it == value), "LSN {lsn} has changed");
                    next = lsn + 1;
                }
            }
            world.pump(client);
            outcome.is_some()
        });
        self.world.alive(client).remove(handle.id());
        (next, outcome.expect("it has ended"))
    }

    /// What an operator does who has noticed nothing. Returns whether any record was appended.
    fn blunder_on(&mut self, client: Process, truth: &Truth) -> bool {
        let (Truth { log, lsns, .. }, mut has_written) = (truth, false);
        for _ in 0..self.rng.within(1..=4) {
            match self.rng.below(4) {
                0 => {
                    let (next, outcome) = self.read_against(client, truth, lsns.start);
                    ensure!(outcome.is_err() || next >= lsns.end, "a scan ended at LSN {next}, before {}", lsns.end);
                }
                1 => {
                    let end = self.world.finish(client, Fence::new(log.clone(), false)).map(|fenced| fenced.end);
                    ensure!(
                        end.clone().is_ok_and(|end| end + 1 >= lsns.end) || end.is_err(),
                        "a fence ended it at {end:?}"
                    );
                }
                2 => _ = self.world.finish(client, Tidy::new(log.name.clone())),
                _ => {
                    let writer = self.world.open(client, log, true);
                    self.world.expect("the takeover ends", |world| world.writer(writer).opened().is_some());
                    if self.world.writer(writer).opened() == Some(Ok(())) {
                        let lsn = self.world.append(writer, &[50]).expect("the window is empty");
                        self.world.hurry(writer, lsn);
                        self.world.run_until(millis(3000), |world| world.writer(writer).synced(lsn).is_some());
                        has_written |= self.world.writer(writer).synced(lsn) == Some(Ok(()));
                        ensure!(!has_written || lsn >= lsns.end, "LSN {lsn} was acknowledged a second time");
                    }
                    self.world.abandon(writer);
                }
            }
        }
        has_written
    }

    fn check_repair(&mut self, client: Process, truth: &Truth, may_lose: bool, has_written: bool) {
        let Truth { log, lsns, .. } = truth;
        let repaired = must("a repair", self.repair_log(client, &log.name));
        let nodes = self.nodes.iter().map(|&node| self.world.node_id(node)).collect();
        must("readmitting the nodes", self.world.finish(client, Readmit::new(nodes)));
        // Unlike an operator's, this client's key cannot make them read the registry.
        self.world.refresh_nodes();
        self.world.run_for(millis(500));
        let lost = repaired.missing.iter().filter(|missing| missing.end > lsns.start).map(|missing| missing.end);
        // A chain that has lost its newest commits may end before the point to which it was trimmed.
        let from = lost.clone().fold(lsns.start.max(repaired.lsns.start), Lsn::max).min(repaired.lsns.end);
        let (next, outcome) = self.read_against(client, truth, from);
        must("a scan after the repair", outcome);
        ensure!(may_lose || (from == lsns.start && next >= lsns.end), "a repair left {from}..{next} of {lsns:?}");
        // Only a chain's manifest, and nodes that have forgotten the log, can take the knowledge of its end with them.
        let knows_end = !may_lose || repaired.settings.mode != Mode::Chain && !self.world.config.node.is_forgetful;
        ensure!(
            next >= lsns.end || !knows_end || has_written,
            "a repair ended it before LSN {next}, and not {}",
            lsns.end
        );
        let again = must("a second repair", self.repair_log(client, &log.name));
        ensure!(!again.is_changed, "a second repair found {:?}", again.findings);
        // A rebuilt manifest has the default settings, which may ask for more nodes.
        (self.nodes.len()..repaired.settings.replicas).for_each(|_| self.add_node());
        self.world.run_for(millis(1000));
        let writer = self.world.take_over(client, log);
        ensure!(self.world.commit(writer, 1, 10) == next, "the log did not go on at LSN {next}");
    }

    /// A fence on a copy of the store shows it.
    fn key_of_next_close(&mut self, log: &LogRef) -> String {
        self.world.copy_store();
        let client = self.world.add_client(None, false);
        self.world.use_copy(client, true);
        must("a fence on the copy", self.world.finish(client, Fence::new(log.clone(), false)));
        self.world.crash(client);
        let segments = Store::below(&self.world.copy.objects, &log.segments(), None).map(|(key, _)| key.clone()).last();
        segments.expect("the fence has archived the last records")
    }

    fn stage_damage(&mut self, client: Process, truth: &Truth, mishap: Mishap) {
        let log = &truth.log;
        let manifest = self.world.manifest(&truth.log.name).clone();
        let segments: Vec<_> = self.segments(log).filter(|it| it.lsns.start >= manifest.trim_lsn).collect();
        let key = match (mishap, &manifest.open, &segments[..]) {
            (Mishap::TakenKey, Some(_), _) if manifest.floor.is_some_and(|floor| floor.lsn < truth.lsns.end) => {
                self.key_of_next_close(log)
            }
            (Mishap::RottenMerge, _, [first, .., last]) => {
                let records_size = segments.iter().map(|segment| segment.records_size).sum();
                log.segment(&SegmentKey { lsns: first.lsns.start..last.lsns.end, records_size, ..last.clone() })
            }
            _ => return,
        };
        self.world.stop_checking();
        if self.world.store.objects.insert(key, "junk".into()).is_some() {
            return;
        }
        self.world.stats.mishaps += 1;
        let fenced = self.world.finish(client, Fence::new(log.clone(), false));
        let tidied = self.world.finish(client, Tidy::new(log.name.clone()));
        let is_refusal = |kind| kind == ErrorKind::Corrupt;
        ensure!(
            fenced.err().into_iter().chain(tidied.err()).all(|error| is_refusal(error.kind)),
            "damage was misnamed"
        );
        let (next, outcome) = self.read_against(client, truth, truth.lsns.start);
        ensure!(outcome.is_ok() && next >= truth.lsns.end, "intact records were given up at LSN {next}: {outcome:?}");
    }

    /// The checker stays on, and holds the real store to whatever the epoch is ended with.
    fn stage_archive_on_copy(&mut self, client: Process, log: &LogRef) {
        let writer = self.world.take_over(client, log);
        let members: Vec<_> =
            self.world.manifest(&log.name).open.iter().flat_map(|open| open.members.clone()).collect();
        let is_member = |node: &Process| members.first().is_some_and(|it| it.id == self.world.node_id(*node));
        let Some(stray) = self.nodes.iter().copied().find(is_member) else { return };
        // A writer with a fallback rightly waits once its tail is full of what is not archived.
        let would_wait = self.world.manifest(&log.name).settings.falls_back && self.world.config.client.tail_size == 0;
        if (members.len(), self.settings.write_quorum) != (3, 2) || self.world.config.memory_only || would_wait {
            return;
        }
        self.world.stats.mishaps += 1;
        self.drillers.drain(..).for_each(|client| self.world.crash(client));
        self.world.copy_store();
        self.world.use_copy(stray, true);
        self.world.expect("it has registered", |world| world.is_registered(stray));
        self.world.store.unreachable_from.extend(self.nodes.iter().filter(|&&node| node != stray));
        self.world.commit(writer, 12, 400);
        self.world.run_for(millis(3000));
        self.world.commit(writer, 1, 10);
        if self.rng.chance(50) {
            self.world.close(writer);
            self.world.expect("the writer has closed", |world| world.writer(writer).is_finished());
        }
        self.world.abandon(writer);
        let _ = self.world.finish(client, Fence::new(log.clone(), false));
        self.world.store.heal();
        self.world.use_copy(stray, false);
        self.world.expect("it has registered", |world| world.is_registered(stray));
        self.check_log(client, log);
    }

    /// The checker stays on, and holds the node to its promises unless it takes a new identity.
    fn stage_snapshot(&mut self, client: Process, log: &LogRef, is_of_last_run: bool) {
        let writer = self.world.take_over(client, log);
        let members =
            self.world.manifest(&log.name).open.iter().flat_map(|open| open.members.clone()).collect::<Vec<_>>();
        let is_member = |node: &Process| members.first().is_some_and(|it| it.id == self.world.node_id(*node));
        let Some(node) = self.nodes.iter().copied().find(is_member) else { return };
        if members.len() < 2 || self.world.config.memory_only {
            return;
        }
        self.world.commit(writer, 2, 100);
        let snapshot = self.world.take_snapshot(node);
        let restart = |trial: &mut Trial, nodes: &[Process]| {
            nodes.iter().for_each(|&node| trial.world.crash(node));
            nodes.iter().for_each(|&node| trial.world.start(node));
            trial.world.expect("they have registered", |world| nodes.iter().all(|&node| world.is_registered(node)));
        };
        if !is_of_last_run {
            restart(self, &[node]);
        }
        self.world.commit(writer, 5, 100);
        self.world.run_for(millis(1000));
        // Heartbeats flow only while the epoch is open.
        if is_of_last_run && self.world.writer(writer).epoch() != self.world.manifest(&log.name).epoch {
            return;
        }
        self.world.crash(node);
        if !is_of_last_run {
            restart(self, &self.nodes.iter().copied().filter(|&other| other != node).collect::<Vec<_>>());
        }
        self.world.abandon(writer);
        self.world.restore_snapshot(node, snapshot);
        self.world.store.unreachable_from.insert(node);
        self.world.start(node);
        self.world.launch(client, Fence::new(log.clone(), false));
        self.world.run_for(millis(self.rng.pick(&[0, 500])));
        self.world.store.heal();
        self.world.expect("it has registered", |world| world.is_registered(node));
        self.settle("the fence has ended", |trial| !trial.world.has_pending_operations(), client);
        self.check_log(client, log);
    }
}
