//! Finding the record that holds a position.
//!
//! For each WAL segment, the bridge leaves an empty object whose name gives the record with the segment's first byte.
//! It does so after that record has committed. An entry is only a hint: a crash may leave one out, and a forced close
//! may give its LSN to another record.

use btrlog::{ErrorKind, Lsn};

use super::record::Run;
use super::{Archive, Timeline};
use crate::{Position, Result};

fn folder(timeline: u32) -> String {
    format!("index/{timeline:08X}/")
}

/// Later positions sort first, since a store lists only forwards.
fn stem(timeline: u32, position: Position) -> String {
    format!("{}{:016X}-", folder(timeline), !position.0)
}

fn parse(name: &str) -> Option<(Position, Lsn)> {
    let (position, lsn) = name.rsplit_once('/')?.1.split_once('-')?;
    Some((Position(!u64::from_str_radix(position, 16).ok()?), lsn.parse().ok()?))
}

impl Archive {
    pub(crate) fn index(&self, timeline: u32, segment: Position, lsn: Lsn) -> Result<()> {
        Ok(self.attachments.create(&format!("{}{lsn}", stem(timeline, segment)), Vec::new())?)
    }

    /// The last two entries that are not after `position`, the later one first.
    pub(super) fn entries(&self, timeline: &Timeline, position: Position) -> Result<Vec<(Position, Lsn)>> {
        let names = self.attachments.list(&folder(timeline.id), Some(&stem(timeline.id, position)), 2)?;
        Ok(names.iter().filter_map(|name| parse(name)).collect())
    }

    /// A record that is not after the one with `position`.
    pub(crate) fn locate(&self, timeline: &Timeline, position: Position) -> Result<Lsn> {
        for (_, lsn) in self.entries(timeline, position)?.into_iter().filter(|entry| entry.1 > timeline.first_lsn) {
            let found = self.log.scan(lsn..=lsn).next();
            // After a forced close, an entry may point past the log's end.
            if let Some(record) =
                found.filter(|it| !it.as_ref().is_err_and(|it| it.kind() == ErrorKind::NotFound)).transpose()?
                && Run::of(&record).map(|run| run.timeline == timeline.id && run.start <= position)?
            {
                return Ok(lsn);
            }
        }
        Ok(timeline.first_lsn)
    }

    pub(super) fn sweep_index(&self, oldest: &Timeline) -> Result<()> {
        let own = folder(oldest.id);
        let is_needed = |name: &str| name.starts_with(&own) && parse(name).is_some_and(|it| it.0 >= oldest.start);
        Ok(self.attachments.delete_before("index/", &format!("{own}~"), is_needed)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn golden_name() {
        assert_eq!(stem(26, Position(0x1_0300_0000)), "index/0000001A/FFFFFFFEFCFFFFFF-");
        assert_eq!(parse("index/0000001A/FFFFFFFEFCFFFFFF-77"), Some((Position(0x1_0300_0000), 77)));
    }
}
