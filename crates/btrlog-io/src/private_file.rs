//! Small files that only their owner may read, such as keys.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;
use std::time::UNIX_EPOCH;

use crate::user_file::read_bounded;

/// A group may read it, since that is how Kubernetes hands a secret to a user who is not root.
const FORBIDDEN_BITS: u32 = 0o027;

/// Refuses a file that others can read or change, or that has more than `size_max` bytes.
pub fn read_private(path: &Path, size_max: usize) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_file() && metadata.mode() & FORBIDDEN_BITS != 0 {
        let mode = metadata.mode() & 0o777;
        return Err(io::Error::other(format!("it is open to other users (mode {mode:o}); run `chmod 600` on it")));
    }
    read_bounded(file, size_max)
}

/// The file is durable on return, and a reader sees all of it or none. Without `replace`, it must not exist yet. With
/// it, the file keeps its owner and its group's access.
pub fn write_private(path: &Path, bytes: &[u8], replace: bool) -> io::Result<()> {
    let earlier = fs::metadata(path).ok().filter(|_| replace);
    // A link may be how the file is shared, so it is the file that is replaced.
    let path = if earlier.is_some() { fs::canonicalize(path)? } else { std::path::absolute(path)? };
    if earlier.as_ref().is_some_and(|earlier| !earlier.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    let folder = path.parent().ok_or(io::ErrorKind::IsADirectory)?;
    fs::create_dir_all(folder)?;
    // In a container, the process id alone may be that of a run that crashed.
    let time = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    let draft = folder.join(format!(".btrlog-draft-{}-{time}", std::process::id()));
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
    let mut install = || {
        if let Some(earlier) = &earlier {
            fchown(&file, Some(earlier.uid()), Some(earlier.gid()))?;
            file.set_permissions(Permissions::from_mode(earlier.mode() & 0o640))?;
        }
        file.write_all(bytes)?;
        file.sync_all()?;
        if replace { fs::rename(&draft, &path) } else { fs::hard_link(&draft, &path) }
    };
    let installed = install();
    let _ = fs::remove_file(&draft);
    installed.and_then(|()| File::open(folder)?.sync_all())
}
