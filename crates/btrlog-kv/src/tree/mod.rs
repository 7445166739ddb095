//! The B-tree. Any number of threads read it, and one at a time changes it.

mod allocate;
mod apply;
mod check;
mod holes;
mod reshape;
mod view;

use std::sync::Arc;

pub use allocate::Staged;
use holes::Holes;

use parking_lot::{Mutex, RwLockReadGuard};
pub use view::View;

use crate::cache::{Body, Cache, Frame, Lookup};

use crate::error::Health;
use crate::history::History;
use crate::page::{Node, Page, PageId};
use crate::storage::{Space, Storage, Superblock};
use crate::{Error, Options, Result};

/// The root never moves: when it splits, both halves do.
const ROOT: PageId = 0;

#[derive(Debug)]
pub struct Tree {
    pub storage: Arc<Storage>,
    pub cache: Cache,
    pub space: Mutex<Space>,
    pub history: History,
    pub holes: Holes,
    /// Held while the file grows.
    growth: Mutex<()>,
    health: Arc<Health>,
}

/// A leaf under its read latch.
pub struct Leaf<'a> {
    frame: &'a Frame,
    pub body: RwLockReadGuard<'a, Body>,
}

impl Leaf<'_> {
    pub fn is_root(&self) -> bool {
        self.body.id == Some(ROOT)
    }
}

impl Tree {
    /// With `is_short_of_room`, it first gives all spare room back; see [`Tree::give_all_back`].
    pub fn open(
        storage: Storage,
        superblock: &Superblock,
        options: &Options,
        health: Arc<Health>,
        is_short_of_room: bool,
    ) -> Result<Tree> {
        let storage = Arc::new(storage);
        let space = Mutex::new(storage.space());
        let cache = Cache::new(options, storage.clone(), health.clone());
        let history = History::new(options.history_size);
        let tree = Tree { storage, cache, space, history, holes: Holes::default(), growth: Mutex::new(()), health };
        if is_short_of_room {
            tree.give_all_back()?;
        }
        tree.storage.sparse().map_or(Ok(()), |sparse| sparse.confirm_growth())?;
        tree.adopt_growth()?;
        if superblock.epoch == 0 {
            let root = tree.new_node()?;
            tree.install(vec![(root, Some(Page::build(superblock.page_size, 0, &[])))]);
        }
        if !is_short_of_room {
            tree.find_holes()?;
        }
        Ok(tree)
    }

    /// The leaf that covers `key`.
    #[inline]
    pub fn find(&self, key: &[u8]) -> Result<Leaf<'_>> {
        self.descend(|node, _| node.route(key))
    }

    /// Follows `choose` from the root to a leaf. Its second argument is true at the root, where the way may begin anew.
    ///
    /// A parent stays latched until its child is, so no split or merge comes between. Rather than wait with a latch
    /// held, for a writer or for the disk, it lets go and starts again.
    #[inline]
    pub fn descend(&self, mut choose: impl FnMut(Node<'_>, bool) -> usize) -> Result<Leaf<'_>> {
        let (mut id, mut parent, mut loaded) = (ROOT, None::<RwLockReadGuard<'_, Body>>, None);
        loop {
            match self.cache.look_up(id) {
                Lookup::Found(frame, body) => {
                    let node = body.page.node();
                    if parent.is_some_and(|parent| node.level().checked_add(1) != Some(parent.page.node().level())) {
                        return Err(misplaced(id));
                    }
                    if node.level() == 0 {
                        return Ok(Leaf { frame, body });
                    }
                    id = node.child(choose(node, id == ROOT));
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
            id = ROOT;
            parent = None;
        }
    }
}

fn misplaced(id: PageId) -> Error {
    Error::damaged(format!("page {id} is at the wrong level of the tree"))
}
