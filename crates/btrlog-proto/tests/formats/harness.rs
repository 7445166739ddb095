//! What the fuzz targets and the property tests run. Any input must return without a panic.
//!
//! Each harness tries its input as it is, and again with repaired checksums. It returns whether the input got past
//! the parser, so that a test can tell that it is not knocking at a closed door.

use std::task::Poll;
use std::time::Duration;

use btrlog_proto::admin::{Recall, Repair, Seek, Trim, Verify};
use btrlog_proto::format::document::Document;
use btrlog_proto::format::keys::{self, LogRef, ObjectKey, SegmentKey};
use btrlog_proto::format::manifest::Manifest;
use btrlog_proto::format::name::LogName;
use btrlog_proto::format::registry::Registry;
use btrlog_proto::format::segment::{self, Batch, Packing, Records};
use btrlog_proto::journal::BLOCK_SIZE;
use btrlog_proto::node::Identity;
use btrlog_proto::reader::{Extension, Reader, Selection};
use btrlog_proto::runtime::{Handle, Machine, Operation};
use btrlog_proto::tidy::Tidy;
use btrlog_proto::transition::{Goal, Transition};
use btrlog_proto::wire::Datagram;
use btrlog_proto::writer::Writer;
use btrlog_proto::{Epoch, LogId, Lsn, NodeId, Nonce, Result};
use bytes::Bytes;

use crate::repair::{self, field};
use crate::rig::{self, GEOMETRY, Rig, Store};
use crate::samples;
use btrlog_proto::format::consumer::Position;
use btrlog_proto::format::lease::LeaseDocument;

/// A list of pieces, each a control byte, a 16-bit size and that many bytes.
type Pieces = Vec<(u8, Vec<u8>)>;

pub fn split(mut input: &[u8]) -> Pieces {
    let next = || {
        let header = input.split_off(..3)?;
        Some((header[0], input.split_off(..input.len().min(field(header, 1, 2) as usize))?.to_vec()))
    };
    std::iter::from_fn(next).take(64).collect()
}

pub fn join(pieces: Pieces) -> Vec<u8> {
    let piece =
        |(control, bytes): (u8, Vec<u8>)| [&[control][..], &(bytes.len() as u16).to_le_bytes(), &bytes].concat();
    pieces.into_iter().flat_map(piece).collect()
}

fn raw_and_repaired(raw: Pieces, repair: fn(&mut [u8]), run: impl Fn(&Pieces) -> bool) -> bool {
    let mut repaired = raw.clone();
    repaired.iter_mut().for_each(|(_, bytes)| repair(bytes));
    (repaired != raw && run(&raw)) | run(&repaired)
}

/// A rig with a writer that has an open epoch, and a reader that follows it.
///
/// Its store has the log of [`samples::manifest`] too, so that a node joins that when a forgery asks it to.
#[derive(Debug)]
pub struct Scene {
    pub rig: Rig,
    pub writer: Handle<Writer>,
    reader: Handle<Reader>,
    pub repairs: Vec<Handle<Operation<Repair>>>,
}

impl Scene {
    pub const LOSE: u8 = 4;
    pub const APPEND: u8 = 8;
    pub const APPEND_LARGE: u8 = 16;
    pub const FENCE: u8 = 32;
    pub const CLOSE: u8 = 64;
    /// Puts the log's first manifest back, and repairs it. With `FENCE`, it forces that instead.
    pub const REPAIR: u8 = 128;

    pub fn log() -> LogRef {
        LogRef { name: LogName::new("live").unwrap(), id: LogId(0x77) }
    }

    fn put_first_manifest(store: &mut Store) {
        let LogRef { name, id } = Scene::log();
        store.0.insert(keys::manifest(&name), Manifest::new(id, samples::SETTINGS).encode());
    }

    pub fn start() -> Scene {
        let mut rig = Rig::new(samples::store(&samples::manifest()));
        Scene::put_first_manifest(&mut rig.store);
        let writer = Writer::new(Scene::log(), false, rig.client.rng());
        let writer = rig.client.start(rig.now, writer);
        rig.run_until(|rig| rig.client.get(&writer).opened().is_some());
        assert_eq!(rig.client.get(&writer).opened(), Some(Ok(())));
        assert!(rig.nodes.iter().all(|node| node.load().open_logs == 1), "the nodes have joined the epoch");
        let reader = start_reader(&mut rig, Scene::log(), Extension::Follow);
        Scene { rig, writer, reader, repairs: Vec::new() }
    }

