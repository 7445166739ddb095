//! What the cache, the tree and a checkpoint ask of either layout.

use std::sync::Arc;

use super::packed::{self, Packed};
use super::space::{Kind, MapChanges, Run, Space};
use super::sparse::{self, Sparse, WriteCosts};
use super::superblock::{Index, Superblock};
use super::value::{LargeValue, stride};
use crate::codec::with_buffer;
use crate::disk::{Disk, names};
use crate::error::Health;
use crate::page::{Page, PageId};
use crate::{Error, Layout, Options, Release, Result};

#[derive(Debug)]
pub struct Storage {
    pub page_size: usize,
    pub(super) pages: Pages,
    /// Holds the directory's lock.
    disk: Arc<dyn Disk>,
}

#[derive(Debug)]
pub(super) enum Pages {
    Packed(Box<Packed>),
    Sparse(Box<Sparse>),
}

/// A write that is ready in a buffer.
#[derive(Clone, Copy, Debug)]
pub enum Image {
    Packed(packed::Image),
    Sparse(sparse::Image),
}

impl Image {
    pub fn is_base(self) -> bool {
        match self {
            Image::Packed(image) => image.is_base(),
            Image::Sparse(image) => image.is_base(),
        }
    }
}

/// Makes the same call on either layout.
macro_rules! either {
    ($storage:expr, $pages:ident => $call:expr) => {
        match &$storage.pages {
            Pages::Packed($pages) => $call,
            Pages::Sparse($pages) => $call,
        }
    };
}

impl Storage {
    /// Reads and verifies the checkpoint's map or table. It writes nothing.
    pub fn open(
        disk: Arc<dyn Disk>,
        superblock: &Superblock,
        options: &Options,
        health: Arc<Health>,
    ) -> Result<Storage> {
        let pages = match &superblock.index {
            Index::Packed(root) => Pages::Packed(Box::new(Packed::open(&*disk, superblock, root, health)?)),
            Index::Sparse { .. } => Pages::Sparse(Box::new(Sparse::open(&*disk, superblock, options, health)?)),
        };
        Ok(Storage { page_size: superblock.page_size, pages, disk })
    }

    /// Whether a page has ever been written in this directory.
    pub fn has_pages(disk: &dyn Disk) -> Result<bool> {
        [names::PACKED, names::PAGES].into_iter().try_fold(false, |found, name| {
            let size = || if disk.has(name)? { disk.open(name)?.size() } else { Ok(0) };
            Ok(found || size().map_err(|error| Error::io(format_args!("open the file {name}"), error))? > 0)
        })
    }

    /// Removes the files that a conversion has left, whether it got to the end or not. Both superblocks must be durable.
    pub fn remove_other_layout(&self) -> Result<()> {
        let others: &[&str] = match self.layout() {
            Layout::Packed => &[names::PAGES, names::MAPS[0], names::MAPS[1]],
            Layout::Sparse => &[names::PACKED],
        };
        others.iter().try_for_each(|name| {
            let remove = || if self.disk.has(name)? { self.disk.remove(name) } else { Ok(()) };
            remove().map_err(|error| Error::io(format_args!("remove the file {name}"), error))
        })
    }

    pub fn layout(&self) -> Layout {
        if self.packed().is_some() { Layout::Packed } else { Layout::Sparse }
    }

    #[inline]
    pub fn packed(&self) -> Option<&Packed> {
        if let Pages::Packed(packed) = &self.pages { Some(packed) } else { None }
    }

    #[inline]
    pub fn sparse(&self) -> Option<&Sparse> {
        if let Pages::Sparse(sparse) = &self.pages { Some(sparse) } else { None }
    }

    /// What happens to old copies, beyond what the layout does by itself.
    pub fn release(&self) -> Release {
        self.sparse().map_or(Release::Keep, |sparse| sparse.release)
    }

    /// How much of a large value goes to each page.
    pub fn stride(&self) -> usize {
        stride(self.page_size)
    }

    /// About what the pages take on the disk.
    pub fn size(&self) -> u64 {
        either!(self, pages => pages.size())
    }

    /// The free pages of the checkpoint that it was opened with.
    pub fn space(&self) -> Space {
        either!(self, pages => pages.space())
    }

    /// How many pages there is room for.
    pub fn page_capacity(&self) -> Result<u32> {
        either!(self, pages => pages.page_capacity())
    }

