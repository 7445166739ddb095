//! Moving old values to archives, and merging those. Whatever fails here ends old views, and nothing else.
//!
//! Only values that some view sees are written. So a view costs one old value for each key, however often that changes.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, SeqCst};

use super::History;
use super::archive::{Archive, Cursor, Writer};
use super::old::{Cut, Old};
use crate::keys::{Key, Keyspace};

/// A read looks into every archive, so with more than these a commit waits for a merge.
const ARCHIVES_MAX: usize = 24;
/// It looks at every cut too, so the oldest beyond these become archives.
const CUTS_KEPT: usize = 64;
/// With more than these, a range delete waits for that.
const CUTS_MAX: usize = 4 * CUTS_KEPT;

/// Takes old values in order, and writes those that a view sees.
pub struct Sieve<'a> {
    history: &'a History,
    writer: Writer,
    keep_going: &'a dyn Fn() -> bool,
    /// The versions of the open views, in order. Any from `visible` on may still be opened.
    views: Vec<u64>,
    visible: u64,
    /// The key of the value before, and the version that replaced it.
    last: (Keyspace, Vec<u8>, u64),
}

impl Sieve<'_> {
    pub fn push(&mut self, old: Old<'_>) -> io::Result<()> {
        if !(self.keep_going)() {
            return Err(io::ErrorKind::Interrupted.into());
        }
        if self.writer.weight() > self.history.disk_size_max {
            return Err(io::Error::other("they have outgrown `Options::history_disk_size`"));
        }
        let (space, key, since) = &mut self.last;
        if old.key != (Key { space: *space, bytes: key }) {
            (*space, *since) = (old.key.space, 0);
            old.key.bytes.clone_into(key);
        }
        let (since, until) = (std::mem::replace(since, old.stamp.version), old.stamp.version);
        let first_view = self.views.get(self.views.partition_point(|&view| view < since));
        if first_view.is_some_and(|&view| view < until) || since.max(self.visible) < until {
            return self.writer.push(old);
        }
        if let Some(large) = old.large() {
            self.history.unseen.lock().extend(large.runs.iter().map(|run| (until, run.start)));
        }
        Ok(())
    }
}

impl History {
    /// Brings the memory back within its limit. Readers go on meanwhile.
    #[inline]
    pub fn make_room(&self) {
        if self.size() > self.size_max {
            self.make_room_slowly();
        }
    }

    #[cold]
    fn make_room_slowly(&self) {
        self.prune(self.visible.load(Acquire));
        let mut has_failed = self.archiving.lock();
        while self.size() > self.size_max {
            if self.disk_size_max == 0 {
                let oldest = self.layers.read().recent.first_version();
                self.forget_up_to(oldest.unwrap_or_default());
            } else if let Err((version, error)) = self.archive_memory(&|| true) {
                self.give_up(version, &error);
            }
            *has_failed = false;
        }
        drop(has_failed);
        while self.layers.read().archives.len() > ARCHIVES_MAX && self.merge(&|| true) {}
    }

    /// Does ahead of time what commits would otherwise have to wait for. Returns whether there may be more to do.
    pub fn work_ahead(&self, keep_going: &dyn Fn() -> bool) -> bool {
        if self.size() > self.size_max / 2 && self.disk_size_max > 0 {
            let mut has_failed = self.archiving.lock();
            // After a failure the values stay in memory, for as long as that has room.
            if !*has_failed || self.layers.read().frozen.is_none() {
                *has_failed = self.archive_memory(keep_going).is_err();
            }
        }
        self.merge(keep_going)
    }

    /// A failure comes with the last version whose values have found no place.
    fn archive_memory(&self, keep_going: &dyn Fn() -> bool) -> Result<(), (u64, io::Error)> {
        let frozen = {
            let layers = &mut *self.layers.write();
            layers.frozen.get_or_insert_with(|| Arc::new(std::mem::take(&mut layers.recent))).clone()
        };
        let written = self.write(keep_going, |sieve| frozen.all().try_for_each(|old| sieve.push(old)));
        let archive = written.map_err(|error| (frozen.last_version(), error))?;
        self.add(archive, |layers| layers.frozen = None);
        Ok(())
    }