    /// One round. The low two bits of `control` choose its pause, and the others what happens first.
    pub fn step(&mut self, control: u8) {
        let Scene { rig, writer, reader, repairs } = self;
        if control & Scene::LOSE != 0 {
            rig.in_flight.clear();
        }
        for (_, size) in [(Scene::APPEND, 9), (Scene::APPEND_LARGE, 1500)].iter().filter(|it| control & it.0 != 0) {
            // Forged datagrams may well have ended this writer.
            let _ = rig.client.with(rig.now, writer, |writer, cx| writer.append(cx, &vec![b'x'; *size]));
        }
        if control & Scene::FENCE != 0 {
            rig.client.run(rig.now, Transition::new(Scene::log(), Goal::Fence { force: control & Scene::REPAIR != 0 }));
        } else if control & Scene::REPAIR != 0 {
            Scene::put_first_manifest(&mut rig.store);
            repairs.push(rig.client.run(rig.now, Repair::new(Scene::log().name)));
            rig.client.run(rig.now, Recall::new(NodeId(1), vec![1], &samples::registry()));
        }
        if control & Scene::CLOSE != 0 {
            rig.client.with(rig.now, writer, Writer::close);
        }
        rig.round(Duration::from_micros([10, 5_000, 300_000, 2_500_000][usize::from(control & 3)]));
        read(rig, reader);
    }
}

fn start_reader(rig: &mut Rig, log: LogRef, extension: Extension) -> Handle<Reader> {
    rig.client.start(rig.now, Reader::new(log, Selection { from: None, until: Lsn::MAX, extension }, None))
}

/// Takes what a reader has. Returns whether it has ended or failed.
fn read(rig: &mut Rig, reader: &Handle<Reader>) -> bool {
    loop {
        match rig.client.with(rig.now, reader, Reader::next_batch) {
            Poll::Pending => return false,
            Poll::Ready(Ok(Some(batch))) if payloads(batch.clone()).is_some() => {}
            Poll::Ready(_) => return true,
        }
    }
}

pub fn payloads(mut batch: Batch) -> Option<Vec<(Lsn, Bytes)>> {
    let mut payloads = Vec::new();
    while let Some((lsn, record)) = batch.next_record().ok()? {
        let content = record.content();
        assert!(content.headers().all(|(name, value)| name.len() + value.len() < content.headers.len()));
        payloads.push((lsn, Bytes::copy_from_slice(content.data)));
    }
    Some(payloads)
}

pub fn finish<M: Machine>(rig: &mut Rig, machine: M) -> Result<M::Output> {
    let handle = rig.client.run(rig.now, machine);
    await_result(rig, &handle)
}

pub fn await_result<M: Machine>(rig: &mut Rig, handle: &Handle<Operation<M>>) -> Result<M::Output> {
    let mut result = None;
    rig.run_until(|rig| {
        result = rig.client.result(handle);
        result.is_some()
    });
    result.expect("it has just been found")
}

/// Reads, searches, checks and tidies a log, and sees that each comes to an end.
fn visit(rig: &mut Rig, log: &LogRef) {
    // A whole scan stops at the audit's first objection, and a partial one reads on.
    for extension in [Extension::Whole, Extension::Partial] {
        let reader = start_reader(rig, log.clone(), extension);
        rig.run_until(|rig| read(rig, &reader));
        rig.client.remove(reader.id());
    }
    let _ = finish(rig, Seek::new(log.clone(), samples::TIME, None));
    let _ = finish(rig, Verify::new(log.clone()));
    let _ = finish(rig, Tidy::new(log.name.clone()));
}

/// A lease may take an hour to wait out, which would look like an endless loop.
fn with_short_waits(mut manifest: Manifest) -> Manifest {
    manifest.grace_millis = manifest.grace_millis.min(1000);
    manifest
        .holder
        .iter_mut()
        .flat_map(|holder| &mut holder.lease_millis)
        .for_each(|millis| *millis = 1000.min(*millis));
    manifest
}

/// Takes a log over, appends and closes, and sees that this comes to an end, good or bad. Returns the commit point.
pub fn write(rig: &mut Rig, log: &LogRef) -> Lsn {
    let writer = Writer::new(log.clone(), true, rig.client.rng());
    let writer = rig.client.start(rig.now, writer);
    rig.run_until(|rig| rig.client.get(&writer).opened().is_some());
    for _ in 0..3 {
        let _ = rig.client.with(rig.now, &writer, |writer, cx| writer.append(cx, b"hi"));
    }
    rig.client.with(rig.now, &writer, Writer::close);
    rig.run_until(|rig| rig.client.get(&writer).is_finished());
    rig.client.get(&writer).commit()
}

