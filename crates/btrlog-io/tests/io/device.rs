//! A raw block device. Run as root: `cargo test -p btrlog-io -- --ignored`.

use std::fs::{self, File, OpenOptions};
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use btrlog_io::{BLOCK_SIZE, Disk, DriverKind};

use crate::disk::read;
use crate::support::*;

const SIZE: u64 = 8 << 20;

struct LoopDevice(PathBuf);

impl LoopDevice {
    fn attach(backing: &Path) -> LoopDevice {
        let output = Command::new("losetup").args(["--find", "--show"]).arg(backing).output().unwrap();
        assert!(output.status.success(), "losetup: {}", String::from_utf8_lossy(&output.stderr));
        LoopDevice(String::from_utf8(output.stdout).unwrap().trim().into())
    }

    /// Retries, because udev locks a device for a moment after each change.
    fn open(&self) -> Disk {
        let start = Instant::now();
        loop {
            match Disk::open(&self.0) {
                Err(error) if error.kind() == ErrorKind::ResourceBusy && start.elapsed() < PATIENCE => {
                    thread::sleep(Duration::from_millis(10));
                }
                result => return result.unwrap(),
            }
        }
    }
}

impl Drop for LoopDevice {
    fn drop(&mut self) {
        let detached = Command::new("losetup").arg("--detach").arg(&self.0).status().is_ok_and(|exit| exit.success());
        assert!(detached || thread::panicking(), "{} is still attached", self.0.display());
    }
}

#[test]
#[ignore = "needs root, losetup and io_uring"]
fn a_block_device_is_a_disk() {
    let (_directory, backing) = scratch_path();
    File::create(&backing).unwrap().set_len(SIZE).unwrap();
    let device = LoopDevice::attach(&backing);

    // The same claim as a mount makes.
    let claim = OpenOptions::new().read(true).custom_flags(libc::O_EXCL).open(&device.0).unwrap();
    assert_eq!(Disk::open(&device.0).unwrap_err().kind(), ErrorKind::ResourceBusy);
    drop(claim);

    let disk = device.open();
    assert!(disk.is_device() && disk.is_direct());
    assert_eq!(disk.size().unwrap(), SIZE);
    assert_eq!(Disk::open(&device.0).unwrap_err().kind(), ErrorKind::ResourceBusy);
    assert_eq!(disk.prewrite(0..SIZE + BLOCK).unwrap_err().kind(), ErrorKind::StorageFull);
    assert_eq!(read(&disk, 0, BLOCK_SIZE), [0; BLOCK_SIZE]);
    disk.prewrite(0..SIZE).unwrap();
    assert!(!read(&disk, 0, SIZE as usize).contains(&0));
    drop(disk);

    let write_through = |kind, fill| {
        let mut node = Node::open(kind, Some(device.open()));
        node.write(BLOCK, BLOCK_SIZE, fill).unwrap();
        assert_eq!(fs::read(&backing).unwrap()[BLOCK_SIZE..][..BLOCK_SIZE], [fill; BLOCK_SIZE]);
        assert_eq!(node.write(SIZE, BLOCK_SIZE, fill).unwrap_err().kind(), ErrorKind::StorageFull);
        // Only the first block fits. io_uring may go on with the second by itself, and then says why it failed.
        let short = node.write(SIZE - BLOCK, 2 * BLOCK_SIZE, fill).unwrap_err();
        assert!(matches!(short.kind(), ErrorKind::WriteZero | ErrorKind::StorageFull), "{short}");
    };
    write_through(DriverKind::Portable, 1);
    write_through(DriverKind::Uring, 2);
}
