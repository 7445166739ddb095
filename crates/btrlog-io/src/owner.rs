//! Whom new files and directories belong to. What root makes in a service's directory must stay usable by the service.

use std::fs::{self, DirBuilder, File, Metadata};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;

const CAPABILITY_VERSION: u32 = 0x2008_0522;
const WRITABLE_BY_ALL: u32 = 0o002;

/// The calling thread's effective, permitted and inheritable sets, in two halves.
#[derive(Clone, Copy)]
struct Capabilities([u32; 6]);

impl Capabilities {
    fn get() -> Option<Capabilities> {
        let (mut header, mut sets) = ([CAPABILITY_VERSION, 0], [0; 6]);
        // SAFETY: both arrays have the kernel's layout for this version, and outlive the call.
        let result = unsafe { libc::syscall(libc::SYS_capget, header.as_mut_ptr(), sets.as_mut_ptr()) };
        (result == 0).then_some(Capabilities(sets))
    }

    /// It cannot gain anything, since the thread had these a moment ago.
    fn restore(self) {
        let mut header = [CAPABILITY_VERSION, 0];
        // SAFETY: as in `get`.
        unsafe { libc::syscall(libc::SYS_capset, header.as_mut_ptr(), self.0.as_ptr()) };
    }
}

/// While it lives, this thread's new files have another user and group.
struct Disguise {
    user: u32,
    group: u32,
    capabilities: Capabilities,
}

impl Disguise {
    /// Returns the ids that the thread had.
    fn switch(user: u32, group: u32, capabilities: Capabilities) -> Disguise {
        // SAFETY: the calls take no pointers, and affect only this thread. Without the right to, they change nothing.
        let (group, user) = unsafe { (libc::setfsgid(group) as u32, libc::setfsuid(user) as u32) };
        // Changing the user has dropped root's access, which files that root made earlier still need.
        capabilities.restore();
        Disguise { user, group, capabilities }
    }
}

impl Drop for Disguise {
    fn drop(&mut self) {
        std::mem::forget(Disguise::switch(self.user, self.group, self.capabilities));
    }
}

/// Runs `make`. If the process is root's, what that creates on this thread belongs to the owner of `directory`.
///
/// A `chown` afterwards would leave a moment, or after a crash any time, in which the owner is locked out.
pub fn as_owner_of<T>(directory: &Metadata, make: impl FnOnce() -> T) -> T {
    // A directory that all may write to, as `/tmp`, says nothing about whose its files are.
    let is_a_users = directory.uid() != 0 && directory.mode() & WRITABLE_BY_ALL == 0;
    // SAFETY: the call takes no pointers.
    let capabilities = (is_a_users && unsafe { libc::geteuid() } == 0).then(Capabilities::get).flatten();
    let _disguise = capabilities.map(|it| Disguise::switch(directory.uid(), directory.gid(), it));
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
    // Only so that losing a race is no error.
    as_owner_of(&fs::metadata(parent)?, || DirBuilder::new().recursive(true).mode(mode).create(path))?;
    File::open(parent)?.sync_all()
}
