//! Real state machines on a store, a disk and a network that live in memory and never fail.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use btrlog_proto::client::Client;
use btrlog_proto::format::document::Document;
use btrlog_proto::format::keys;
use btrlog_proto::format::registry::Registry;
use btrlog_proto::journal::{self, BLOCK_SIZE, Entry, Geometry, HEAD_SIZE, Recovered, Recovery};
use btrlog_proto::net::Outbox;
use btrlog_proto::node::{self, Capacity, Outboxes, Policy, Replay, ThreadPlace, Worker};
use btrlog_proto::runtime;
use btrlog_proto::secure::{Secret, Secrets};
use btrlog_proto::store::{self, Request, Response, Version};
use btrlog_proto::{Instant, NodeId, Nonce, Rng, Time};
use bytes::Bytes;

pub const GEOMETRY: Geometry = Geometry { nonce: Nonce(0x0123_4567_89ab_cdef), blocks: 24 };
const CAPACITY: Capacity = Capacity { size: 26 * BLOCK_SIZE as u64, record_size: 8 << 10 };

/// Node `n` is at `address(n)`, and the client at `address(0)`.
pub fn address(host: u8) -> SocketAddr {
    SocketAddr::from(([192, 0, 2, host], 7000))
}

pub fn blank_disk(geometry: Geometry) -> Vec<u8> {
    let mut disk = vec![0; geometry.size() as usize];
    journal::format(geometry.nonce, &mut disk[..HEAD_SIZE]);
    disk
}

