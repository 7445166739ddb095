//! The settings that a backup of a standby has, and that a server restored from it must not go by.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::{Error, Result};

/// They are overridden rather than removed, since any included file may have them.
const CLEARED: &str = "
primary_conninfo = ''
primary_slot_name = ''
restore_command = ''
archive_cleanup_command = ''
recovery_end_command = ''
recovery_min_apply_delay = '0'
";

/// The restore's own settings come after these, and so count.
pub fn clear_standby_settings(data: &Path) -> Result<()> {
    let path = data.join("postgresql.auto.conf");
    let file = File::options().create(true).append(true).mode(0o600).open(&path);
    file.and_then(|mut file| file.write_all(CLEARED.as_bytes())).map_err(Error::file("write", &path))
}
