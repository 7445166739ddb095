//! Hashing a backup's chunks, and packing and uploading those that its base lacks.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::mpsc::{self, SyncSender};

use btrlog::ErrorKind;
use btrlog_io::in_parallel;

use super::base::Base;
use super::files::{Files, Item};
use crate::archive::{Archive, CHUNK_SIZE, Chunk, Entry, Folder, ListWriter, Need, PACK_SIZE, Pack};
use crate::server::BackupPart;
use crate::{Error, Event, Observer, Result};

const LEVEL: i32 = 3;
/// A thread takes this much at a time.
const BATCH_SIZE: usize = 2 << 20;
const BATCH_ITEMS_MAX: usize = 4096;

#[derive(Debug)]
pub struct Uploaded {
    /// Of all files, before compression.
    pub size: u64,
    /// What has been added to the store.
    pub bytes: u64,
    pub file_parts: u32,
    pub need_parts: u32,
    pub needs: Vec<Need>,
}

/// The items in order, each chunk with the base's at that place, and the chunks' bytes.
type Batch = (Vec<(Item, Option<Chunk>)>, Vec<u8>);

enum Examined {
    Known(Entry),
    New { hash: [u8; 32], size: u32, frame: Vec<u8> },
}

/// Returns the buffer too, to be filled again.
fn examine((items, buffer): Batch) -> Result<(Vec<Examined>, Vec<u8>)> {
    let mut compressor = zstd::bulk::Compressor::new(LEVEL).map_err(Error::compression)?;
    let (mut examined, mut rest) = (Vec::new(), &buffer[..]);
    let mut frame = Vec::with_capacity(zstd::zstd_safe::compress_bound(CHUNK_SIZE));
    for (item, old) in items {
        examined.push(match item {
            Item::Name(entry) => Examined::Known(entry),
            Item::Chunk(size) => {
                let bytes = rest.split_off(..size).expect("the buffer has each chunk");
                let hash = *blake3::hash(bytes).as_bytes();
                match old.filter(|old| old.hash == hash) {
                    Some(old) => Examined::Known(Entry::Chunk(old)),
                    None => {
                        compressor.compress_to_buffer(bytes, &mut frame).map_err(Error::compression)?;
                        Examined::New { hash, size: size as u32, frame: frame.clone() }
                    }
                }
            }
        });
    }
    Ok((examined, buffer))
}

struct Packer<'a> {
    /// The pack that is being filled, and its bytes.
    pack: Pack,
    frames: Vec<u8>,
    full_packs: SyncSender<(Pack, Vec<u8>)>,
    files: ListWriter<'a, Entry>,
    /// How many bytes of each pack are in use.
    used: BTreeMap<Pack, u32>,
    size: u64,
}

impl Packer<'_> {
    fn add(&mut self, examined: Examined) -> Result<()> {
        let entry = match examined {
            Examined::Known(entry) => entry,
            Examined::New { hash, size, frame } => {
                let (offset, length) = (self.frames.len() as u32, frame.len() as u32);
                self.frames.extend_from_slice(&frame);
                Entry::Chunk(Chunk { hash, size, pack: self.pack, offset, length })
            }
        };
        if let Entry::Chunk(chunk) = &entry {
            let used = self.used.entry(chunk.pack).or_default();
            *used = used.saturating_add(chunk.length);
            self.size += u64::from(chunk.size);
        }
        if self.frames.len() >= PACK_SIZE {
            self.close_pack()?;
        }
        self.files.push(&entry)
    }

    fn close_pack(&mut self) -> Result<()> {
        if !self.frames.is_empty() {
            let sent = self.full_packs.send((self.pack, std::mem::take(&mut self.frames)));
            sent.map_err(|_| Error::new(ErrorKind::Other, "an upload has failed"))?;
            self.pack.number += 1;
        }
        Ok(())
    }
}

/// `old` has the base's chunks for the rest of the last file.
fn next_batch(
    files: &mut Files<impl FnMut() -> Result<BackupPart>>,
    base: &mut Base,
    old: &mut Range<u64>,
    mut buffer: Vec<u8>,
) -> Result<Option<Batch>> {
    let mut items = Vec::new();
    buffer.clear();
    buffer.reserve(BATCH_SIZE + CHUNK_SIZE);
    while buffer.len() < BATCH_SIZE && items.len() < BATCH_ITEMS_MAX {
        let Some(item) = files.next(&mut buffer)? else { break };
        let chunk = match &item {
            Item::Name(Entry::File(name)) => {
                *old = base.find(files.tars.last(), name);
                None
            }
            Item::Name(_) => None,
            Item::Chunk(_) => old.next().map(|index| base.chunk(index)).transpose()?.flatten(),
        };
        items.push((item, chunk));
    }
    Ok((!items.is_empty()).then_some((items, buffer)))
}

pub fn upload(
    archive: &Archive,
    folder: Folder,
    mut base: Base,
    files: &mut Files<impl FnMut() -> Result<BackupPart>>,
    observe: Observer<'_>,
) -> Result<Uploaded> {
    let (full_packs, queue) = mpsc::sync_channel(0);
    let (pack, list) = (Pack { folder, number: 0 }, ListWriter::new(archive, folder));
    let mut packer = Packer { pack, frames: Vec::new(), full_packs, files: list, used: BTreeMap::new(), size: 0 };
    let (list, used, size) = std::thread::scope(|scope| {
        let put = |(pack, bytes)| archive.put_pack(pack, bytes);
        let put_all = move || in_parallel(queue.into_iter().map(Ok), put, Ok, Error::no_thread);
        let uploader = std::thread::Builder::new().spawn_scoped(scope, put_all).map_err(Error::no_thread)?;

        let (buffers, mut old) = (RefCell::new(Vec::new()), 0..0);
        let batches = std::iter::from_fn(|| {
            next_batch(files, &mut base, &mut old, buffers.borrow_mut().pop().unwrap_or_default()).transpose()
        });
        let add = |(examined, buffer): (Vec<Examined>, Vec<u8>)| {
            buffers.borrow_mut().push(buffer);
            examined.into_iter().try_for_each(|it| packer.add(it))?;
            observe(Event::Copied(packer.size));
            Ok(())
        };
        let packed = in_parallel(batches, examine, add, Error::no_thread).and_then(|()| packer.close_pack());
        let Packer { full_packs, files: list, used, size, .. } = packer;
        drop(full_packs);
        // The uploader's error comes first, since it is the cause of the packer's.
        uploader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        packed.map(|()| (list, used, size))
    })?;

    let need = |(pack, used)| Need { pack, size: base.packs.get(&pack).copied().unwrap_or(used), used };
    let needs: Vec<Need> = used.into_iter().map(need).collect();
    let (file_parts, file_bytes) = list.finish()?;
    let mut list = ListWriter::new(archive, folder);
    needs.iter().try_for_each(|need| list.push(need))?;
    let (need_parts, need_bytes) = list.finish()?;
    let own: u64 = needs.iter().filter(|need| need.pack.folder == folder).map(|need| u64::from(need.size)).sum();
    Ok(Uploaded { size, bytes: own + file_bytes + need_bytes, file_parts, need_parts, needs })
}
