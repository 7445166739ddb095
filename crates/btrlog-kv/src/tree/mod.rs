//! The B-tree of each keyspace. Any number of threads read them, and one at a time changes them.

mod allocate;
mod apply;
mod check;
mod clear;
mod garbage;
mod holes;
mod reshape;
mod view;

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

pub use allocate::Staged;
use garbage::Garbage;
use holes::Holes;
use parking_lot::{Mutex, RwLockReadGuard};
pub use view::View;

use crate::cache::{Body, Cache, Frame, Lookup};
use crate::disk::Disk;
use crate::error::Health;
use crate::history::History;
use crate::keys::Keyspace;
use crate::page::{Node, Page, PageId};
use crate::span::End;
use crate::storage::{Space, Storage, Superblock};
use crate::{Error, Options, Result};

/// The unnamed table's root. A root never moves: when it splits, both halves do.
const ROOT: PageId = 0;

#[derive(Debug)]
pub struct Tree {
    pub storage: Arc<Storage>,
    pub cache: Cache,
    pub space: Mutex<Space>,
    pub history: History,
    pub holes: Holes,
    pub garbage: Mutex<Garbage>,
    /// The root of the named tables, or 0 until one has had a key.
    named_root: AtomicU32,
    /// Held while the file grows.
    growth: Mutex<()>,
    health: Arc<Health>,
}

/// A leaf under its read latch.
pub struct Leaf<'a> {
    frame: &'a Frame,
    pub body: RwLockReadGuard<'a, Body>,
}

impl Tree {
    /// With `is_short_of_room`, it first gives all spare room back; see [`Tree::give_all_back`].
    pub fn open(
        storage: Storage,
        disk: Arc<dyn Disk>,
        superblock: &Superblock,
        options: &Options,
        health: Arc<Health>,
        is_short_of_room: bool,
    ) -> Result<Tree> {
        let storage = Arc::new(storage);
        let space = Mutex::new(storage.space());
        let cache = Cache::new(options, storage.clone(), health.clone());
        let history = History::new(options, disk);
        let (holes, garbage, growth) = Default::default();
        let named_root = superblock.roots.named.into();
        let tree = Tree { storage, cache, space, history, holes, garbage, named_root, growth, health };
        if is_short_of_room {
            tree.give_all_back()?;
        }
        tree.storage.sparse().map_or(Ok(()), |sparse| sparse.confirm_growth())?;
        tree.adopt_growth()?;
        if superblock.epoch == 0 {
            // A file of pages that is not empty tells an unfinished restore from an empty directory.
            tree.storage.packed().map_or(Ok(()), |packed| packed.get_segment())?;
            tree.new_root()?;
        }
        tree.find_garbage(&superblock.roots)?;
        if !is_short_of_room {
            tree.find_holes()?;
        }
        Ok(tree)
    }

    fn new_root(&self) -> Result<PageId> {
        let root = self.new_node()?;
        let id = root.id;
        self.install(vec![(root, Some(Page::build(self.storage.page_size, 0, &[])))]);
        Ok(id)
    }

    /// `None` if the keyspace has never had a key.
    #[inline]
    pub fn root(&self, space: Keyspace) -> Option<PageId> {
        match space {
            Keyspace::Unnamed => Some(ROOT),
            Keyspace::Named => Some(self.named_root.load(Acquire)).filter(|&root| root != ROOT),
        }
    }

    fn plant_named_root(&self) -> Result<PageId> {
        self.new_root().inspect(|&root| self.named_root.store(root, Release))
    }

    /// Whether it is certain that no table has a key.
    pub fn is_empty(&self) -> bool {
        let is_empty = |root: Leaf<'_>| root.body.page.node().count() == 0;
        let mut roots = Keyspace::ALL.into_iter().filter_map(|space| self.root(space));
        roots.all(|root| self.descend_to(root, u8::MAX, |_, _| 0).is_ok_and(is_empty))
    }

    /// The leaf that covers `key`.
    #[inline]
    pub fn find(&self, root: PageId, key: &[u8]) -> Result<Leaf<'_>> {
        self.descend(root, |node, _| node.route(key))
    }

    /// Follows `choose` to a leaf, and also returns where that ends for somebody who comes from `end`: the first key
    /// after it, or its own least key. With a `level` of 1, it stops at the leaf's parent, and returns that.
    #[inline]
    pub fn find_with_bound(
        &self,
        root: PageId,
        level: u8,
        end: End,
        choose: impl Fn(Node<'_>) -> usize,
    ) -> Result<(Leaf<'_>, Option<Vec<u8>>)> {
        // It is the last separator on that side of the way down.
        let (mut bound, mut has_bound) = (Vec::new(), false);
        let mut step = |node: Node<'_>, is_root: bool| {
            has_bound &= !is_root;
            if node.level() == 0 {
                return 0;
            }
            let child = choose(node);
            let separator = child + usize::from(end == End::Front);
            if (1..node.count()).contains(&separator) {
                node.cell(separator).key.clone_into(&mut bound);
                has_bound = true;
            }
            child
        };
        let last = self.descend_to(root, level, &mut step)?;
        // If the root has just become a leaf, this forgets the bound from an earlier attempt.
        step(last.body.page.node(), last.body.id == Some(root));
        Ok((last, has_bound.then_some(bound)))
    }

    /// Follows `choose` from `root` to a leaf. Its second argument is true at the root, where the way may begin anew.
    ///
    /// A parent stays latched until its child is, so no split or merge comes between. Rather than wait with a latch
    /// held, for a writer or for the disk, it lets go and starts again.
    #[inline]
    fn descend(&self, root: PageId, choose: impl FnMut(Node<'_>, bool) -> usize) -> Result<Leaf<'_>> {
        self.descend_to(root, 0, choose)
    }

    /// The same, but it stops at the first node that is not above `level`.
    #[inline]
    fn descend_to(&self, root: PageId, level: u8, mut choose: impl FnMut(Node<'_>, bool) -> usize) -> Result<Leaf<'_>> {
        let (mut id, mut parent, mut loaded) = (root, None::<RwLockReadGuard<'_, Body>>, None);
        loop {
            match self.cache.look_up(id) {
                Lookup::Found(frame, body) => {
                    let node = body.page.node();
                    if parent.is_some_and(|parent| node.level().checked_add(1) != Some(parent.page.node().level())) {
                        return Err(misplaced(id));
                    }
                    if node.level() <= level {
                        return Ok(Leaf { frame, body });
                    }
                    id = node.child(choose(node, id == root));
                    parent = Some(body);
                    continue;
                }
                Lookup::Latched(frame) => {
                    drop(parent);
                    drop(frame.read());
                }
                Lookup::Absent => {
                    let discards = self.cache.discards();
                    drop((parent, loaded));
                    loaded = self.cache.load(id, discards)?;
                }
            }
            id = root;
            parent = None;
        }
    }
}

fn misplaced(id: PageId) -> Error {
    Error::damaged(format!("page {id} is at the wrong level of the tree"))
}
