//! What commits have replaced. It gives views their past, and commits their conflicts.
//!
//! A **version** counts the commits since the database was opened. What is replaced is recorded before its leaf changes,
//! and a reader looks here after it has read the leaf. A key's value at a version is the first that was replaced after it.
//!
//! Old values begin in memory, and move to **archives** when that is full. A range delete leaves **cuts**.

mod archive;
mod look_up;
mod old;
mod recent;
mod spill;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};

use archive::Archive;
use old::Stamp;
pub use old::{Cut, Old};
use parking_lot::{Mutex, RwLock, RwLockWriteGuard};
use recent::Recent;

use crate::disk::Disk;
use crate::keys::Key;
use crate::page::{LeafValue, PageId};
use crate::span::Span;
use crate::storage::Run;
use crate::{Error, ErrorKind, Options, Result};

/// Readers get their turn after this many values have been forgotten.
const FORGOTTEN_AT_ONCE: usize = 256;
/// With less memory than this, nearly every commit would write a file.
const ARCHIVING_SIZE_MIN: usize = 64 << 10;

/// Whoever holds these locked does no I/O, and frees little memory.
#[derive(Debug, Default)]
struct Layers {
    recent: Recent,
    /// Older values in memory, which are on their way to an archive.
    frozen: Option<Arc<Recent>>,
    archives: Vec<Arc<Archive>>,
    /// Oldest first.
    cuts: VecDeque<Arc<Cut>>,
    next_order: u64,
}

impl Layers {
    fn stamp(&mut self, version: u64) -> Stamp {
        self.next_order += 1;
        Stamp { version, order: self.next_order }
    }

    fn in_memory(&self) -> impl Iterator<Item = &Recent> {
        self.frozen.as_deref().into_iter().chain([&self.recent])
    }
}

#[derive(Debug)]
pub struct History {
    layers: RwLock<Layers>,
    /// How many views are open at each version.
    readers: Mutex<BTreeMap<u64, usize>>,
    /// A view of an earlier version cannot be read, since values that it needs have been forgotten.
    oldest_readable: AtomicU64,
    /// No view begins before this any more.
    visible: AtomicU64,
    /// Before this version, only what the open views see has been kept.
    thinned: AtomicU64,
    /// The version of the last cut, which changes what a leaf covers without a trace in it.
    last_cut: AtomicU64,
    /// The large values that no view sees, though some are older: the version that replaced each, and a first page.
    unseen: Mutex<BTreeSet<(u64, PageId)>>,
    /// Its holder may freeze values and archive them. It is true while the frozen ones have found no room.
    archiving: Mutex<bool>,
    /// Its holder may replace archives and cuts.
    merging: Mutex<()>,
    size: AtomicUsize,
    size_max: usize,
    disk_size_max: u64,
    disk: Arc<dyn Disk>,
}

impl History {
    pub fn new(options: &Options, disk: Arc<dyn Disk>) -> History {
        History {
            layers: RwLock::default(),
            readers: Mutex::default(),
            oldest_readable: 0.into(),
            visible: 0.into(),
            thinned: 0.into(),
            last_cut: 0.into(),
            unseen: Mutex::default(),
            archiving: Mutex::default(),
            merging: Mutex::default(),
            size: 0.into(),
            size_max: options.history_size,
            disk_size_max: if options.history_size < ARCHIVING_SIZE_MIN { 0 } else { options.history_disk_size },
            disk,
        }
    }

    pub fn oldest_readable(&self) -> u64 {
        self.oldest_readable.load(SeqCst)
    }

    /// Whether a read at `version` that has registered no view may have been wrong.
    #[inline]
    pub fn is_thinned_after(&self, version: u64) -> bool {
        version < self.thinned.load(SeqCst)
    }

    /// Whether a leaf that has just been read may differ from what it was at `version`.
    #[inline]
    pub fn may_differ(&self, leaf_version: u64, version: u64) -> bool {
        leaf_version > version || self.last_cut.load(SeqCst) > version
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size.load(Relaxed)
    }

    pub fn disk_size(&self) -> u64 {
        self.layers.read().archives.iter().map(|archive| archive.weight).sum()
    }

