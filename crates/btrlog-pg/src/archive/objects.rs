//! A base backup's objects: pieces of its tar files, compressed.

use btrlog::ErrorKind;
use btrlog_io::in_parallel;

use super::{Archive, Backup};
use crate::{Error, Position, Result};

const MAGIC: &[u8; 8] = b"btrpgobj";
const VERSION: u32 = 1;
const LISTING_SIZE: usize = 1000;
/// The most that an object holds, before compression.
pub const OBJECT_SIZE: usize = 8 << 20;

/// The start leads, so that one listing finds all older backups first.
fn stem((timeline, start): (u32, Position)) -> String {
    format!("backup/{timeline:08X}-{:016X}-", start.0)
}

fn folder(backup: &Backup) -> String {
    format!("{}{}/", stem(backup.order()), backup.id)
}

fn name(backup: &Backup, tar: usize, index: u64) -> String {
    format!("{}{tar:04}-{index:08}", folder(backup))
}

/// The checksum covers the name, so that no object can stand in for another.
fn checksum(name: &str, body: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(name.as_bytes()) ^ crc_fast::crc32_iscsi(body)
}

fn encode(name: &str, bytes: &[u8]) -> Vec<u8> {
    let body = lz4_flex::block::compress_prepend_size(bytes);
    [&MAGIC[..], &VERSION.to_le_bytes(), &checksum(name, &body).to_le_bytes(), &body].concat()
}

/// `Err` has the version, if that is a newer one.
fn decode(name: &str, object: &[u8]) -> Result<Vec<u8>, Option<u32>> {
    let field = |bytes| <[u8]>::split_first_chunk(bytes).map(|(it, rest)| (u32::from_le_bytes(*it), rest)).ok_or(None);
    let (version, rest) = field(object.strip_prefix(MAGIC).ok_or(None)?)?;
    if version != VERSION {
        return Err(Some(version).filter(|version| *version > VERSION));
    }
    let (expected, body) = field(rest)?;
    if checksum(name, body) != expected || field(body)?.0 as usize > OBJECT_SIZE {
        return Err(None);
    }
    lz4_flex::block::decompress_size_prepended(body).map_err(|_| None)
}

impl Archive {
    /// Each piece comes with the number of its tar file, and its own number in that.
    pub(crate) fn upload(
        &self,
        backup: &Backup,
        pieces: impl Iterator<Item = Result<(usize, u64, Vec<u8>)>>,
    ) -> Result<()> {
        let put = |(tar, index, bytes): (usize, u64, Vec<u8>)| {
            let name = name(backup, tar, index);
            // The folder is this attempt's own, so an object that exists is from a retry.
            Ok(self.attachments.create(&name, encode(&name, &bytes))?)
        };
        in_parallel(pieces, put, Ok, Error::no_thread)
    }

    pub(crate) fn download(&self, backup: &Backup, tar: usize, take: impl FnMut(Vec<u8>) -> Result<()>) -> Result<()> {
        let get = |index| {
            let name = name(backup, tar, index);
            let object = self.attachments.get(&name, 2 * OBJECT_SIZE as u64)?;
            decode(&name, &object.ok_or_else(|| self.unusable(&name, "is missing"))?).map_err(|newer| match newer {
                Some(version) => Error::newer(self.attachments.key(&name), version),
                None => self.unusable(&name, "is damaged"),
            })
        };
        in_parallel((0..backup.tars[tar].objects).map(Ok), get, take, Error::no_thread)
    }

    /// Checks that no object is missing, without reading any.
    pub(crate) fn check_presence(&self, backup: &Backup) -> Result<()> {
        let tars = backup.tars.iter().enumerate();
        let mut wanted =
            tars.flat_map(|(tar, it)| (0..it.objects).map(move |index| name(backup, tar, index))).peekable();
        let mut after = None;
        loop {
            let names = self.attachments.list(&folder(backup), after.as_deref(), LISTING_SIZE)?;
            for name in &names {
                wanted.next_if_eq(name);
            }
            after = names.into_iter().nth(LISTING_SIZE - 1);
            if after.is_none() {
                break;
            }
        }
        wanted.next().map_or(Ok(()), |name| Err(self.unusable(&name, "is missing")))
    }

    fn unusable(&self, name: &str, why: &str) -> Error {
        let advice = "put it back, or use another backup";
        self.refuse(ErrorKind::Corrupt, format!("the backup's object {} {why}: {advice}", self.attachments.key(name)))
    }

    pub(crate) fn discard(&self, backup: &Backup) -> Result<()> {
        Ok(self.attachments.delete_before(&folder(backup), "~", |_| false)?)
    }

    /// Deletes the backups that start before this, unfinished ones too.
    pub(super) fn sweep_backups(&self, kept_from: (u32, Position)) -> Result<()> {
        Ok(self.attachments.delete_before("backup/", &stem(kept_from), |_| false)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn golden_bytes_and_any_damage() {
        let golden = b"btrpgobj\x01\0\0\0\xb3\xe8\x3d\x63\x03\0\0\0\x30tar";
        assert_eq!(encode("a", b"tar"), golden);
        assert_eq!(decode("a", golden).unwrap(), b"tar");
        assert_eq!(decode("b", golden), Err(None));
        for index in 0..golden.len() {
            let mut damaged = *golden;
            damaged[index] ^= 4;
            assert!(decode("a", &damaged).is_err() && decode("a", &golden[..index]).is_err(), "{index}");
        }
        assert_eq!(decode("a", b"btrpgobj\x02\0\0\0"), Err(Some(2)));
    }
}