    /// Merges the archives that are small beside each other, so that a value is written a few times, and they stay few.
    fn merge(&self, keep_going: &dyn Fn() -> bool) -> bool {
        let _merging = self.merging.lock();
        let mut inputs = self.layers.read().archives.clone();
        inputs.sort_by_key(|archive| archive.file_size);
        let (mut smaller, mut count) = (0, if inputs.len() > ARCHIVES_MAX { ARCHIVES_MAX / 2 } else { 0 });
        for (index, archive) in inputs.iter().enumerate() {
            if index >= 2 && smaller >= archive.file_size + archive.file_size / 2 {
                count = count.max(index + 1);
            }
            smaller += archive.file_size;
        }
        inputs.truncate(count);
        let Some(version) = inputs.iter().map(|archive| archive.last_version).max() else { return false };
        match self.write(&|| keep_going() && self.oldest_readable() < version, |sieve| merge(&inputs, sieve)) {
            Ok(archive) => self.add(archive, |layers| {
                layers.archives.retain(|archive| !inputs.iter().any(|input| Arc::ptr_eq(input, archive)));
            }),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return false,
            Err(error) => self.give_up(version, &error),
        }
        true
    }

    /// Turns the oldest cut into an archive if there are many, or with `is_pressing` only if there are too many. `read`
    /// gives its entries in order. Returns whether it has.
    pub fn archive_cut(
        &self,
        is_pressing: bool,
        keep_going: &dyn Fn() -> bool,
        read: impl FnOnce(&Cut, &mut Sieve<'_>) -> io::Result<()>,
    ) -> bool {
        let oldest = || {
            let cuts = &self.layers.read().cuts;
            cuts.front().filter(|_| cuts.len() > if is_pressing { CUTS_MAX } else { CUTS_KEPT }).cloned()
        };
        if oldest().is_none() {
            return false;
        }
        let merging = self.merging.lock();
        let Some(cut) = oldest() else { return false };
        let version = cut.stamp.version;
        match self.write(&|| keep_going() && self.oldest_readable() < version, |sieve| read(&cut, sieve)) {
            Ok(archive) => self.add(archive, |layers| layers.cuts.retain(|other| !Arc::ptr_eq(other, &cut))),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return false,
            Err(error) => self.give_up(version, &error),
        }
        drop(merging);
        while self.merge(keep_going) {}
        true
    }

    fn write(
        &self,
        keep_going: &dyn Fn() -> bool,
        fill: impl FnOnce(&mut Sieve<'_>) -> io::Result<()>,
    ) -> io::Result<Option<Archive>> {
        if self.disk_size_max == 0 {
            return Err(io::Error::other("the options allow them no disk"));
        }
        let writer = Writer::new(self.disk.nameless()?);
        let visible = self.visible.load(Acquire);
        self.thinned.fetch_max(visible, SeqCst);
        let views = self.readers.lock().range(self.oldest_readable()..).map(|(&version, _)| version).collect();
        let mut sieve = Sieve { history: self, writer, keep_going, views, visible, last: Default::default() };
        fill(&mut sieve)?;
        sieve.writer.finish()
    }

    /// Puts an archive in the place of what `remove` takes away, in one step for readers.
    fn add(&self, archive: Option<Archive>, remove: impl FnOnce(&mut super::Layers)) {
        let archive = archive.map(Arc::new);
        let mut layers = self.layers.write();
        remove(&mut layers);
        layers.archives.extend(archive.clone().filter(|archive| archive.last_version > self.oldest_readable()));
        self.note_size(&layers);
        drop(layers);
        while self.disk_size() > self.disk_size_max {
            let oldest = self.layers.read().archives.iter().map(|archive| archive.last_version).min();
            self.forget_up_to(oldest.unwrap_or_default());
        }
    }

    /// Ends the views from before `version`.
    pub(super) fn give_up(&self, version: u64, error: &io::Error) {
        tracing::warn!(%error, "old values cannot be kept on the disk, so the views that need them have ended");
        self.forget_up_to(version);
    }
}

fn merge(archives: &[Arc<Archive>], sieve: &mut Sieve<'_>) -> io::Result<()> {
    let mut cursors: Vec<_> = archives.iter().map(|archive| Cursor::new(archive)).collect();
    cursors.iter_mut().try_for_each(|cursor| cursor.seek(Key { space: Keyspace::Unnamed, bytes: &[] }))?;
    loop {
        let heads = cursors.iter().enumerate().filter_map(|(index, cursor)| Some((index, cursor.get()?)));
        let Some((index, old)) = heads.min_by_key(|(_, old)| (old.key, old.stamp)) else { return Ok(()) };
        sieve.push(old)?;
        cursors[index].advance()?;
    }
}
