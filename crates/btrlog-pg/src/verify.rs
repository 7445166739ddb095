//! Reading all that a restore needs, beyond the log's own objects.

use btrlog::blocking::Log;
use btrlog::{ErrorKind, Nonce};
use btrlog_io::in_parallel_up_to;

use crate::archive::{Archive, Backup, Catalog, Content, Entry, Pack, READS_MAX, Timeline, Walker, runs};
use crate::{Error, Result};

#[derive(Debug, Default)]
pub struct Verified {
    pub backups: u64,
    /// How many objects of backups were read.
    pub objects: u64,
    pub problems: Vec<String>,
}

/// Reads each backup, and checks each of PostgreSQL's records. `None` for any other kind of log.
pub fn verify(log: &Log) -> Result<Option<Verified>> {
    let (Ok(archive), mut verified) = (&Archive::new(log.clone()), Verified::default()) else { return Ok(None) };
    let catalog = match verified.note(archive.catalog_if_expected())? {
        Some(Some(catalog)) => catalog,
        Some(None) => return Ok(None),
        None => return Ok(Some(verified)),
    };
    verified.backups = catalog.backups.len() as u64;
    let mut sound = Vec::new();
    for backup in &catalog.backups {
        let checked = check_backup(archive, &catalog, backup, &sound, &mut verified.objects);
        sound.extend(checked.is_ok().then_some(backup.id));
        // What has been pruned meanwhile is not missed.
        if checked.is_ok() || archive.catalog()?.backups.contains(backup) {
            verified.note(checked)?;
        }
    }
    for id in catalog.timelines.iter().map(|timeline| timeline.id) {
        let catalog = archive.catalog()?;
        let Some(timeline) = catalog.timeline(id) else { continue };
        let checked = check_wal(archive, &catalog, timeline);
        if checked.is_ok() || archive.catalog()?.timelines[0].start == catalog.timelines[0].start {
            verified.note(checked)?;
        }
    }
    Ok(Some(verified))
}

impl Verified {
    /// Damage is a finding. Any other error means that the check could not be made.
    fn note<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(Error { kind: ErrorKind::Corrupt | ErrorKind::Trimmed | ErrorKind::NotFound, message, .. }) => {
                self.problems.push(message);
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }
}

/// What it shares with a base that is `sound` has been read already.
fn check_chunks(archive: &Archive, content: &Content, sound: &[Nonce], objects: &mut u64) -> Result<()> {
    let has_sound_base = content.base.is_some_and(|base| sound.contains(&base));
    let is_unread = |pack: Pack| pack.folder == content.folder || !has_sound_base;
    let (needs, mut damage) = (archive.needs(content)?, None);
    for index in 0..content.file_parts {
        let chunks = archive.list_part(content.folder, index)?.into_iter().filter_map(|entry| match entry {
            Entry::Chunk(chunk) if is_unread(chunk.pack) => Some((chunk, ())),
            _ => None,
        });
        let read = |run| Ok(archive.read_run(run, |(), _| Ok(())));
        // Reading a damaged pack is what keeps the next backup from it, so one fault must not hide another.
        let take = |outcome: Result<()>| match outcome {
            Err(error) if error.kind == ErrorKind::Corrupt => {
                damage.get_or_insert(error);
                Ok(())
            }
            outcome => outcome,
        };
        in_parallel_up_to(READS_MAX, runs(chunks.collect()).into_iter().map(Ok), read, take, Error::no_thread)?;
    }
    *objects += needs.iter().filter(|need| is_unread(need.pack)).count() as u64;
    *objects += u64::from(content.file_parts) + u64::from(content.need_parts);
    damage.map_or(Ok(()), Err)
}

fn check_backup(
    archive: &Archive,
    catalog: &Catalog,
    backup: &Backup,
    sound: &[Nonce],
    objects: &mut u64,
) -> Result<()> {
    if let Some(content) = &backup.content {
        check_chunks(archive, content, sound, objects)
            .map_err(|error| error.about(format_args!("backup {}", backup.id)))?;
    }
    for tar in 0..backup.tars.len() {
        archive.download(backup, tar, |_| {
            *objects += 1;
            Ok(())
        })?;
    }
    let wal = backup.start.floor(catalog.system.segment_size)..backup.end;
    match catalog.timeline(backup.timeline) {
        Some(own) if catalog.pieces(own, wal).is_some() && archive.settled_end_of(own)? >= backup.end => Ok(()),
        _ => Err(archive.refuse(ErrorKind::Corrupt, format!("it lacks the WAL of backup {}: take another", backup.id))),
    }
}

fn check_wal(archive: &Archive, catalog: &Catalog, timeline: &Timeline) -> Result<()> {
    let mut walker = Walker::new(&catalog.system, timeline.start);
    let end = archive.settled_end_of(timeline)?;
    archive.read(catalog, timeline, timeline.start..end, |bytes| {
        walker.feed(bytes, |_, _| ()).map_err(|error| error.about(format_args!("timeline {}", timeline.id)))
    })
}