/// Each piece is a datagram for the nodes and the client, and its control byte goes to [`Scene::step`].
pub fn datagram(input: &[u8]) -> bool {
    raw_and_repaired(split(input), repair::datagram, |pieces| {
        let (mut scene, mut guarded, mut is_parsed) = (Scene::start(), rig::node_with_secret(), false);
        for (control, bytes) in pieces {
            for frame in Datagram::parse(bytes).into_iter().flatten().flatten() {
                let mut encoded = Vec::new();
                frame.encode(&mut encoded);
                assert!(bytes.windows(encoded.len()).any(|sent| sent == encoded), "a frame has one encoding");
                is_parsed = true;
            }
            let rig = &mut scene.rig;
            rig.nodes.iter_mut().for_each(|node| node.handle_datagram(rig.now, rig::address(0), bytes));
            rig.client.handle_datagram(rig.now, bytes);
            guarded.handle_datagram(rig.now, rig::address(0), bytes);
            scene.step(*control);
        }
        [0, 0, 1, 2, 3, 0, 0, 0, 0, 0].into_iter().for_each(|control| scene.step(control));
        scene.repairs.iter().for_each(|repair| _ = await_result(&mut scene.rig, repair));
        assert!(!rig::recover(&scene.rig.disk, 0, |_, _| {}).is_damaged, "no datagram damages a journal");
        let is_untouched = guarded.replicas().count() == 0 && guarded.poll_store().is_none();
        assert!(is_untouched, "nothing gets past a secret without a key");
        is_parsed
    })
}

/// Sends node 1 a request of each kind, and gives it the time to close the epoch and to forget it.
pub fn pester(rig: &mut Rig) {
    let pauses = [0, 0, 60, 0, 2500, 0, 0, 0, 2500, 0, 0, 0, 0, 0, 0, 0];
    for (pause, request) in pauses.into_iter().zip(samples::requests()) {
        rig.round(Duration::from_millis(pause));
        rig.nodes[0].handle_datagram(rig.now, rig::address(0), &request);
    }
    (0..60).for_each(|round| rig.round(Duration::from_millis(if round % 5 == 4 { 600 } else { 1 })));
}

/// The first piece is the identity's `trusted_from`. Each other is the start of the block that its control byte names.
pub fn journal(input: &[u8]) -> bool {
    let mut pieces = split(input).into_iter();
    let trusted_from = pieces.next().map_or(0, |(_, bytes)| field(&bytes, 0, 8) % (1 << 60));
    let blocks = pieces.map(|(place, mut block)| {
        block.resize(BLOCK_SIZE, 0);
        (place, block)
    });
    raw_and_repaired(blocks.collect(), repair::block, |blocks| {
        let mut disk = vec![0; GEOMETRY.size() as usize];
        for (place, block) in blocks {
            let at = usize::from(*place) * BLOCK_SIZE % disk.len();
            disk[at..][..BLOCK_SIZE].copy_from_slice(block);
        }
        let mut rig = Rig::on_disk(samples::store(&samples::manifest()), disk, trusted_from);
        let is_parsed = rig.nodes[0].replicas().next().is_some();
        pester(&mut rig);
        rig.nodes[0].poll_stop();
        rig.round(Duration::ZERO);
        is_parsed
    })
}

/// The first and the last LSN of a key, then the object under it. It is tried as a slot and as a tail too.
pub fn segment(input: &[u8]) -> bool {
    let (log, lsns) = (samples::log(), Lsn(field(input, 0, 8))..Lsn(field(input, 8, 8).saturating_add(1)));
    let key = log.segment(&SegmentKey::untimed(lsns.clone(), Epoch(2)));
    if keys::parse(&keys::folder(&log.name), &key).is_none() {
        return false;
    }
    raw_and_repaired(vec![(0, input.get(16..).unwrap_or_default().to_vec())], repair::segment, |pieces| {
        let object = Bytes::from(pieces[0].1.clone());
        let mut store = samples::store(&Manifest { trim_lsn: Lsn(7), ..samples::bucket_manifest() });
        store.0.insert(log.slot(Epoch(2), 0), object.clone());
        let mut rig = Rig::new(store);
        visit(&mut rig, &log);
        let _ = finish(&mut rig, Transition::new(log.clone(), Goal::Fence { force: true }));
        // With no manifest to say what they hold, a repair goes by their own headers.
        for orphan in [log.slot(Epoch(2), 0), log.tail(Epoch(2), Nonce(0xb))] {
            let _ = finish(&mut Rig::new(Store([(orphan, object.clone())].into())), Repair::new(log.name.clone()));
        }
        let Ok(batches) = segment::decode(&key, &object, log.id, lsns.clone()) else { return false };
        for batch in
            batches.iter().flat_map(|it| [0, 1].map(|skip| it.clone().clip(it.wanted().start + skip..Lsn::MAX)))
        {
            let Some(batch) = batch else { continue };
            let (wanted, records) = (batch.wanted(), payloads(batch.clone()));
            let copied = batch.into_section().ok().and_then(|section| {
                let records = Records { log: log.id, first: wanted.start, sections: vec![section] };
                let copy = records.encode(Packing { block_size: usize::MAX, ..Packing::default() }).concat().into();
                payloads(segment::decode(&key, &copy, log.id, wanted).expect("a copy decodes").remove(0))
            });
            assert_eq!(copied, records, "copying keeps intact records and refuses others");
        }
        // Tidying merges no fewer than eight objects.
        let neighbours = (0..7).map(|at| SegmentKey::untimed(lsns.end + at..lsns.end + at + 1, Epoch(2)));
        let (trim_lsn, next_lsn) = (lsns.start, lsns.end + 7);
        let manifest = Manifest { trim_lsn, next_lsn, epoch: Epoch(2), ..Manifest::new(log.id, samples::SETTINGS) };
        if manifest.is_consistent() {
            let mut store = samples::store(&manifest);
            store.0.insert(key.clone(), object);
            store.0.extend(neighbours.map(|key| (log.segment(&key), samples::object(log.id, &key))));
            let mut rig = Rig::new(store);
            visit(&mut rig, &log);
            let _ = finish(&mut rig, Trim::new(log.clone(), lsns.end - 1, None));
        }
        true
    })
}

