//! The WAL that makes a backup consistent, in `pg_wal`, where `pg_verifybackup` looks for it.

use std::io::Write;
use std::path::Path;

use btrlog::ErrorKind;

use super::directory::create_file;
use crate::archive::{Archive, Backup, Catalog, Patches, Segments};
use crate::position::WalFile;
use crate::{Error, Result};

/// The files end with the backup, and every target lies at or after that. So they give recovery nothing too much.
pub fn write(archive: &Archive, catalog: &Catalog, backup: &Backup, patches: &Patches, data: &Path) -> Result<()> {
    let lost = || archive.refuse(ErrorKind::Corrupt, format!("it lacks the WAL of backup {}: use another", backup.id));
    let timeline = catalog.timeline(backup.timeline).ok_or_else(lost)?;
    let (size, folder) = (catalog.system.segment_size, data.join("pg_wal"));
    let create = |file: WalFile| {
        let name = file.name(size);
        // Or a server with an `archive_command` would pass on a segment that is cut short.
        create_file(&folder.join(format!("archive_status/{name}.done")))?;
        create_file(&folder.join(name))
    };
    // A standby's backup may span several timelines.
    for span in timeline.history.lineage(timeline.id) {
        let (start, end) = (span.range.start.max(backup.start), span.range.end.min(backup.end));
        if start < end {
            let segments = Segments { catalog, timeline, range: start.floor(size)..end, patches };
            let create = |start| create(WalFile::Segment { timeline: span.timeline, start });
            segments.write(archive, &folder, create, |_, _| Ok(()))?;
        }
    }
    if timeline.id > 1 {
        let text = String::from(timeline.history.clone());
        let file = create(WalFile::History { timeline: timeline.id });
        file.and_then(|mut file| file.write_all(text.as_bytes())).map_err(Error::file("write", &folder))?;
    }
    Ok(())
}
