//! Telling a directory from its copies, which have the same bytes.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use btrlog::Nonce;
use serde::{Deserialize, Serialize};

use crate::codec::{crc32, crc64};
use crate::disk::names;

/// Where a directory is, by what no tool copies, and neither a rename nor a reboot changes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Home {
    pub path: String,
    /// A checksum of the machine's id, since the id itself should not leave the machine.
    machine: u32,
    /// A checksum of the inode number and time of birth of the superblocks' file.
    file: Nonce,
}

impl Home {
    pub fn of(directory: &Path) -> io::Result<Home> {
        let path = fs::canonicalize(directory)?;
        let machine = match fs::read("/etc/machine-id") {
            Ok(id) => crc32(id.trim_ascii()),
            Err(_) => 0,
        };
        Ok(Home { machine, file: identify(&path)?.0, path: path.display().to_string() })
    }

    /// Whether this is the directory that was at `earlier`.
    pub fn is(&self, earlier: &Home) -> bool {
        (self.machine, self.file) == (earlier.machine, earlier.file) && !self.stands_beside(earlier)
    }

    /// A snapshot of a file system keeps even the inodes, but then the original is still there, on another device.
    fn stands_beside(&self, earlier: &Home) -> bool {
        match (identify(Path::new(&self.path)), identify(Path::new(&earlier.path))) {
            (Ok((file, device)), Ok((other_file, other_device))) => file == other_file && device != other_device,
            _ => false,
        }
    }
}

/// A checksum of the inode's number and time of birth, and the device, whose number may change at any mount.
fn identify(directory: &Path) -> io::Result<(Nonce, u64)> {
    let file = fs::metadata(directory.join(names::SUPER))?;
    let born = file.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
    let bytes = [&file.ino().to_le_bytes()[..], &born.as_nanos().to_le_bytes()].concat();
    Ok((Nonce(crc64(&bytes)), file.dev()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_inode_at_the_same_path_on_another_machine_is_a_copy() {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join(names::SUPER), "").unwrap();
        let home = Home::of(directory.path()).unwrap();
        assert!(home.is(&home));
        assert!(!home.is(&Home { machine: !home.machine, ..home.clone() }));
    }
}
