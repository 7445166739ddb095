//! The subtrees that range deletes have cut off, until they have been freed.
//!
//! Their roots form a list, since the first child of each is the root before it. They are freed oldest first, from the
//! leaves up and from left to right. So a checkpoint needs only the last root, their number, and how far the oldest has
//! come, and freeing writes no page.

use std::collections::VecDeque;
use std::io;
use std::sync::Weak;
use std::sync::atomic::Ordering::Acquire;

use super::reshape::copy;
use super::{ROOT, Tree, misplaced};
use crate::history::{Cut, Old};
use crate::keys::Key;
use crate::page::{Node, PageId};
use crate::storage::{LEVELS_MAX, LargeValue, Roots, Run};
use crate::{Error, ErrorKind, Result};

/// The key of the first real child of such a root. No cut has the empty key, so no search takes the link.
pub const FIRST_KEY: &[u8] = &[0];

#[derive(Debug)]
struct Subtree {
    root: PageId,
    /// The commit that cut it off.
    version: u64,
    cut: Weak<Cut>,
}

/// It changes only under the commit lock.
#[derive(Debug, Default)]
pub struct Garbage {
    subtrees: VecDeque<Subtree>,
    freed: [u16; LEVELS_MAX],
}

impl Garbage {
    pub fn count(&self) -> usize {
        self.subtrees.len()
    }

    pub(super) fn last_root(&self) -> Option<PageId> {
        self.subtrees.back().map(|subtree| subtree.root)
    }

    pub(super) fn push(&mut self, root: PageId, version: u64, cut: Weak<Cut>) {
        self.subtrees.push_back(Subtree { root, version, cut });
    }

    /// The oldest subtree's root and version, and how far it has been freed, unless a view may still read it.
    fn next(&self) -> Option<(PageId, u64, [u16; LEVELS_MAX])> {
        let oldest = self.subtrees.front().filter(|oldest| oldest.cut.strong_count() == 0)?;
        Some((oldest.root, oldest.version, self.freed))
    }
}

/// The index of a node's first child that has not been freed, if the node is on the leftmost path that is left.
pub(super) fn first_left(id: PageId, node: Node<'_>, is_root: bool, freed: &[u16; LEVELS_MAX]) -> Result<usize> {
    match freed.get(usize::from(node.level())) {
        Some(&count) if node.level() > 0 || !is_root => Ok(usize::from(count) + usize::from(is_root)),
        _ => Err(misplaced(id)),
    }
}

/// Damage among deleted data costs only the room of what it points to, which a check then reports.
fn unless_damaged<T>(read: Result<T>) -> Result<Option<T>> {
    match read {
        Err(error) if error.kind() == ErrorKind::Corrupt => {
            tracing::warn!(%error, "a page of a deleted range cannot be read, so any that it points to keep their room");
            Ok(None)
        }
        read => read.map(Some),
    }
}

impl Tree {
    /// What a checkpoint records. The caller holds the commit lock, or needs only a hint.
    pub fn roots(&self) -> Roots {
        let garbage = self.garbage.lock();
        Roots {
            named: self.named_root.load(Acquire),
            last_cut: garbage.last_root().unwrap_or(ROOT),
            cut_count: garbage.count() as u32,
            freed: garbage.freed,
        }
    }

    pub(super) fn find_garbage(&self, roots: &Roots) -> Result<()> {
        let (mut subtrees, mut root) = (VecDeque::new(), roots.last_cut);
        for _ in 0..roots.cut_count {
            let Some(page) = unless_damaged(self.pin(root))?.as_ref().map(copy) else { break };
            subtrees.push_front(Subtree { root, version: 0, cut: Weak::new() });
            first_left(root, page.node(), true, &roots.freed)?;
            root = page.node().child(0);
        }
        let freed = if subtrees.len() == roots.cut_count as usize { roots.freed } else { [0; _] };
        *self.garbage.lock() = Garbage { subtrees, freed };
        Ok(())
    }

    pub fn can_collect(&self) -> bool {
        self.garbage.lock().next().is_some()
    }

    /// Brings up to `count` of the next pages to be freed into the cache, and returns how many can be freed without
    /// the disk. Nobody else may be collecting.
    pub fn prefetch_garbage(&self, count: usize) -> Result<usize> {
        self.load_garbage(count)
            .or_else(|error| if error.kind() == ErrorKind::Corrupt { Ok(count) } else { Err(error) })
    }