    /// Registers a view at the version that `visible` gives, unless its past is gone already.
    pub fn enter(&self, visible: impl FnOnce() -> u64) -> Option<u64> {
        let mut readers = self.readers.lock();
        let version = Some(visible()).filter(|&version| version >= self.oldest_readable())?;
        *readers.entry(version).or_default() += 1;
        Some(version)
    }

    pub fn leave(&self, version: u64) {
        let mut readers = self.readers.lock();
        match readers.get_mut(&version) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(readers.remove(&version)),
        }
    }

    /// [`History::make_room`] must follow, once the leaf's latch has been let go.
    pub fn record(&self, version: u64, key: Key<'_>, value: Option<LeafValue<'_>>) {
        if version > self.oldest_readable() {
            let mut layers = self.layers.write();
            let stamp = layers.stamp(version);
            layers.recent.push(Old { key, stamp, value });
            self.note_size(&layers);
        }
    }

    /// The subtree may be freed once the result has lapsed.
    pub fn record_cut(&self, version: u64, span: Span, root: PageId) -> Weak<Cut> {
        if version <= self.oldest_readable() {
            self.last_cut.fetch_max(version, SeqCst);
            return Weak::new();
        }
        let mut layers = self.layers.write();
        let cut = Arc::new(Cut { stamp: layers.stamp(version), span, root });
        layers.cuts.push_back(cut.clone());
        self.last_cut.fetch_max(version, SeqCst);
        Arc::downgrade(&cut)
    }

    fn note_size(&self, layers: &Layers) {
        self.size.store(layers.in_memory().map(|recent| recent.size).sum(), Relaxed);
    }

    /// Takes note that every view from now on is at least of this version.
    #[inline]
    pub fn note_visible(&self, visible: u64) {
        self.visible.store(visible, Release);
    }

    /// Forgets what no open view needs, nor any that begins from `visible` on.
    pub fn prune(&self, visible: u64) {
        let oldest =
            self.readers.lock().range(self.oldest_readable()..).next().map_or(visible, |(&version, _)| version);
        if oldest.min(visible) > self.oldest_readable() {
            self.forget_up_to(oldest.min(visible));
        }
    }

    /// Ends the views that keep more on the disk than the memory accounts for. Returns whether there were any.
    pub fn give_up_disk(&self, visible: u64) -> bool {
        let layers = self.layers.read();
        let cuts = layers.cuts.iter().map(|cut| cut.stamp.version);
        let last = layers.archives.iter().map(|archive| archive.last_version).chain(cuts).max();
        drop(layers);
        last.inspect(|&last| self.forget_up_to(last.min(visible))).is_some()
    }

    fn forget_up_to(&self, version: u64) {
        let mut layers = self.layers.write();
        let version = self.oldest_readable.fetch_max(version, SeqCst).max(version);
        while layers.cuts.front().is_some_and(|cut| cut.stamp.version <= version) {
            layers.cuts.pop_front();
        }
        let archives: Vec<_> = layers.archives.extract_if(.., |archive| archive.last_version <= version).collect();
        let frozen = layers.frozen.take_if(|frozen| frozen.last_version() <= version);
        let recent = (layers.recent.last_version() <= version).then(|| std::mem::take(&mut layers.recent));
        while (0..FORGOTTEN_AT_ONCE).all(|_| layers.recent.forget_one(version)) {
            RwLockWriteGuard::bump(&mut layers);
        }
        self.note_size(&layers);
        drop(layers);
        drop((archives, frozen, recent));
    }

    pub fn check(&self, version: u64) -> Result<()> {
        if version < self.oldest_readable() { Err(too_old()) } else { Ok(()) }
    }

    /// Lends `body` a test of whether no view can read a run that a version has freed. A run passes it only once.
    pub fn with_reusable<T>(&self, body: impl FnOnce(&mut dyn FnMut(u64, Run) -> bool) -> T) -> T {
        let oldest = self.oldest_readable();
        let mut unseen = self.unseen.lock();
        *unseen = unseen.split_off(&(oldest + 1, 0));
        body(&mut |version, run| version <= oldest || unseen.remove(&(version, run.start)))
    }
}

fn too_old() -> Error {
    ErrorKind::Conflict.because(
        "the view is too old, since the values replaced after it have outgrown the history's size or the disk: begin \
         again, or allow more with `Options::history_disk_size`",
    )
}
