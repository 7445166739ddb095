//! The objects that hold the chunks of backups, and which of them may go.

use std::collections::BTreeSet;
use std::fmt;

use btrlog::ErrorKind;
use serde::{Deserialize, Serialize};

use super::manifest::{CHUNK_SIZE, Chunk, Need};
use super::{Archive, Catalog};
use crate::{Error, Event, Observer, Result};

const ROOT: &str = "chunks/";
/// A pack is closed once it has this many bytes.
pub const PACK_SIZE: usize = 8 << 20;
/// A restore or a check has this many requests in flight.
pub const READS_MAX: usize = 16;
/// Skipping fewer bytes than this is not worth another request.
const GAP_MAX: u64 = 64 << 10;
/// The most that one request stands for after decompression, so that all cores have work.
const RUN_SIZE_MAX: u64 = 16 << 20;

/// Where one attempt at a backup puts its objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Folder {
    /// The catalog's revision when the attempt began.
    pub serial: u64,
    /// The backup's id. A catalog that was put back from a copy may give a serial again.
    pub id: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pack {
    pub folder: Folder,
    pub number: u32,
}

impl fmt::Display for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{ROOT}{:016X}-{:016x}/", self.serial, self.id)
    }
}

impl From<Folder> for String {
    fn from(folder: Folder) -> String {
        folder.to_string()
    }
}

impl TryFrom<String> for Folder {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Folder, Self::Error> {
        split(&text).filter(|it| it.1.is_empty()).map(|it| it.0).ok_or("a backup's folder is malformed")
    }
}

/// An object's folder, and its name in that.
fn split(name: &str) -> Option<(Folder, &str)> {
    let (folder, rest) = name.strip_prefix(ROOT)?.split_once('/')?;
    let (serial, id) = folder.split_once('-')?;
    Some((Folder { serial: u64::from_str_radix(serial, 16).ok()?, id: u64::from_str_radix(id, 16).ok()? }, rest))
}

impl Pack {
    fn name(&self) -> String {
        format!("{}pack-{:08}", self.folder, self.number)
    }

    fn parse(name: &str) -> Option<Pack> {
        let (folder, rest) = split(name)?;
        Some(Pack { folder, number: rest.strip_prefix("pack-")?.parse().ok()? })
    }
}

impl Chunk {
    fn end(&self) -> u64 {
        u64::from(self.offset) + u64::from(self.length)
    }
}

/// Chunks that one request reads, each with what the reader needs to know of it. There is at least one.
pub struct Run<T>(Vec<(Chunk, T)>);

pub fn runs<T>(mut chunks: Vec<(Chunk, T)>) -> Vec<Run<T>> {
    chunks.sort_by_key(|(chunk, _)| (chunk.pack, chunk.offset));
    let (mut runs, mut size) = (Vec::<Run<T>>::new(), 0);
    for (chunk, item) in chunks {
        size += u64::from(chunk.size) + u64::from(chunk.length);
        let is_near = |(last, _): &(Chunk, T)| {
            last.pack == chunk.pack && (last.end()..=last.end() + GAP_MAX).contains(&chunk.offset.into())
        };
        match runs.last_mut().filter(|run| size <= RUN_SIZE_MAX && run.0.last().is_some_and(is_near)) {
            Some(run) => run.0.push((chunk, item)),
            None => {
                size = u64::from(chunk.size) + u64::from(chunk.length);
                runs.push(Run(vec![(chunk, item)]));
            }
        }
    }
    runs
}

impl Archive {
    pub(crate) fn put_pack(&self, pack: Pack, bytes: Vec<u8>) -> Result<()> {
        // The folder is this attempt's own, so an object that exists is from a retry.
        Ok(self.attachments.create(&pack.name(), bytes)?)
    }

    /// Hands `take` each chunk's bytes, once their hash has been checked. Damage is recorded in the catalog.
    pub(crate) fn read_run<T>(&self, Run(chunks): Run<T>, mut take: impl FnMut(T, &[u8]) -> Result<()>) -> Result<()> {
        let (pack, start, end) = (chunks[0].0.pack, chunks[0].0.offset, chunks[chunks.len() - 1].0.end());
        let name = pack.name();
        let frames = match self.attachments.get_part(&name, start.into()..end) {
            // A bucket refuses a range that begins after the end of an object.
            Err(error) if error.kind() == ErrorKind::Other => match self.attachments.get(&name, start.into()) {
                Ok(Some(_)) => return Err(self.distrust(pack, "is damaged")),
                _ => return Err(self.distrust(pack, &format!("cannot be read ({error})"))),
            },
            outcome => outcome?.ok_or_else(|| self.unusable(&name, "is missing"))?,
        };
        let mut decompressor = zstd::bulk::Decompressor::new().map_err(Error::compression)?;
        let mut bytes = Vec::with_capacity(CHUNK_SIZE);
        for (chunk, item) in chunks {
            let frame = frames.get((chunk.offset - start) as usize..).and_then(|it| it.get(..chunk.length as usize));
            let size = frame.and_then(|frame| decompressor.decompress_to_buffer(frame, &mut bytes).ok());
            if size != Some(chunk.size as usize) || blake3::hash(&bytes) != chunk.hash {
                return Err(self.distrust(pack, "is damaged"));
            }
            take(item, &bytes)?;
        }
        Ok(())
    }

