//! Finding and altering the files of a store or a node. It follows `docs/understanding/formats.md`, and shares no code
//! with btrlog.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

pub const BLOCK: u64 = 4096;

/// Every file below `root` whose path from there contains `part`, sorted.
pub fn find(root: impl AsRef<Path>, part: &str) -> Vec<PathBuf> {
    let (mut folders, mut found) = (vec![root.as_ref().to_owned()], Vec::new());
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_dir() { folders.push(path) } else { found.push(path) }
        }
    }
    found.retain(|path| path.strip_prefix(&root).unwrap().to_str().unwrap().contains(part));
    found.sort();
    found
}

/// The size and checksum of every file.
pub fn fingerprint(root: impl AsRef<Path>) -> BTreeMap<PathBuf, (usize, u32)> {
    let print = |bytes: Vec<u8>| (bytes.len(), crc32c::crc32c(&bytes));
    find(root, "").into_iter().map(|path| (path.clone(), print(fs::read(path).unwrap()))).collect()
}

/// Changes up to a block's worth of bytes from `offset` on.
pub fn alter(path: &Path, offset: u64, change: impl FnOnce(&mut [u8])) {
    let file = File::options().read(true).write(true).open(path).unwrap();
    let mut bytes = vec![0; (file.metadata().unwrap().len() - offset).min(BLOCK) as usize];
    file.read_exact_at(&mut bytes, offset).unwrap();
    change(&mut bytes);
    file.write_all_at(&bytes, offset).unwrap();
}

pub fn flip(path: &Path, offset: u64, bits: u8) {
    alter(path, offset, |bytes| bytes[0] ^= bits);
}

pub fn truncate(path: &Path, size: u64) {
    File::options().write(true).open(path).unwrap().set_len(size).unwrap();
}

/// Where `text` first occurs.
pub fn locate(path: &Path, text: &str) -> u64 {
    fs::read(path).unwrap().windows(text.len()).position(|window| window == text.as_bytes()).unwrap() as u64
}

/// Makes the checksum of a block, a segment's header or a seal right again.
pub fn repair(bytes: &mut [u8]) {
    let count = usize::from(u16::from_le_bytes([bytes[8], bytes[9]]));
    let size = match &bytes[..3] {
        b"bLJ" | b"bLM" => 52 + count,
        b"bLS" => 28 + 24 * count,
        b"bLZ" => 32,
        magic => panic!("{magic:?} is no magic"),
    };
    let checksum = crc32c::crc32c_append(crc32c::crc32c(&bytes[..4]), &bytes[8..size]);
    bytes[4..8].copy_from_slice(&checksum.to_le_bytes());
}

/// Gives what starts at `offset` version 3, as a later btrlog would write it.
pub fn make_newer(path: &Path, offset: u64) {
    alter(path, offset, |bytes| match bytes.iter().position(|&byte| byte == b' ') {
        Some(space) if bytes.starts_with(b"btrlog-") => {
            bytes[space + 1] = b'3';
            let (tag, json) = (&bytes[..space + 2], &bytes[space + 12..]);
            let checksum = format!("{:08x}", crc32c::crc32c_append(crc32c::crc32c(tag), json));
            bytes[space + 3..][..8].copy_from_slice(checksum.as_bytes());
        }
        _ => {
            bytes[3] = 3;
            repair(bytes);
        }
    });
}
