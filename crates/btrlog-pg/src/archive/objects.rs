//! Objects that are read whole: the parts of a backup's lists, and the pieces of tar files that format 1 has.

use btrlog::ErrorKind;
use btrlog_io::in_parallel;

use super::{Archive, Backup};
use crate::{Error, Position, Result};

const MAGIC: &[u8; 8] = b"btrpgobj";
const VERSION: u32 = 2;
const LISTING_SIZE: usize = 1000;
/// The most that an object holds, before compression.
const OBJECT_SIZE: usize = 8 << 20;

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

fn encode(name: &str, bytes: &[u8]) -> Result<Vec<u8>> {
    let frame = zstd::bulk::compress(bytes, 1).map_err(Error::compression)?;
    let body = [&(bytes.len() as u32).to_le_bytes()[..], &frame].concat();
    Ok([&MAGIC[..], &VERSION.to_le_bytes(), &checksum(name, &body).to_le_bytes(), &body].concat())
}

/// `Err` has the version, if that is a newer one.
fn decode(name: &str, object: &[u8]) -> Result<Vec<u8>, Option<u32>> {
    let field = |bytes| <[u8]>::split_first_chunk(bytes).map(|(it, rest)| (u32::from_le_bytes(*it), rest)).ok_or(None);
    let (version, rest) = field(object.strip_prefix(MAGIC).ok_or(None)?)?;
    if !(1..=VERSION).contains(&version) {
        return Err(Some(version).filter(|version| *version > VERSION));
    }
    let (expected, body) = field(rest)?;
    let (size, compressed) = field(body)?;
    if checksum(name, body) != expected || size as usize > OBJECT_SIZE {
        return Err(None);
    }
    match version {
        1 => lz4_flex::block::decompress(compressed, size as usize).map_err(|_| None),
        _ => zstd::bulk::decompress(compressed, size as usize).map_err(|_| None),
    }
}

impl Archive {
    /// Returns its size in the store.
    pub(super) fn put_object(&self, name: &str, bytes: &[u8]) -> Result<u64> {
        let object = encode(name, bytes)?;
        let size = object.len() as u64;
        Ok(self.attachments.create(name, object).map(|()| size)?)
    }

    pub(super) fn get_object(&self, name: &str) -> Result<Vec<u8>> {
        let object = self.attachments.get(name, 2 * OBJECT_SIZE as u64).map_err(|error| match error.kind() {
            ErrorKind::Other => self.unusable(name, &format!("cannot be read ({error})")),
            _ => error.into(),
        })?;
        decode(name, &object.ok_or_else(|| self.unusable(name, "is missing"))?).map_err(|newer| match newer {
            // No checksum covers the version, and a newer one comes with a catalog that would have been refused.
            Some(version) => self.unusable(name, &format!("is damaged, or has format {version} and needs an upgrade")),
            None => self.unusable(name, "is damaged"),
        })
    }

    /// For a backup of format 1.
    pub(crate) fn download(&self, backup: &Backup, tar: usize, take: impl FnMut(Vec<u8>) -> Result<()>) -> Result<()> {
        let get = |index| self.get_object(&name(backup, tar, index));
        in_parallel((0..backup.tars[tar].objects).map(Ok), get, take, Error::no_thread)
    }

    /// Checks that none of its data is missing, without reading that.
    pub(crate) fn check_presence(&self, backup: &Backup) -> Result<()> {
        if let Some(content) = &backup.content {
            return self.check_packs(&self.needs(content)?);
        }
        let tars = backup.tars.iter().enumerate();
        let mut wanted =
            tars.flat_map(|(tar, it)| (0..it.objects).map(move |index| name(backup, tar, index))).peekable();
        self.visit(&folder(backup), None, |name| _ = wanted.next_if(|next| next == name))?;
        wanted.next().map_or(Ok(()), |name| Err(self.unusable(&name, "is missing")))
    }

    /// Hands `take` the names below `folder` that sort after `after`, in order.
    pub(super) fn visit(&self, folder: &str, mut after: Option<String>, mut take: impl FnMut(&str)) -> Result<()> {
        loop {
            let names = self.attachments.list(folder, after.as_deref(), LISTING_SIZE)?;
            names.iter().for_each(|name| take(name));
            after = names.into_iter().nth(LISTING_SIZE - 1);
            if after.is_none() {
                return Ok(());
            }
        }
    }

    pub(super) fn unusable(&self, name: &str, why: &str) -> Error {
        let advice = "put it back, or use another backup";
        self.refuse(ErrorKind::Corrupt, format!("the backup's object {} {why}: {advice}", self.attachments.key(name)))
    }

    /// Deletes the backups of format 1 that start before this, unfinished ones too.
    pub(super) fn sweep_backups(&self, kept_from: (u32, Position)) -> Result<()> {
        Ok(self.attachments.delete_before("backup/", &stem(kept_from), |_| false)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn golden_bytes_and_any_damage() {
        let old = b"btrpgobj\x01\0\0\0\xb3\xe8\x3d\x63\x03\0\0\0\x30tar";
        let body = b"\x03\0\0\0\x28\xb5\x2f\xfd\x20\x03\x19\0\0tar";
        let new = [&b"btrpgobj\x02\0\0\0"[..], &checksum("a", body).to_le_bytes(), body].concat();
        assert_eq!(encode("a", b"tar").unwrap(), new);
        for golden in [&old[..], &new] {
            assert_eq!(decode("a", golden).unwrap(), b"tar");
            assert_eq!(decode("b", golden), Err(None));
            for index in 0..golden.len() {
                let mut damaged = golden.to_vec();
                damaged[index] ^= 4;
                assert!(decode("a", &damaged).is_err() && decode("a", &golden[..index]).is_err(), "{index}");
            }
        }
        assert_eq!(decode("a", b"btrpgobj\x03\0\0\0"), Err(Some(3)));
    }
}