pub fn recover(disk: &[u8], trusted_from: u64, mut replay: impl FnMut(Entry<'_>, u64)) -> Recovered {
    let (mut recovery, mut total) = (Recovery::new(Geometry::new(GEOMETRY.nonce, disk.len() as u64), trusted_from), 0);
    while let Some((offset, size)) = recovery.poll_read(5 * BLOCK_SIZE) {
        total += size;
        assert!(total <= 2 * disk.len(), "recovery reads the disk at most twice");
        recovery.handle_read(&disk[offset as usize..][..size], &mut replay);
    }
    recovery.finish()
}

#[derive(Clone, Debug, Default)]
pub struct Store(pub BTreeMap<String, Bytes>);

impl Store {
    fn serve(&mut self, request: Request) -> Response {
        let version = |body: &Bytes| Version(crc32c::crc32c(body).to_string());
        match request {
            Request::Get { key, .. } => self.0.get(&key).cloned().map_or(Response::Missing, Response::Object),
            Request::GetPart { key, range } => self.0.get(&key).map_or(Response::Missing, |object| {
                let [start, end] = [range.start, range.end].map(|at| object.len().min(at as usize));
                Response::Object(object.slice(start..end))
            }),
            Request::Compute(job) => job.run(),
            Request::Create { key, .. } if self.0.contains_key(&key) => Response::Exists,
            Request::Create { key, body } => {
                self.0.insert(key, body.concat().into());
                Response::Created
            }
            Request::Delete { key } => {
                self.0.remove(&key);
                Response::Deleted
            }
            Request::Load { key } | Request::Reload { key, .. } => match self.0.get(&key) {
                Some(body) => Response::Document { body: body.clone(), version: version(body) },
                None => Response::Missing,
            },
            Request::Swap { key, expected, .. } if self.0.get(&key).map(version) != expected => Response::Conflict,
            Request::Swap { key, body, .. } => {
                self.0.insert(key, body.clone());
                Response::Swapped(version(&body))
            }
            Request::List { prefix, after, limit } => {
                let found = self.0.iter().filter(|(key, _)| key.starts_with(&prefix) && Some(*key) > after.as_ref());
                let entries = found.map(|(key, body)| store::Entry {
                    key: key.clone(),
                    size: body.len() as u64,
                    written_at: Default::default(),
                });
                Response::Listed(entries.take(limit).collect())
            }
            Request::Folders { prefix } => {
                let start = prefix.rfind('/').map_or(0, |at| at + 1);
                let found = self.0.keys().filter(|key| key.starts_with(&prefix));
                let folders: BTreeSet<_> = found.filter_map(|key| Some(key[start..].split_once('/')?.0)).collect();
                Response::Folders(folders.into_iter().map(String::from).collect())
            }
        }
    }

    /// Does what a driver does for a node that is about to forget logs.
    fn raise_count(&mut self, now: Instant, node: &mut Worker) {
        let count = node.load().forgettings + 1;
        if let Some(stored) = self.0.get_mut(keys::REGISTRY) {
            let mut registry = Registry::decode(keys::REGISTRY, stored).expect("the harnesses store sound ones");
            for entry in registry.nodes.iter_mut().filter(|entry| entry.member.id == node.id()) {
                entry.forgettings = entry.forgettings.max(count);
            }
            *stored = registry.encode();
        }
        node.handle_policy(now, Policy::default().checked(count).into());
    }
}

/// Node 1 has a journal and forgets closed logs at once, node 2 has only memory, and any other node is silent.
#[derive(Debug)]
pub struct Rig {
    pub now: Instant,
    pub client: Client,
    pub nodes: [Worker; 2],
    pub disk: Vec<u8>,
    pub store: Store,
    /// Sender, destination and bytes of what the last round sent. The next round delivers it.
    pub in_flight: Vec<(SocketAddr, SocketAddr, Vec<u8>)>,
    buffer: Vec<u8>,
}

impl Rig {
    pub fn new(store: Store) -> Rig {
        Rig::on_disk(store, blank_disk(GEOMETRY), 0)
    }

    pub fn on_disk(store: Store, disk: Vec<u8>, trusted_from: u64) -> Rig {
        let (now, second) = (Instant(1), Duration::from_secs(1));
        let mut replay = Replay::new(CAPACITY);
        let recovered = recover(&disk, trusted_from, |entry, block| replay.add(entry, block));
        // Short, so that a few rounds reach the archivist's work.
        let settings = node::Settings {
            flush_age: 2 * second,
            degraded_flush_age: second,
            stagger: second,
            janitor_patience: 2 * second,
            tidy_delay: second,
            ..node::Settings::default()
        };
        let node = |id, replay, ring| {
            let settings = node::Settings { is_forgetful: id == 1, ..settings.clone() };
            let mut node = Worker::new(now, NodeId(id), settings, ThreadPlace::ONLY, replay, ring, Rng::from_seed(id));
            node.handle_policy(now, Policy::default().checked(0).into());
            node
        };
        let nodes = [node(1, replay, Some(recovered.journal)), node(2, Replay::new(CAPACITY), None)];
        let mut client = Client::new(
            runtime::Settings { timeout: 2 * second, parted_size_min: 1, ..Default::default() },
            Rng::from_seed(0),
        );
        client.handle_clock(now, Time(1_900_000_000_000_000));
        Rig { now, client, nodes, disk, store, in_flight: Vec::new(), buffer: vec![0; 4 * BLOCK_SIZE] }
    }

    /// Delivers what is in flight, lets `pause` pass, and does what the state machines ask for.
    pub fn round(&mut self, pause: Duration) {
        for (from, to, bytes) in std::mem::take(&mut self.in_flight) {
            if to == address(0) {
                self.client.handle_datagram(self.now, &bytes);
            } else if let Some(at) = (0..2).find(|&at| to == address(at + 1)) {
                self.nodes[usize::from(at)].handle_datagram(self.now, from, &bytes);
            }
        }
        self.now = self.now + pause;
        let (now, mut outbox) = (self.now, Outboxes::default());
        let mut send = |host, outbox: &mut Outbox| {
            self.in_flight.extend(outbox.iter().map(|(to, bytes)| (address(host), to, bytes.to_vec())));
            outbox.clear();
        };
        for (host, node) in (1..).zip(&mut self.nodes) {
            if node.poll_timeout() <= now {
                node.handle_timeout(now);
            }
            for (ticket, request) in std::iter::from_fn(|| node.poll_store()).collect::<Vec<_>>() {
                node.handle_store(now, ticket, Ok(self.store.serve(request)));
            }
            if node.wants_count_raised() {
                self.store.raise_count(now, node);
            }
            assert!(node.poll_mail().is_none(), "a node's only thread has nobody to write to");
            if let Some(write) = node.poll_write(now, &mut self.buffer) {
                self.disk[write.offset as usize..][..write.size].copy_from_slice(&self.buffer[..write.size]);
                node.handle_written(now);
            }
            answer_paths(node.client());
            node.poll_transmit(now, &mut outbox);
            send(host, &mut outbox.own);
        }
        if self.client.poll_timeout() <= now {
            self.client.handle_timeout(now);
        }
        for (ticket, request) in std::iter::from_fn(|| self.client.poll_store()).collect::<Vec<_>>() {
            self.client.handle_store(now, ticket, Ok(self.store.serve(request)));
        }
        answer_paths(&mut self.client);
        self.client.poll_transmit(now, &mut outbox.own);
        send(0, &mut outbox.own);
    }

    /// Runs rounds until `is_done`. The limit lies far beyond every timeout, so reaching it means an endless loop.
    pub fn run_until(&mut self, mut is_done: impl FnMut(&mut Rig) -> bool) {
        for round in 0..5000 {
            if is_done(self) {
                return;
            }
            self.round(Duration::from_millis(if round < 20 { 1 } else { 50 }));
        }
        panic!("a task never ends: {:?}", self.client);
    }
}

pub fn secret() -> Secret {
    Secret::from_bytes(std::array::from_fn(|index| index as u8))
}

/// Node 1, with only memory.
pub fn node_with_secret() -> Worker {
    let (now, replay) = (Instant(1), Replay::new(CAPACITY));
    let mut node =
        Worker::new(now, NodeId(1), node::Settings::default(), ThreadPlace::ONLY, replay, None, Rng::from_seed(1));
    let policy = Policy::default().succeed(Some(Secrets(vec![secret()])), &Registry::default());
    node.handle_policy(now, policy.checked(0).into());
    node
}

fn answer_paths(client: &mut Client) {
    while let Some(address) = client.poll_path() {
        client.handle_path(address, Some(1024));
    }
}