    /// Keeps later backups from relying on a damaged pack, and returns the error about it.
    fn distrust(&self, pack: Pack, why: &str) -> Error {
        let noted = self.update(|catalog| {
            catalog.trusted_from = catalog.trusted_from.max(pack.folder.serial.saturating_add(1));
            Ok(())
        });
        let advice = match noted {
            Ok(_) => "The next `btrlog pg backup` does without it",
            Err(_) => "That could not be recorded, so give the next `btrlog pg backup` --full",
        };
        let error = self.unusable(&pack.name(), why);
        Error::new(error.kind, format!("{error}. {advice}"))
    }

    /// Those that a listing does not show.
    pub(crate) fn missing_packs(&self, needs: &[Need]) -> Result<BTreeSet<Pack>> {
        let mut missing: BTreeSet<_> = needs.iter().map(|need| need.pack).collect();
        let Some(after) = missing.first().map(|pack| format!("{ROOT}{:016X}", pack.folder.serial)) else {
            return Ok(missing);
        };
        self.visit(ROOT, Some(after), |name| _ = Pack::parse(name).map(|pack| missing.remove(&pack)))?;
        Ok(missing)
    }

    pub(crate) fn check_packs(&self, needs: &[Need]) -> Result<()> {
        self.missing_packs(needs)?.first().map_or(Ok(()), |pack| Err(self.unusable(&pack.name(), "is missing")))
    }

    /// Only for an attempt that has not tried to enter the catalog, since no other backup can rely on that.
    pub(crate) fn discard(&self, folder: Folder) -> Result<()> {
        Ok(self.attachments.delete_before(&folder.to_string(), "~", |_| false)?)
    }

    /// Deletes what neither the backups nor the pins of `catalog` need, however old that catalog is by now.
    ///
    /// A later backup has a later serial or is pinned here, and takes other packs only from a backup that the catalog
    /// has when it begins. So what is not needed now is never needed again.
    pub(crate) fn sweep_chunks(&self, catalog: &Catalog, observe: Observer<'_>) -> Result<()> {
        let contents = || catalog.backups.iter().filter_map(|backup| Some((backup, backup.content.as_ref()?)));
        let (mut needed, mut unknown_through) = (BTreeSet::new(), None);
        for (backup, content) in contents() {
            match self.needs(content) {
                Ok(needs) => needed.extend(needs.iter().map(|need| need.pack)),
                Err(error) if error.kind == ErrorKind::Corrupt => {
                    unknown_through = unknown_through.max(Some(content.folder.serial));
                    // Otherwise another prune has been quicker.
                    if self.catalog()?.backups.contains(backup) {
                        observe(Event::Warning(format!("{error}. Until then, the packs of older backups stay")));
                    }
                }
                Err(error) => return Err(error),
            }
        }
        let uploads: BTreeSet<_> = catalog.pins.iter().filter_map(|pin| Some(pin.upload?.folder)).collect();
        let listed: BTreeSet<_> = contents().map(|(_, content)| content.folder).collect();
        let is_needed = |name: &str| match (split(name), Pack::parse(name)) {
            (Some((folder, _)), _) if uploads.contains(&folder) || listed.contains(&folder) => true,
            (_, Some(pack)) => needed.contains(&pack) || Some(pack.folder.serial) <= unknown_through,
            (known, None) => known.is_none(),
        };
        Ok(self.attachments.delete_before(ROOT, &format!("{ROOT}{:016X}", catalog.revision), is_needed)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_skips_what_is_not_needed() {
        let pack = |number| Pack { folder: Folder { serial: 26, id: 0xab }, number };
        assert_eq!(pack(3).name(), "chunks/000000000000001A-00000000000000ab/pack-00000003");
        assert_eq!(Pack::parse(&pack(3).name()), Some(pack(3)));

        let chunk = |number, offset| Chunk { hash: [0; 32], size: 256 << 10, pack: pack(number), offset, length: 100 };
        let offsets = |chunks: Vec<Chunk>| -> Vec<Vec<u32>> {
            let runs = runs(chunks.into_iter().map(|chunk| (chunk, chunk.offset)).collect());
            runs.iter().map(|run| run.0.iter().map(|it| it.1).collect()).collect()
        };
        let scattered = vec![chunk(1, 500), chunk(0, 900_000), chunk(0, 0), chunk(0, 5000), chunk(1, 0)];
        assert_eq!(offsets(scattered), [vec![0, 5000], vec![900_000], vec![0, 500]]);
        assert_eq!(offsets((0..100).map(|index| chunk(0, 100 * index)).collect()).len(), 2);
    }
}