    /// Makes room for `count` pages. On a full disk it may get part of the way.
    pub fn grow(&self, count: u32) -> Result<()> {
        either!(self, pages => pages.grow(count))
    }

    /// Whether a node has been written under this number.
    pub fn has_node(&self, id: PageId) -> bool {
        either!(self, pages => pages.kind(id)) == Kind::Node
    }

    /// Reads and verifies a node.
    pub fn load(&self, id: PageId, page: &mut Page) -> Result<WriteCosts> {
        match &self.pages {
            Pages::Packed(packed) => packed.load(id, page).map(|()| WriteCosts::default()),
            Pages::Sparse(sparse) => sparse.load(id, page),
        }
    }

    /// Lends a buffer for an [`Image`].
    pub fn with_image_buffer<T>(&self, body: impl FnOnce(&mut [u8]) -> T) -> T {
        with_buffer(self.page_size, body)
    }

    /// Prepares a node's next write, if it needs one. No other write of that node may be under way.
    pub fn encode(&self, id: PageId, page: &mut Page, costs: &mut WriteCosts, buffer: &mut [u8]) -> Option<Image> {
        match &self.pages {
            Pages::Packed(packed) => packed.encode(id, page, buffer).map(Image::Packed),
            Pages::Sparse(sparse) => Some(Image::Sparse(sparse.encode(id, page, costs, buffer))),
        }
    }

    /// From its return on, a load gives this image.
    pub fn write(&self, image: Image, buffer: &[u8]) -> Result<()> {
        match (&self.pages, image) {
            (Pages::Packed(packed), Image::Packed(image)) => packed.write(image, buffer),
            (Pages::Sparse(sparse), Image::Sparse(image)) => sparse.write(image, buffer),
            _ => unreachable!("an image goes to the storage that made it"),
        }
    }

    /// No checkpoint has the value until it is [entered](Storage::enter).
    pub fn write_value(&self, large: &LargeValue, value: &[u8]) -> Result<()> {
        large
            .parts(self.stride())
            .try_for_each(|(run, part)| either!(self, pages => pages.write_run(run, &value[part])))
    }

    /// Reads and verifies a value, and appends it to `output`.
    pub fn read_value(&self, large: &LargeValue, output: &mut Vec<u8>) -> Result<()> {
        large.read(self.stride(), output, |run, size, output| either!(self, pages => pages.read_run(run, size, output)))
    }

    /// Frees pages at once, unless the last checkpoint needs their slots. Nobody may read or write them any more.
    pub fn try_forget(&self, run: Run) -> bool {
        match &self.pages {
            Pages::Packed(packed) => packed.forget(run),
            Pages::Sparse(sparse) if sparse.committed_kind(run.start) == Kind::Free => sparse.forget(run),
            Pages::Sparse(_) => return false,
        }
        true
    }

    /// Lets go of pages that no checkpoint names and no view can read.
    pub fn release_run(&self, run: Run, release: Release) -> Result<()> {
        match &self.pages {
            Pages::Packed(packed) => packed.forget(run),
            Pages::Sparse(sparse) => sparse.release_run(run, release)?,
        }
        Ok(())
    }

    /// Does as much of a checkpoint's writing as can be done while pages still change.
    pub fn prepare(&self) -> Result<()> {
        either!(self, pages => pages.prepare())
    }

    /// Puts new large values and freed pages into the next checkpoint. A value that came and went is in both lists.
    pub fn enter(&self, changes: &MapChanges) {
        either!(self, pages => pages.enter(changes))
    }

    /// Takes down where every page is, as the next checkpoint. No node may be written meanwhile, and in the sparse
    /// layout none until [`commit`](Storage::commit).
    pub fn capture(&self, page_count: u32) -> Result<Index> {
        match &self.pages {
            Pages::Packed(packed) => packed.capture().map(Index::Packed),
            Pages::Sparse(sparse) => sparse.write_map(page_count).map(|map_crc| Index::Sparse { map_crc }),
        }
    }

    /// Makes all that was captured durable.
    pub fn sync(&self) -> Result<()> {
        either!(self, pages => pages.sync())
    }

    /// Both superblocks name the checkpoint that was captured, so what only the one before named may be overwritten.
    pub fn commit(&self) {
        either!(self, pages => pages.commit())
    }
}
