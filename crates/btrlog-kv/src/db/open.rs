//! The calls that open a database.

use std::path::Path;
use std::sync::Arc;

use super::Db;
use crate::disk::{Directory, Disk, Overlay};
use crate::remote::Source;
use crate::start::Start;
use crate::storage::Redo;
use crate::{ErrorKind, Layout, Options, Result, engine, storage};

impl Options {
    /// Opens the database in `directory` and recovers it, or creates it if the directory is missing or empty.
    ///
    /// With a log, it fails with [`Fenced`](ErrorKind::Fenced) if another directory has taken the log over or this one
    /// is a copy, with [`InUse`](ErrorKind::InUse) if this one is new and the log is not, and with
    /// [`Corrupt`](ErrorKind::Corrupt) if the log no longer has the directory's commits.
    pub fn open(&self, directory: impl AsRef<Path>) -> Result<Db> {
        self.start(directory.as_ref(), Start::Open)
    }

    /// Like [`open`](Options::open), but creates nothing. Without a database it fails with
    /// [`NotFound`](ErrorKind::NotFound), or with [`InUse`](ErrorKind::InUse) if the log has one to restore.
    pub fn open_existing(&self, directory: impl AsRef<Path>) -> Result<Db> {
        self.start(directory.as_ref(), Start::OpenExisting)
    }

    /// Opens a database that exists, with every commit that is durable by now and no later one. It changes nothing, in
    /// the directory or the log, so it works on a copy, a full disk or a read-only mount. Calls that would write fail
    /// with [`Invalid`](ErrorKind::Invalid). Readers share a directory with each other, but not with a writer.
    ///
    /// What the directory lacks is replayed into memory, and beyond twice the cache's size into a temporary file.
    pub fn open_read_only(&self, directory: impl AsRef<Path>) -> Result<Db> {
        self.start(directory.as_ref(), Start::Read)
    }

    /// Like [`open_read_only`](Options::open_read_only), but leaves a btrlog log out, and so gives the **older** data of
    /// the directory's last checkpoint. It is for a copy whose log is gone, has been trimmed, or has lost its commits.
    pub fn open_without_log(&self, directory: impl AsRef<Path>) -> Result<Db> {
        self.start(directory.as_ref(), Start::ReadWithoutLog)
    }

    /// Builds the log's database in an empty `directory`, from the newest snapshot and the records after it, and fences
    /// the old primary. It returns once that one's [lease](Options::lease) is over. If it is interrupted, call it again.
    pub fn restore(&self, directory: impl AsRef<Path>) -> Result<Db> {
        self.start(directory.as_ref(), Start::Restore)
    }

    /// Makes `directory` the primary, whoever was. A former primary or a copy catches up from the log, and fails with
    /// [`Trimmed`](ErrorKind::Trimmed) if it is too far behind. An empty directory is restored.
    pub fn take_over(&self, directory: impl AsRef<Path>) -> Result<Db> {
        self.start(directory.as_ref(), Start::TakeOver)
    }

    /// Opens a read-only database that follows the log, and may [take over](Db::stand_by). It returns once it has every
    /// commit that was durable at the call. It changes nothing in the store, so it needs only the right to read.
    ///
    /// `directory` may be empty, a replica's, a former primary's or a copy, however old: where the log no longer reaches,
    /// a snapshot is loaded. The log may still be unused, so all processes can start this way.
    ///
    /// Reads see whole transactions, in order, and **may lag behind** the primary: see [`Db::wait_for`]. Through an
    /// outage they go on, with the data that has arrived.
    pub fn open_replica(&self, directory: impl AsRef<Path>) -> Result<Db> {
        self.start(directory.as_ref(), Start::Replica)
    }

    /// Changes the layout of a database that is not open. It needs room for both layouts, and no btrlog log. If it
    /// fails or is interrupted, the database is whole, in one layout or the other.
    pub fn convert(&self, directory: impl AsRef<Path>, layout: Layout) -> Result<()> {
        self.validate_values()?;
        let (directory, start) = (directory.as_ref(), Start::OpenExisting);
        let disk = self.find_disk(directory, start)?;
        let Redo::Local(_) = storage::convert(disk.clone(), self, layout)? else { return Ok(()) };
        // Only a recovery can tell that the local log is no longer needed, and give its room back.
        let options = Options { log: None, layout: None, page_size: None, ..self.clone() };
        Db::start(disk, directory, &options, start, None)?.close()
    }

    fn start(&self, directory: &Path, start: Start) -> Result<Db> {
        self.validate(start)?;
        let started = self.find_disk(directory, start).and_then(|disk| Db::start(disk, directory, self, start, None));
        match (started, &self.log) {
            // The keys exist, and must not be taken for missing.
            (Err(error), Some(log))
                if error.kind() == ErrorKind::NotFound && matches!(start, Start::OpenExisting | Start::Read) =>
            {
                Source::new(log.clone()).check_unused().and(Err(error))
            }
            (started, _) => started,
        }
    }

    pub(super) fn find_disk(&self, directory: &Path, start: Start) -> Result<Arc<dyn Disk>> {
        let disk = match &self.disk {
            Some(disk) => disk.clone(),
            None => Arc::new(Directory::find(directory, start)?),
        };
        Ok(if start.is_read_only() { Arc::new(Overlay::new(disk, self.cache_size)) } else { disk })
    }

    /// Fails as an opening would if the log were new, and called `name`.
    pub(crate) fn check_new_log(&self, directory: &Path, name: &str, start: Start) -> Result<()> {
        self.validate_values()?;
        engine::check_new(&*self.find_disk(directory, start)?, name)
    }
}
