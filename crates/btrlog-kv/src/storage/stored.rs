//! A checkpoint as the disk has it, past all that is in memory.

use super::layouts::{Pages, Storage};
use super::packed::{Packed, Table};
use super::space::Kind;
use super::sparse::{MapEntry, Sparse};
use super::superblock::{Index, Superblock};
use super::value::LargeValue;
use crate::page::{Page, PageId};
use crate::{Error, Result};

/// Each page can be taken once, so a second visit fails, and what is left in the end has leaked.
pub struct Stored<'a> {
    pub page_size: usize,
    stride: usize,
    page_count: u32,
    places: Places<'a>,
}

enum Places<'a> {
    Packed(&'a Packed, Table),
    Sparse { sparse: &'a Sparse, map: Vec<u8>, epoch: u64 },
}

impl<'a> Stored<'a> {
    /// No later checkpoint may commit while it is in use.
    pub fn read(storage: &'a Storage, superblock: &Superblock) -> Result<Stored<'a>> {
        let places = match (&storage.pages, &superblock.index) {
            (Pages::Packed(packed), Index::Packed(root)) => {
                Places::Packed(packed, packed.read_table(superblock, root)?)
            }
            (Pages::Sparse(sparse), _) => {
                Places::Sparse { sparse, map: sparse.read_map(superblock)?, epoch: superblock.epoch }
            }
            _ => unreachable!("an open database keeps its layout"),
        };
        Ok(Stored { page_size: storage.page_size, stride: storage.stride(), page_count: superblock.page_count, places })
    }

    pub fn kind(&self, id: PageId) -> Kind {
        match &self.places {
            Places::Packed(_, table) => table.get(id).kind(),
            Places::Sparse { map, .. } => map.get(id as usize).map_or(Kind::Free, |&entry| MapEntry(entry).kind()),
        }
    }

    fn clear(&mut self, id: PageId) {
        match &mut self.places {
            Places::Packed(_, table) => table.put(id, Default::default()),
            Places::Sparse { map, .. } => map[id as usize] = 0,
        }
    }

    pub fn take_node(&mut self, id: PageId, page: &mut Page) -> Result<()> {
        match &self.places {
            _ if self.kind(id) != Kind::Node => return Err(Error::unmapped(id)),
            Places::Packed(packed, table) => packed.load_stored(id, table.get(id), page)?,
            Places::Sparse { sparse, map, epoch } => {
                sparse.load_stored(id, MapEntry(map[id as usize]), *epoch, page)?;
            }
        }
        self.clear(id);
        Ok(())
    }

    /// Appends the value to `output`.
    pub fn take_value(&mut self, large: &LargeValue, output: &mut Vec<u8>) -> Result<()> {
        large.read(self.stride, output, |run, size, output| {
            if let Some(id) = run.ids().find(|&id| self.kind(id) != Kind::Value) {
                return Err(Error::damaged(format!("page {id} holds a value, and the map says otherwise")));
            }
            match &self.places {
                Places::Packed(packed, table) => packed.read_stored_run(table, run, size, output)?,
                Places::Sparse { sparse, .. } => sparse.read_run(run, size, output)?,
            }
            run.ids().for_each(|id| self.clear(id));
            Ok(())
        })
    }

    /// Fails unless every page has been taken.
    pub fn finish(self) -> Result<()> {
        match (0..self.page_count).find(|&id| self.kind(id) != Kind::Free) {
            Some(id) => Err(Error::damaged(format!("page {id} is in the map and not in the tree"))),
            None => Ok(()),
        }
    }
}
