//! Moving a checkpoint to the other layout. Pages keep their numbers, and the log stays as it is.
//!
//! The layouts have files of their own, so until the superblock changes, the old one is whole.

use std::sync::Arc;

use super::layouts::Storage;
use super::space::{Kind, MapChanges};
use super::sparse::WriteCosts;
use super::stored::Stored;
use super::superblock::{Index, Redo, Superblock};
use super::value::LargeValue;
use crate::disk::{Disk, NamedFile, names};
use crate::page::Page;
use crate::{Error, Layout, Options, Result};

/// Returns the kind of log that the database has.
pub fn convert(disk: Arc<dyn Disk>, options: &Options, layout: Layout) -> Result<Redo> {
    let file = NamedFile::open(&*disk, names::SUPER)?;
    let (last_copy, old) = match Superblock::read(&file)? {
        Some((copy, found)) if found.epoch > 0 => (copy, found),
        None if Storage::has_pages(&*disk)? => return Err(Superblock::unreadable()),
        _ => return Err(Error::no_database()),
    };
    let source = Storage::open(disk.clone(), &old, options, Arc::default())?;
    // One copy may still name the other layout, if a conversion was cut short.
    old.write(&file, last_copy)?;
    source.remove_other_layout()?;
    if source.layout() == layout {
        return Ok(old.redo);
    }
    let empty = Superblock { page_count: 0, index: Index::empty(layout, old.page_size, options), ..old.clone() };
    let copied = Storage::open(disk.clone(), &empty, options, Arc::default()).and_then(|target| {
        let index = copy(Stored::read(&source, &old)?, &target, old.page_count)?;
        disk.sync().map_err(|error| Error::io("sync the database's directory", error))?;
        Ok((target, index))
    });
    let (target, index) = copied.inspect_err(|_| drop(source.remove_other_layout()))?;
    Superblock { epoch: old.epoch + 1, index, ..old.clone() }.write(&file, 1)?;
    target.commit();
    target.remove_other_layout()?;
    target.packed().map_or(Ok(()), |packed| packed.settle(false))?;
    Ok(old.redo)
}

fn copy(mut source: Stored<'_>, target: &Storage, page_count: u32) -> Result<Index> {
    target.grow(page_count)?;
    let mut page = Page::zeroed(target.page_size);
    let mut value = Vec::new();
    for id in 0..page_count {
        if source.kind(id) != Kind::Node {
            continue;
        }
        source.take_node(id, &mut page)?;
        let mut changes = MapChanges::default();
        for cell in page.node().cells().filter(|cell| cell.value.is_large) {
            let large = LargeValue::decode(cell.value.bytes)?;
            value.clear();
            source.take_value(&large, &mut value)?;
            target.write_value(&large, &value)?;
            changes.values.extend(large.runs.iter().map(|run| (run.start, *run)));
        }
        target.enter(&changes);
        target.with_image_buffer(|buffer| {
            let image = target.encode(id, &mut page, &mut WriteCosts::default(), buffer);
            target.write(image.expect("a new page is written whole"), buffer)
        })?;
    }
    source.finish()?;
    target.prepare()?;
    let index = target.capture(page_count)?;
    target.sync().map(|()| index)
}