/// A byte that chooses a goal and a kind of repair, then texts separated by NUL. Each is tried as every document, as a
/// name and as a key.
pub fn manifest(input: &[u8]) -> bool {
    let Some((&choice, texts)) = input.split_first() else { return false };
    let texts = texts.split(|&byte| byte == 0).take(32).map(|text| (0, text.to_vec())).collect();
    raw_and_repaired(texts, repair::document, |texts| {
        let (mut store, mut found) = (samples::store(&samples::manifest()), None);
        for (_, text) in texts {
            document::<Identity>(text);
            store.0.extend(document::<Registry>(text).map(|registry| (keys::REGISTRY.into(), registry.encode())));
            document::<LeaseDocument>(text);
            found = found.or(document::<Manifest>(text).map(with_short_waits));
            str::from_utf8(text).into_iter().for_each(|text| name_or_key(text, &mut store));
        }
        let stored = found.as_ref().map_or(Bytes::from("damaged"), Document::encode);
        store.0.insert(keys::manifest(&samples::log().name), stored);
        let kind = [|it| it, Repair::forced, Repair::detaching][usize::from(choice) % 3];
        let _ = finish(&mut Rig::new(store.clone()), kind(Repair::new(samples::log().name)));
        let Some(manifest) = found else { return false };
        let log = LogRef { id: manifest.log_id, ..samples::log() };
        let (owner, epoch) = (manifest.owner.unwrap_or_default(), manifest.epoch);
        let goals = [
            Goal::Open { owner: Nonce(9), take_over: true, term: 0 },
            Goal::Resume { owner, epoch },
            Goal::Release { owner },
            Goal::Close { epoch },
            Goal::Fence { force: false },
            Goal::Fence { force: true },
            Goal::Delete,
        ];
        let mut rig = Rig::new(store);
        visit(&mut rig, &log);
        let _ = finish(&mut rig, Transition::new(log.clone(), goals[usize::from(choice) % goals.len()]));
        write(&mut rig, &log);
        let _ = finish(&mut rig, Tidy::new(log.name));
        true
    })
}

fn document<D: Document + PartialEq>(text: &[u8]) -> Option<D> {
    let document = D::decode("input", text).ok()?;
    assert!(D::decode("copy", &document.encode()).is_ok_and(|copy| copy == document), "a document survives a copy");
    Some(document)
}

/// A key that parses gets an object, so that whoever lists it goes on to read it.
fn name_or_key(text: &str, store: &mut Store) {
    if let Ok(name) = LogName::new(text) {
        let key = keys::manifest(&name);
        assert!(key.split('/').all(|part| (1..=255).contains(&part.len()) && !part.starts_with('.')), "{key}");
        let folder = key.strip_suffix("@log/manifest").expect("it is a manifest's key");
        let is_shard = |index: &str| index.parse::<usize>().is_ok() && text.ends_with(&format!("/@{index}"));
        assert!(folder.split_once('@').is_none_or(|(_, index)| is_shard(index)), "{key}");
    }
    let object = match keys::parse(&keys::folder(&samples::log().name), text) {
        Some((id, ObjectKey::Segment(key))) => samples::object(id, &key),
        Some((id, ObjectKey::Tail(epoch, _))) => samples::object(id, &SegmentKey::untimed(samples::TAIL, epoch)),
        Some((_, ObjectKey::Slot(_, number))) => samples::slot(number),
        Some((_, ObjectKey::Blob(_, id))) => samples::blob(id),
        Some((_, ObjectKey::Attachment)) if Position::parse(&samples::log(), text).is_some() => Bytes::new(),
        Some((_, ObjectKey::Attachment)) | None => return,
    };
    store.0.insert(text.into(), object);
}
