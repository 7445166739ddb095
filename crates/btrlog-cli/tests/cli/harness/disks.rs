//! Small file systems that a test can fill.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::Command;

use crate::harness::process::{Process, scratch};

/// Unmounted on drop, which also detaches its loop device. Declare it before whatever uses it.
pub struct SmallDisk {
    pub path: PathBuf,
    _home: tempfile::TempDir,
}

impl SmallDisk {
    pub fn ext4(mebibytes: u32) -> SmallDisk {
        SmallDisk::mount(&format!("mkfs.ext4 -q -m 0 -b 4096 image {mebibytes}M && mount -o loop image disk"))
    }

    pub fn tmpfs(mebibytes: u32) -> SmallDisk {
        SmallDisk::mount(&format!("mount -t tmpfs -o size={mebibytes}m tmpfs disk"))
    }

    fn mount(script: &str) -> SmallDisk {
        let home = scratch();
        let path = home.path().join("disk");
        fs::create_dir(&path).unwrap();
        Process::spawn(Command::new("sh").args(["-c", script]).current_dir(home.path())).wait().ok();
        SmallDisk { path, _home: home }
    }

    /// Takes every block that is free, as another program's growing file does.
    pub fn fill(&self) {
        let mut file = File::options().create(true).append(true).open(self.path.join("filler")).unwrap();
        // A sync gives back what the file system had held for writes that were under way.
        for size in [1 << 20, 4096, 4096] {
            let error = std::iter::repeat_with(|| file.write_all(&vec![1; size])).find_map(Result::err).unwrap();
            assert_eq!(error.kind(), ErrorKind::StorageFull);
            rustix::fs::syncfs(&file).unwrap();
        }
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.path).status();
    }
}