    fn load_garbage(&self, count: usize) -> Result<usize> {
        let Some((root, _, freed)) = self.garbage.lock().next() else { return Ok(0) };
        let mut id = root;
        loop {
            let page = copy(&self.pin(id)?);
            let node = page.node();
            let left = first_left(id, node, id == root, &freed)?..node.count();
            if node.level() <= 1 || left.is_empty() {
                let leaves = left.take(if node.level() == 1 { count.min(self.cache.frame_count() / 8) } else { 0 });
                leaves.clone().try_for_each(|index| self.pin(node.child(index)).map(drop))?;
                return Ok(leaves.len().max(1));
            }
            id = self.pin_child(&page, left.start)?.id;
        }
    }

    /// Frees up to `count` nodes with their large values. It changes the tree, but a failure leaves nothing half done.
    pub fn collect(&self, count: usize, is_replay: bool) -> Result<()> {
        let free = |version, run| if is_replay { self.free(0, run) } else { self.free_later(version, run) };
        'nodes: for _ in 0..count {
            let Some((root, version, mut freed)) = self.garbage.lock().next() else { break };
            let Some(mut pin) = unless_damaged(self.pin(root))? else {
                let mut garbage = self.garbage.lock();
                garbage.subtrees.pop_front();
                garbage.freed = [0; _];
                continue;
            };
            let level = loop {
                // This also waits for any reader that came down here before the cut.
                let mut body = pin.frame.write();
                let (node, level) = (body.page.node(), body.page.node().level());
                let index = first_left(pin.id, node, pin.id == root, &freed)?;
                if level > 0 && index < node.count() {
                    let child = node.child(index);
                    drop(body);
                    let below = match unless_damaged(self.pin(child))? {
                        Some(_pin) => unless_damaged(self.pin_at(child, level - 1))?,
                        None if self.storage.has_node(child) && self.cache.discard_if_absent(child) => {
                            free(0, Run { start: child, count: 1 });
                            None
                        }
                        None => None,
                    };
                    let Some(below) = below else {
                        freed[..usize::from(level)].fill(0);
                        freed[usize::from(level)] += 1;
                        self.garbage.lock().freed = freed;
                        continue 'nodes;
                    };
                    pin = below;
                    continue;
                }
                let references = node.cells().filter(|cell| cell.value.is_large);
                let values = references.map(|cell| LargeValue::decode(cell.value.bytes)).collect::<Result<Vec<_>>>()?;
                self.cache.discard(pin.frame, &mut body);
                // An archive may still refer to them.
                values.into_iter().flat_map(|value| value.runs).for_each(|run| free(version, run));
                free(0, Run { start: pin.id, count: 1 });
                break usize::from(level);
            };
            freed[level] = 0;
            let mut garbage = self.garbage.lock();
            if pin.id == root {
                garbage.subtrees.pop_front();
            } else {
                freed[level + 1] += 1;
            }
            garbage.freed = freed;
        }
        Ok(())
    }

    /// See [`History::archive_cut`](crate::history::History::archive_cut).
    pub fn archive_cut(&self, is_pressing: bool, keep_going: &dyn Fn() -> bool) -> bool {
        self.history.archive_cut(is_pressing, keep_going, |cut, sieve| {
            self.read_cut(cut, cut.root, None, &mut |old| sieve.push(old))
        })
    }

    fn read_cut(
        &self,
        cut: &Cut,
        id: PageId,
        level: Option<u8>,
        take: &mut dyn FnMut(Old<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        let pinned: Result<_, Error> = level.map_or_else(|| self.pin(id), |level| self.pin_at(id, level));
        let page = copy(&pinned.map_err(io::Error::other)?);
        let node = page.node();
        match node.level().checked_sub(1) {
            Some(below) => (usize::from(id == cut.root)..node.count())
                .try_for_each(|index| self.read_cut(cut, node.child(index), Some(below), take)),
            None => node.cells().try_for_each(|cell| {
                let key = Key { space: cut.span.space, bytes: cell.key };
                take(Old { key, stamp: cut.stamp, value: Some(cell.value) })
            }),
        }
    }
}
