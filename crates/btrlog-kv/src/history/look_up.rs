//! Finding what has changed since a version, wherever the history has it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::{hint, io};

use super::archive::{Archive, Cursor};
use super::old::{Cut, Old, Stamp};
use super::{History, too_old};
use crate::Result;
use crate::keys::Key;
use crate::page::LeafValue;
use crate::span::{End, Span};

/// One look takes at most this many old values, and about this many bytes of them.
const COUNT_MAX: usize = 256;
const SIZE_MAX: usize = 64 << 10;
/// It also passes over no more than these at a time, or each leaf of a cut could pay for all that came after the cut.
const PASSED_MAX: usize = 1024;
/// A large commit takes the lock for a moment with each key. The lock's own wait would soon yield the processor, which
/// on a busy machine costs a reader whole time slices.
const SPINS_MAX: usize = 2000;

#[derive(Debug)]
struct Found {
    stamp: Stamp,
    value: Option<(Vec<u8>, bool)>,
}

/// How the keys of a span were at a version.
#[derive(Debug)]
pub struct Past {
    /// The keys that it answers for.
    pub span: Span,
    /// If this is set, its subtree takes the place of the tree.
    pub cut: Option<Arc<Cut>>,
    found: BTreeMap<Vec<u8>, Found>,
    size: usize,
    passed: usize,
    version: u64,
    end: End,
}

impl Past {
    /// The keys in `span`, which is not empty, that were otherwise than in the tree or the cut.
    pub fn values(&self, span: &Span) -> impl DoubleEndedIterator<Item = (&[u8], Option<LeafValue<'_>>)> + use<'_> {
        self.found.range::<[u8], _>(span.bounds()).map(|(key, found)| {
            (&key[..], found.value.as_ref().map(|(bytes, is_large)| LeafValue { bytes, is_large: *is_large }))
        })
    }

    /// Takes a value if it is the first that was replaced. Returns false if its key is outside the span.
    fn offer(&mut self, Old { key, stamp, value }: Old<'_>) -> bool {
        if !self.span.contains(key) {
            return false;
        }
        let known = self.found.get(key.bytes).map(|found| found.stamp).or(self.cut.as_ref().map(|cut| cut.stamp));
        if stamp.version <= self.version || known.is_some_and(|known| known < stamp) {
            return self.pass_over(key.bytes);
        }
        let found = Found { stamp, value: value.map(|value| (value.bytes.to_vec(), value.is_large)) };
        let size = |found: &Found| found.value.as_ref().map_or(0, |(bytes, _)| bytes.len());
        self.size += size(&found);
        self.size -= self.found.insert(key.bytes.to_vec(), found).as_ref().map_or(0, size);
        while self.found.len() > COUNT_MAX || self.size > SIZE_MAX {
            let farthest = if self.end == End::Front { self.found.pop_last() } else { self.found.pop_first() };
            let (key, found) = farthest.expect("it has a size");
            self.size -= size(&found);
            self.span.stop_before(&key, self.end);
        }
        true
    }

    /// Returns false if it has ended the span before this key.
    fn pass_over(&mut self, key: &[u8]) -> bool {
        self.passed += 1;
        if self.passed < PASSED_MAX {
            return true;
        }
        let mut shorter = self.span.clone();
        shorter.stop_before(key, self.end);
        if shorter.is_empty() {
            return true;
        }
        self.found.retain(|bytes, _| shorter.contains(Key { space: shorter.space, bytes }));
        self.size = self.found.values().filter_map(|found| found.value.as_ref()).map(|(bytes, _)| bytes.len()).sum();
        (self.span, self.passed) = (shorter, 0);
        false
    }

    fn search(&mut self, archive: &Archive) -> io::Result<()> {
        let mut cursor = Cursor::new(archive);
        if self.end == End::Front {
            cursor.seek(self.span.first())?;
            while cursor.get().is_some_and(|old| self.offer(old)) {
                cursor.advance()?;
            }
        } else {
            cursor.seek(self.span.limit())?;
            while cursor.retreat()? && cursor.get().is_some_and(|old| self.offer(old)) {}
        }
        Ok(())
    }
}

impl History {
    /// Answers for as much of `span`, which is not empty, as one look takes from its `end`.
    pub fn past(&self, mut span: Span, end: End, version: u64) -> Result<Past> {
        let try_read = |_| self.layers.try_read().ok_or_else(hint::spin_loop).ok();
        let layers = (0..SPINS_MAX).find_map(try_read).unwrap_or_else(|| self.layers.read());
        self.check(version)?;
        let mut later_cuts = layers.cuts.iter().filter(|cut| cut.stamp.version > version);
        let cut = later_cuts.find(|cut| span.narrow(&cut.span, end)).cloned();
        let mut past = Past { span, cut, found: BTreeMap::new(), size: 0, passed: 0, version, end };
        for recent in layers.in_memory() {
            let mut olds = recent.since(&past.span, version);
            while end.take(&mut olds).is_some_and(|old| past.offer(old)) {}
        }
        let archives: Vec<_> = layers.archives.iter().filter(|it| it.last_version > version).cloned().collect();
        drop(layers);
        archives.iter().try_for_each(|archive| self.reading(archive, past.search(archive)))?;
        Ok(past)
    }

    /// Whether a commit after `version` has replaced any of these keys, or any in these spans, which are not empty.
    /// If not, it returns the cuts since then, which may still have some. Nobody may be committing.
    pub fn find_change<'a>(
        &self,
        keys: impl Iterator<Item = Key<'a>> + Clone,
        spans: impl Iterator<Item = &'a Span> + Clone,
        version: u64,
    ) -> Result<Option<Vec<Arc<Cut>>>> {
        // The lock is taken for each, so that no reader waits long. What leaves the memory meanwhile is found below.
        let is_in_memory = |test: &dyn Fn(&super::Recent) -> bool| self.layers.read().in_memory().any(test);
        if keys.clone().any(|key| is_in_memory(&|recent| recent.has_changed(key, version)))
            || spans.clone().any(|span| is_in_memory(&|recent| recent.since(span, version).next().is_some()))
        {
            return Ok(None);
        }
        let layers = self.layers.read();
        self.check(version)?;
        let archives: Vec<_> = layers.archives.iter().filter(|it| it.last_version > version).cloned().collect();
        let cuts = layers.cuts.iter().filter(|cut| cut.stamp.version > version).cloned().collect();
        drop(layers);
        for archive in &archives {
            let mut cursor = Cursor::new(archive);
            for span in keys.clone().map(Span::only).chain(spans.clone().cloned()) {
                if self.reading(archive, seek_change(&mut cursor, &span, version))? {
                    return Ok(None);
                }
            }
        }
        Ok(Some(cuts))
    }

    /// An archive that cannot be read is no damage to the database.
    fn reading<T>(&self, archive: &Archive, read: io::Result<T>) -> Result<T> {
        read.map_err(|error| {
            self.give_up(archive.last_version, &error);
            too_old().about(format_args!("old values cannot be read from the disk ({error})"))
        })
    }
}

/// Returns whether it finds one.
fn seek_change(cursor: &mut Cursor<'_>, span: &Span, version: u64) -> io::Result<bool> {
    cursor.seek(span.first())?;
    while let Some(old) = cursor.get().filter(|old| span.contains(old.key)) {
        if old.stamp.version > version {
            return Ok(true);
        }
        cursor.advance()?;
    }
    Ok(false)
}
