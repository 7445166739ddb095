//! What operators do to stores and disks behind the product's back.

use std::collections::BTreeMap;

use btrlog_proto::Lsn;
use btrlog_proto::format::keys::LogRef;
use btrlog_proto::node::Identity;
use btrlog_proto::writer::Writer;
use bytes::Bytes;

use super::{Process, Role, World};
use crate::Store;

/// A store as it was at one moment.
#[derive(Clone, Debug)]
pub struct Backup {
    pub objects: BTreeMap<String, Bytes>,
    pub documents: BTreeMap<String, Bytes>,
}

/// A node's disk as it was at one moment.
#[derive(Debug)]
pub struct Snapshot {
    identity: Identity,
    regions: Vec<Vec<u8>>,
}

impl World {
    pub fn back_up(&self) -> Backup {
        Backup { objects: self.store.objects.clone(), documents: self.store.documents.clone() }
    }

    /// The checker cannot follow a store that goes back, so the caller checks what is read from here on.
    pub fn put_back(&mut self, backup: &Backup) {
        self.stop_checking();
        self.store.objects.clone_from(&backup.objects);
        self.store.documents.clone_from(&backup.documents);
    }

    /// For a script that is about to change the log's history in the store.
    pub fn stop_checking(&mut self) {
        self.checker.is_off = true;
    }

    /// Makes the one copy of the store, which nobody checks.
    pub fn copy_store(&mut self) {
        let Backup { objects, documents } = self.back_up();
        self.copy = Store { objects, documents, ..Store::default() };
    }

    /// From now on, the process's requests go to the copy, or no longer do. A node is restarted for that.
    pub fn use_copy(&mut self, process: Process, uses_copy: bool) {
        let is_node = matches!(self.machines[process.0].role, Role::Host(_));
        if is_node {
            self.crash(process);
            self.host(process).has_strayed = true;
            self.checker.has_stray_node = true;
        }
        self.machines[process.0].uses_copy = uses_copy;
        self.start(process);
    }

    /// A client of the copy takes the log over, and appends for a while.
    pub fn drill(&mut self, process: Process, log: &LogRef, records: usize) {
        let now = self.now;
        let writer = Writer::new(log.clone(), true, &mut self.rng);
        let handle = self.alive(process).start(now, writer);
        self.pump(process);
        let patience = 30 * (self.store.latency + self.network.latency + self.config.disk_latency);
        self.run_until(patience, |world| world.alive(process).get(&handle).opened().is_some());
        for _ in 0..records {
            let now = self.now;
            let payload = self.payload(30);
            self.alive(process).with(now, &handle, |writer, cx| {
                let _ = writer.append(cx, &payload);
                writer.hurry(cx, Lsn::MAX);
            });
        }
        self.pump(process);
    }

    /// Has every node read the registry, as a real one does every few seconds.
    pub fn refresh_nodes(&mut self) {
        for index in 0..self.machines.len() {
            if let Role::Host(host) = &mut self.machines[index].role {
                host.policy_keeper.wants_refresh = true;
                self.attend(Process(index));
            }
        }
    }

    pub fn take_snapshot(&mut self, node: Process) -> Snapshot {
        let host = self.host(node);
        let regions = host.regions.iter().map(|region| region.disk.bytes.clone()).collect();
        Snapshot { identity: host.identity.clone(), regions }
    }

    /// Leaves the node stopped.
    pub fn restore_snapshot(&mut self, node: Process, snapshot: Snapshot) {
        self.crash(node);
        self.note(|| format!("{node:?} gets an old disk"));
        let host = self.host(node);
        host.regions.iter_mut().zip(snapshot.regions).for_each(|(region, bytes)| region.disk.bytes = bytes);
        let id = snapshot.identity.node_id;
        host.identity = snapshot.identity;
        self.promises.void(id);
        self.stats.snapshots += 1;
    }
}
