//! Formatting, recovering or resizing the journal, and deciding whether the node is still who it was.

mod format;
mod read;
pub(crate) mod resize;

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use btrlog_io::Disk;
use btrlog_proto::Rng;
use btrlog_proto::format::record;
use btrlog_proto::journal::{BLOCK_SIZE, Geometry, Journal};
use btrlog_proto::limits::JOURNAL_SIZES;
use btrlog_proto::node::{Capacity, Identity, JournalInfo, Replay};
use format::{format, undo};
use read::{Content, count_regions, recover, refuse_any_newer, sample};
use tracing::warn;

use crate::config::default_threads;
use crate::directory::Directory;
use crate::{Config, ErrorKind, Result, await_release, failed};

pub(crate) struct Opened {
    pub disk: Option<Arc<Disk>>,
    /// A block that may be overwritten.
    pub scratch_offset: u64,
    /// One for each thread, once no resize is left to do.
    pub regions: Vec<Region>,
}

impl Opened {
    /// How far each region is durable.
    pub fn positions(&self) -> Vec<u64> {
        self.regions.iter().flat_map(|region| &region.journal).map(Journal::position).collect()
    }
}

pub(crate) struct Region {
    pub offset: u64,
    pub journal: Option<Journal>,
    pub replay: Replay,
}

fn capacity(size: u64) -> Capacity {
    Capacity { size, record_size: record::ENCODED_SIZE_MAX as u64 }
}

/// The whole blocks of a journal of this size.
fn file_size(size: u64) -> u64 {
    Geometry::scratch_offset(size) + BLOCK_SIZE as u64
}

/// The free space of the file system that has this file. Some report no size at all.
fn free_space(file: impl AsFd) -> io::Result<Option<u64>> {
    let usage = rustix::fs::fstatvfs(file)?;
    // Only root may take the reserved blocks.
    let blocks = if rustix::process::geteuid().is_root() { usage.f_bfree } else { usage.f_bavail };
    Ok((usage.f_blocks > 0).then(|| blocks.saturating_mul(usage.f_frsize)))
}

/// The identity that the directory has, or a new one. Nothing is written.
pub(crate) fn identify(directory: &Directory, config: &Config, rng: &mut Rng) -> Result<Identity> {
    let is_damaged = match directory.read_identity() {
        Ok(Some(identity)) => return Ok(identity),
        Ok(None) => false,
        Err(error) if error.kind == ErrorKind::Corrupt => true,
        Err(error) => return Err(error),
    };
    let mut identity = Identity::new(rng);
    let path = directory.default_journal();
    // A journal in the directory can only be this node's. Its records are worth saving, under a new name.
    if config.journal.is_none() && path.exists() {
        let disk = open_disk(&path)?;
        let size = disk.size().map_err(failed("its journal has no size"))?;
        let size = size.clamp(*JOURNAL_SIZES.start(), *JOURNAL_SIZES.end());
        let resize = resize::find_interrupted(directory, size, default_threads(size))?;
        let owner = if let Content::Journal(nonce) = sample(&disk)? { Some(nonce) } else { None };
        if let Some(nonce) = owner.or(resize.map(|it| it.nonce)) {
            warn!("the identity file is missing or damaged: starting as a new node, with what the journal still holds");
            let info = JournalInfo::formatted(nonce, size, count_regions(&disk, nonce, size));
            identity.journal = Some(JournalInfo { resize, ..info });
        }
    }
    if is_damaged && identity.journal.is_none() && path.exists() {
        return Err(ErrorKind::Corrupt
            .because("its identity file and its journal are damaged; empty it to start as a new node"));
    }
    Ok(identity)
}

