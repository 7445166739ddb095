//! The earlier backup whose chunks a new one takes over.

use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use btrlog::ErrorKind;
use btrlog_io::in_parallel;
use tempfile::SpooledTempFile;

use crate::archive::{Archive, Backup, Catalog, Chunk, Content, Entry, Pack, Tar};
use crate::{Error, Event, Observer, Result};

/// This holds the chunks of 64 GiB. A longer list goes to a temporary file.
const MEMORY_MAX: usize = 16 << 20;

/// The server sends its files in no fixed order, so the chunks of each must be at hand.
pub struct Base {
    /// By `key`, where each file's chunks are in `chunks`.
    files: Vec<(u64, Range<u64>)>,
    chunks: SpooledTempFile,
    /// The packs that may be used again, with their sizes.
    pub packs: BTreeMap<Pack, u32>,
}

/// Two files may share one. That costs an upload at worst, since each chunk's hash is compared.
fn key(tar: Option<&Tar>, name: &[u8]) -> u64 {
    let oid = tar.and_then(|tar| tar.tablespace.as_ref()).map_or(0, |it| it.0);
    let hash = blake3::Hasher::new().update(&oid.to_le_bytes()).update(name).finalize();
    u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes"))
}

fn no_room(error: io::Error) -> Error {
    let place = std::env::temp_dir();
    let problem = format!("cannot keep the last backup's list of chunks in {}: {error}", place.display());
    Error::new(ErrorKind::Other, format!("{problem}: set TMPDIR to a directory with room, or add --full"))
}

impl Base {
    pub fn none() -> Base {
        Base { files: Vec::new(), chunks: SpooledTempFile::new(MEMORY_MAX), packs: BTreeMap::new() }
    }

    /// A base whose own lists are damaged has nothing to offer.
    pub fn load(archive: &Archive, catalog: &Catalog, backup: &Backup, observe: Observer<'_>) -> Result<Base> {
        let Some(content) = &backup.content else { return Ok(Base::none()) };
        let mut base = Base::none();
        let loaded = base.choose_packs(archive, catalog, content, observe);
        match loaded.and_then(|()| base.read_files(archive, backup, content)) {
            Err(error) if error.kind == ErrorKind::Corrupt => {
                observe(Event::Warning(format!("{error}. So this backup is a full one")));
                Ok(Base::none())
            }
            outcome => outcome.map(|()| base),
        }
    }

    fn choose_packs(
        &mut self,
        archive: &Archive,
        catalog: &Catalog,
        content: &Content,
        observe: Observer<'_>,
    ) -> Result<()> {
        let mut needs = archive.needs(content)?;
        // What is left of a pack that is mostly dead is uploaded again, so that the pack can go.
        needs.retain(|need| need.used >= need.size / 2 && need.pack.folder.serial >= catalog.trusted_from);
        let missing = archive.missing_packs(&needs)?;
        if !missing.is_empty() {
            let problem = format!("the store lacks {} of the last backup's packs", missing.len());
            observe(Event::Warning(format!("{problem}, so this one does without them: run `btrlog verify`")));
        }
        self.packs = needs.iter().filter(|need| !missing.contains(&need.pack)).map(|it| (it.pack, it.size)).collect();
        Ok(())
    }

    fn read_files(&mut self, archive: &Archive, backup: &Backup, content: &Content) -> Result<()> {
        let (mut tar, mut count) = (None, 0);
        let parts = (0..content.file_parts).filter(|_| !self.packs.is_empty()).map(Ok);
        let take = |entries: Vec<Entry>| {
            let mut bytes = Vec::new();
            for entry in entries {
                match entry {
                    Entry::Root(index) => tar = backup.tars.get(index as usize),
                    Entry::Directory(_) => {}
                    Entry::File(name) => self.files.push((key(tar, &name), count..count)),
                    Entry::Chunk(chunk) => {
                        chunk.put(&mut bytes);
                        count += 1;
                        self.files.last_mut().into_iter().for_each(|file| file.1.end = count);
                    }
                }
            }
            self.chunks.write_all(&bytes).map_err(no_room)
        };
        in_parallel(parts, |index| archive.list_part(content.folder, index), take, Error::no_thread)?;
        self.files.sort_unstable_by_key(|file| file.0);
        Ok(())
    }

    /// The indices of that file's chunks.
    pub fn find(&self, tar: Option<&Tar>, name: &[u8]) -> Range<u64> {
        let found = self.files.binary_search_by_key(&key(tar, name), |file| file.0);
        found.map_or(0..0, |index| self.files[index].1.clone())
    }

    /// `None` if its pack may not be used again.
    pub fn chunk(&mut self, index: u64) -> Result<Option<Chunk>> {
        let mut bytes = [0; Chunk::ENCODED_SIZE];
        self.chunks.seek(SeekFrom::Start(index * bytes.len() as u64)).map_err(no_room)?;
        self.chunks.read_exact(&mut bytes).map_err(no_room)?;
        Ok(Chunk::take(&mut &bytes[..]).filter(|chunk| self.packs.contains_key(&chunk.pack)))
    }
}
