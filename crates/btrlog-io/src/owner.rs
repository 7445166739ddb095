//! Whom new files and directories belong to. What root makes in a service's directory must stay usable by the service.

use std::fs::{self, DirBuilder, File, Metadata};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;

use rustix::process::geteuid;
use rustix::thread::{CapabilitySets, capabilities, set_capabilities};

const WRITABLE_BY_ALL: u32 = 0o002;

/// While it lives, this thread's new files have another user and group.
struct FileOwner {
    user: u32,
    group: u32,
    capabilities: CapabilitySets,
}

impl FileOwner {
    /// Returns the ids that the thread had.
    fn switch(user: u32, group: u32, capabilities: CapabilitySets) -> FileOwner {
        // SAFETY: the calls take no pointers, and affect only this thread. Without the right to, they change nothing.
        let (group, user) = unsafe { (libc::setfsgid(group) as u32, libc::setfsuid(user) as u32) };
        // Changing the user has dropped root's access, which files that root made earlier still need. Taking it
        // back gains nothing, since the thread had it a moment ago.
        let _ = set_capabilities(None, capabilities);
        FileOwner { user, group, capabilities }
    }
}

impl Drop for FileOwner {
    fn drop(&mut self) {
        std::mem::forget(FileOwner::switch(self.user, self.group, self.capabilities));
    }
}

/// Runs `make`. If the process is root's, what that creates on this thread belongs to the owner of `directory`.
///
/// A `chown` afterwards would leave a moment, or after a crash any time, in which the owner is locked out.
pub fn as_owner_of<T>(directory: &Metadata, make: impl FnOnce() -> T) -> T {
    // A directory that all may write to, as `/tmp`, says nothing about whose its files are.
    let is_a_users = directory.uid() != 0 && directory.mode() & WRITABLE_BY_ALL == 0;
    let capabilities = (is_a_users && geteuid().is_root()).then(|| capabilities(None).ok()).flatten();
    let _restored_on_drop = capabilities.map(|it| FileOwner::switch(directory.uid(), directory.gid(), it));
    make()
}

/// Makes a directory that only its owner may enter, and any that are missing above it, all durably. One that exists
/// stays as it is.
pub fn create_private_directory(path: &Path) -> io::Result<()> {
    create_durably(&std::path::absolute(path)?, 0o700)
}

fn create_durably(path: &Path, mode: u32) -> io::Result<()> {
    let Some(parent) = path.parent().filter(|_| !path.exists()) else { return Ok(()) };
    create_durably(parent, 0o777)?;
    // The builder is recursive only so that losing a race is no error.
    as_owner_of(&fs::metadata(parent)?, || DirBuilder::new().recursive(true).mode(mode).create(path))?;
    File::open(parent)?.sync_all()
}