pub(crate) fn open(directory: &Directory, config: &Config, identity: &mut Identity, rng: &mut Rng) -> Result<Opened> {
    if config.memory_only {
        if identity.journal.is_some() {
            return Err(ErrorKind::Conflict.because("it has a journal; drop --memory-only, or give an empty --dir"));
        }
        let count = config.thread_count(config.journal_size(), None)?;
        identity.renew(rng);
        directory.write_identity(identity)?;
        directory.reserve_room();
        let region = |_| Region {
            offset: 0,
            journal: None,
            replay: Replay::new(capacity(config.journal_size() / count as u64)),
        };
        return Ok(Opened { disk: None, scratch_offset: 0, regions: (0..count).map(region).collect() });
    }
    let known_path =
        identity.journal.as_ref().map(|info| info.path.as_ref().map_or(directory.default_journal(), PathBuf::from));
    let given_path =
        config.journal.as_deref().map(std::path::absolute).transpose().map_err(failed("--journal is no path"))?;
    let path = given_path.or(known_path.clone()).unwrap_or(directory.default_journal());
    if path == directory.resize_copy() {
        return Err(
            ErrorKind::Invalid.because(format!("the node needs {} for itself; give another --journal", path.display()))
        );
    }
    let resize = identity.journal.as_ref().and_then(|info| info.resize);
    if resize.is_some() && !directory.resize_copy().exists() {
        return Err(ErrorKind::Conflict.because(format!(
            "a resize was interrupted, and {}, which has its records, is not there; put it back or, if it is gone for \
             good, put an empty file in its place",
            directory.resize_copy().display()
        )));
    }
    let has_moved = known_path.is_some_and(|known| known != path);
    if !path.exists() && (has_moved || path.starts_with("/dev") && !path.starts_with("/dev/shm")) {
        return Err(ErrorKind::Invalid.because(format!("there is no journal at {}; correct --journal", path.display())));
    }
    if !path.exists() && identity.journal.as_ref().is_some_and(|info| info.is_formatted && info.path.is_some()) {
        return Err(ErrorKind::Conflict.because(format!(
            "its journal {} is not there; mount its disk or, if it is gone for good, put an empty file in its place",
            path.display()
        )));
    }
    let is_our_file = !path.exists() || path == directory.default_journal();
    let disk = open_disk(&path)?;
    let content = sample(&disk)?;
    let is_usable = match (&identity.journal, content) {
        (Some(info), Content::Journal(nonce)) => info.nonce == nonce || resize.is_some_and(|it| it.nonce == nonce),
        // Outside the directory, a path may have come to mean another disk.
        (Some(info), Content::Unknown) => !has_moved && (info.path.is_none() || !info.is_formatted),
        (Some(_), Content::Blank) => !has_moved,
        (None, content) => content == Content::Blank,
    };
    if !is_usable {
        let whose =
            if matches!(content, Content::Journal(_)) { "another node's journal" } else { "not this node's journal" };
        return Err(ErrorKind::Conflict.because(format!(
            "{} is {whose}; correct --journal, or, if nobody needs its contents, delete it or zero its first MiB",
            path.display()
        )));
    }
    let own_path = match path == directory.default_journal() {
        true => None,
        false => Some(
            path.to_str().ok_or(ErrorKind::Invalid.because("the journal's path is not UTF-8; rename it"))?.to_owned(),
        ),
    };
    let before = identity.clone();
    let is_lost = content == Content::Blank && own_path.is_some() && resize.is_none();
    if is_lost && identity.journal.take_if(|info| info.is_formatted).is_some() {
        // A new nonce, so that the old journal cannot pass for the new one if it was only unmounted.
        warn!("the journal at {} is gone: formatting a new one, under a new identity", path.display());
    }
    let mut info = match identity.journal.clone().filter(|info| info.is_formatted) {
        Some(info) => JournalInfo { path: own_path, ..info },
        None => format(directory, &disk, config, own_path, identity, rng).inspect_err(|_| {
            undo(directory, &disk, is_our_file.then_some(&path), identity);
        })?,
    };

    let scratch_offset = Geometry::scratch_offset(info.size);
    let regions = match resize {
        Some(resize) => load(directory, &open_disk(&directory.resize_copy())?, &mut resize.copy(), identity, rng)?,
        None => {
            let regions = load(directory, &disk, &mut info, identity, rng)?;
            resize::clear_remains(directory, &disk, &info)?;
            regions
        }
    };
    identity.journal = Some(info);
    if *identity != before || directory.read_identity().ok().flatten().is_none() {
        directory.write_identity(identity)?;
    }
    directory.reserve_room();
    Ok(Opened { disk: Some(Arc::new(disk)), scratch_offset, regions })
}

/// Recovers a journal or its copy. If something may be missing, it renews the identity, which the caller must write.
fn load(
    directory: &Directory,
    disk: &Disk,
    info: &mut JournalInfo,
    identity: &mut Identity,
    rng: &mut Rng,
) -> Result<Vec<Region>> {
    let size = disk.size().map_err(failed("its journal has no size"))?;
    if size < Geometry::scratch_offset(info.size) {
        refuse_any_newer(disk, size)?;
        warn!("the journal has been cut short, so records may be missing: taking a new identity");
        identity.renew(rng);
        directory.write_identity(identity)?;
        disk.prewrite(size - size % BLOCK_SIZE as u64..file_size(info.size))
            .map_err(failed("its journal cannot be extended"))?;
    }
    let (regions, is_damaged) = recover(disk, info)?;
    if is_damaged {
        warn!("the journal is damaged, so records may be missing: taking a new identity");
        identity.renew(rng);
    }
    Ok(regions)
}

fn open_disk(path: &Path) -> Result<Disk> {
    let is_busy = |error: &io::Error| error.kind() == io::ErrorKind::ResourceBusy;
    await_release(|| Disk::open(path), is_busy).map_err(|error| match is_busy(&error) {
        true => ErrorKind::Conflict
            .because(format!("journal {} is in use or mounted; give another --journal", path.display())),
        false => ErrorKind::Invalid
            .because(format!("journal {} cannot be opened: {error}; correct --journal", path.display())),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unmounted_journal_never_costs_the_identity_nor_passes_for_its_replacement() {
        let root = tempfile::tempdir().unwrap();
        let (path, aside) = (root.path().join("journal"), root.path().join("aside"));
        let store = root.path().join("store").to_str().unwrap().to_owned();
        let mut config = Config::new(store, root.path().join("node"), ([127, 0, 0, 1], 0).into());
        (config.journal, config.journal_size) = (Some(path.clone()), Some(*JOURNAL_SIZES.start()));
        let start = || crate::Node::start(config.clone()).map(|node| node.id).map_err(|error| error.kind);
        let id = start().unwrap();

        std::fs::rename(&path, &aside).unwrap();
        assert_eq!(start(), Err(ErrorKind::Conflict));
        std::fs::rename(&aside, &path).unwrap();
        assert_eq!(start(), Ok(id));

        std::fs::rename(&path, &aside).unwrap();
        std::fs::write(&path, "").unwrap();
        assert_ne!(start().unwrap(), id);
        std::fs::rename(&aside, &path).unwrap();
        assert_eq!(start(), Err(ErrorKind::Conflict));
    }
}
