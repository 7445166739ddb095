//! RocksDB, through its C API.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use btrlog_bench::kv::{Engine, Key};
use btrlog_bench::{Error, Result};

use crate::{Peer, failed};

/// Any of RocksDB's opaque objects.
type Handle = *mut c_void;
type ErrorSlot = *mut *mut c_char;

#[link(name = "rocksdb")]
unsafe extern "C" {
    safe fn rocksdb_options_create() -> Handle;
    safe fn rocksdb_readoptions_create() -> Handle;
    safe fn rocksdb_writeoptions_create() -> Handle;
    safe fn rocksdb_flushoptions_create() -> Handle;
    safe fn rocksdb_writebatch_create() -> Handle;
    fn rocksdb_options_destroy(options: Handle);
    fn rocksdb_readoptions_destroy(options: Handle);
    fn rocksdb_writeoptions_destroy(options: Handle);
    fn rocksdb_flushoptions_destroy(options: Handle);
    fn rocksdb_writebatch_destroy(batch: Handle);
    fn rocksdb_pinnableslice_destroy(slice: Handle);
    fn rocksdb_iter_destroy(iterator: Handle);
    fn rocksdb_close(db: Handle);
    fn rocksdb_free(memory: *mut c_char);

    fn rocksdb_get_options_from_string(base: Handle, text: *const c_char, options: Handle, error: ErrorSlot);
    fn rocksdb_writeoptions_set_sync(options: Handle, is_on: u8);
    fn rocksdb_writeoptions_disable_WAL(options: Handle, is_on: c_int);
    fn rocksdb_open(options: Handle, path: *const c_char, error: ErrorSlot) -> Handle;
    fn rocksdb_writebatch_put(batch: Handle, key: *const u8, key_size: usize, value: *const u8, value_size: usize);
    fn rocksdb_write(db: Handle, options: Handle, batch: Handle, error: ErrorSlot);
    fn rocksdb_flush(db: Handle, options: Handle, error: ErrorSlot);
    fn rocksdb_get_pinned(db: Handle, options: Handle, key: *const u8, key_size: usize, error: ErrorSlot) -> Handle;
    fn rocksdb_pinnableslice_value(slice: Handle, size: *mut usize) -> *const u8;
    fn rocksdb_create_iterator(db: Handle, options: Handle) -> Handle;
    fn rocksdb_iter_seek(iterator: Handle, key: *const u8, key_size: usize);
    fn rocksdb_iter_valid(iterator: Handle) -> u8;
    fn rocksdb_iter_next(iterator: Handle);
    fn rocksdb_iter_key(iterator: Handle, size: *mut usize) -> *const u8;
    fn rocksdb_iter_value(iterator: Handle, size: *mut usize) -> *const u8;
    fn rocksdb_iter_get_error(iterator: Handle, error: ErrorSlot);
    fn rocksdb_property_value(db: Handle, name: *const c_char) -> *mut c_char;
}

unsafe extern "C" {
    fn dlsym(library: Handle, name: *const c_char) -> *mut c_void;
}

/// Debian's library has them, and its test hooks too, which makes it slower than RocksDB should be.
fn has_assertions() -> bool {
    // SAFETY: a null library means all that are loaded, and the address is not used.
    !unsafe { dlsym(null_mut(), c"_ZN7rocksdb9SyncPoint11GetInstanceEv".as_ptr()) }.is_null()
}

/// The C API does not tell it, but a database's file of options does.
fn version(directory: &Path) -> Option<String> {
    let mut files = std::fs::read_dir(directory).ok()?.flatten();
    let options = files.find(|file| file.file_name().as_encoded_bytes().starts_with(b"OPTIONS-"))?;
    let text = std::fs::read_to_string(options.path()).ok()?;
    Some(text.split_once("rocksdb_version=")?.1.split_whitespace().next()?.into())
}

/// An object, and the function that destroys it.
struct Owned(Handle, unsafe extern "C" fn(Handle));

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: each is made from a new object and the destructor of its type, and nothing else destroys it.
        unsafe { self.1(self.0) }
    }
}

/// Copies and frees a string from RocksDB.
///
/// # Safety
/// It is null, or the caller owns it.
unsafe fn take_text(text: *mut c_char) -> Option<String> {
    // SAFETY: RocksDB's strings end with a zero, and this one is not used again.
    (!text.is_null()).then(|| unsafe {
        let copy = CStr::from_ptr(text).to_string_lossy().into_owned();
        rocksdb_free(text);
        copy
    })
}

fn checked<T>(call: impl FnOnce(ErrorSlot) -> T) -> Result<T> {
    let mut error = null_mut();
    let output = call(&raw mut error);
    // SAFETY: a call leaves the slot null, or hands over a string.
    unsafe { take_text(error) }.map_or(Ok(output), |message| Err(Error::other(format!("RocksDB: {message}"))))
}

/// # Safety
/// `get` suits the object, which does not change while the result is in use.
unsafe fn bytes(object: &Owned, get: unsafe extern "C" fn(Handle, *mut usize) -> *const u8) -> &[u8] {
    let mut size = 0;
    // SAFETY: it gives `size` bytes that the object holds, at an address that is never null.
    unsafe {
        let start = get(object.0, &raw mut size);
        std::slice::from_raw_parts(start, size)
    }
}

/// How the data compares with the memory, and what is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Cached,
    /// Reads use direct I/O. The memtables are empty by then, so the block cache gets all of the memory.
    Uncached,
    /// Writes are counted. The memtables and the block cache get half of the memory each, and there is no log.
    Overwritten,
}

fn settings(memory: usize, shape: Shape) -> String {
    // Every read finds its key, so filters on the last level would only take room in the cache.
    let general = "create_if_missing=true;compression=kLZ4Compression;level_compaction_dynamic_level_bytes=true;\
        optimize_filters_for_hits=true";
    // Blocks are as large as btrlog-kv's pages.
    let table = "block_size=8192;filter_policy=bloomfilter:10:false;cache_index_and_filter_blocks=true";
    let partitioned = "index_type=kTwoLevelIndexSearch;partition_filters=true;pin_top_level_index_and_filter=true;\
        pin_l0_filter_and_index_blocks_in_cache=true";
    // With 256 MiB these are the defaults. So the levels are those of a database that many times larger, and what does
    // not shrink with them must not count: room set aside for files, and the text log.
    let quarter = memory / 4;
    let scaled = format!(
        "write_buffer_size={quarter};target_file_size_base={quarter};max_bytes_for_level_base={memory};\
         max_manifest_file_size={memory};allow_fallocate=false;info_log_level=ERROR_LEVEL;"
    );
    let (own, cache_size, metadata) = match shape {
        Shape::Cached => (String::new(), memory, "metadata_cache_options={unpartitioned_pinning=kAll}"),
        Shape::Uncached => {
            (scaled + "use_direct_reads=true;use_direct_io_for_flush_and_compaction=true;", memory, partitioned)
        }
        Shape::Overwritten => (scaled, memory / 2, partitioned),
    };
    format!("{general};{own}block_based_table_factory={{block_cache={cache_size};{table};{metadata}}}")
}

pub struct RocksDb {
    db: Owned,
    version: String,
    reading: Owned,
    synced: Owned,
    unsynced: Owned,
    /// Locks on keys cost a read-modify-write less than RocksDB's transactions would.
    locks: Vec<Mutex<()>>,
}

// SAFETY: a RocksDB database is made for many threads, and the options are only read once it is open.
unsafe impl Sync for RocksDb {}

impl RocksDb {
    pub fn open(directory: &Path, memory: usize, shape: Shape, more: &str) -> Result<RocksDb> {
        let text = CString::new(format!("{};{more}", settings(memory, shape))).map_err(failed("RocksDB"))?;
        let path = CString::new(directory.as_os_str().as_encoded_bytes()).map_err(failed("RocksDB"))?;
        let [base, options] = [(); 2].map(|()| Owned(rocksdb_options_create(), rocksdb_options_destroy));
        let [synced, unsynced] = [(); 2].map(|()| Owned(rocksdb_writeoptions_create(), rocksdb_writeoptions_destroy));
        // SAFETY: the objects are live and of the right types, and RocksDB copies the strings and the options.
        let db = unsafe {
            rocksdb_writeoptions_set_sync(synced.0, 1);
            rocksdb_writeoptions_disable_WAL(unsynced.0, (shape == Shape::Overwritten).into());
            checked(|error| rocksdb_get_options_from_string(base.0, text.as_ptr(), options.0, error))?;
            Owned(checked(|error| rocksdb_open(options.0, path.as_ptr(), error))?, rocksdb_close)
        };
        let reading = Owned(rocksdb_readoptions_create(), rocksdb_readoptions_destroy);
        let mut version = version(directory).unwrap_or("of an unknown version".into());
        if has_assertions() {
            eprintln!("warning: this RocksDB has assertions on: build with ROCKSDB_LIB_DIR set to a release build");
            version += ", built with assertions";
        }
        Ok(RocksDb { db, version, reading, synced, unsynced, locks: (0..4093).map(|_| Mutex::new(())).collect() })
    }

    fn write<'a>(&self, is_synced: bool, records: impl IntoIterator<Item = (&'a Key, &'a [u8])>) -> Result<()> {
        let batch = Owned(rocksdb_writebatch_create(), rocksdb_writebatch_destroy);
        for (key, value) in records {
            // SAFETY: the batch is live, and copies both slices.
            unsafe { rocksdb_writebatch_put(batch.0, key.as_ptr(), key.len(), value.as_ptr(), value.len()) }
        }
        let options = if is_synced { &self.synced } else { &self.unsynced };
        // SAFETY: all three objects are live.
        checked(|error| unsafe { rocksdb_write(self.db.0, options.0, batch.0, error) })
    }

    /// Sets a value, and waits for no sync.
    pub fn put_unsynced(&self, key: &Key, value: &[u8]) -> Result<()> {
        self.write(false, [(key, value)])
    }

    /// Returns once no flush or compaction is running or due.
    pub fn await_background_work(&self) -> Result<()> {
        let began = Instant::now();
        let signs = ["num-immutable-mem-table", "num-running-flushes", "compaction-pending", "num-running-compactions"];
        while signs.iter().any(|name| self.count(name) != Some(0)) {
            if began.elapsed() > Duration::from_secs(600) {
                return Err(Error::other("RocksDB is still compacting after 10 minutes: lower --records"));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    fn count(&self, property: &str) -> Option<u64> {
        let name = CString::new(format!("rocksdb.{property}")).ok()?;
        // SAFETY: the database is open, and the string that it returns is the caller's.
        unsafe { take_text(rocksdb_property_value(self.db.0, name.as_ptr())) }?.parse().ok()
    }
}

impl Engine for RocksDb {
    fn load(&self, batch: &[(Key, Vec<u8>)]) -> Result<()> {
        self.write(false, batch.iter().map(|(key, value)| (key, &value[..])))
    }

    fn read<T>(&self, key: &Key, inspect: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        // SAFETY: the objects and the key are live. The slice is null if the key is missing, and else pins its bytes.
        unsafe {
            let slice = checked(|error| rocksdb_get_pinned(self.db.0, self.reading.0, key.as_ptr(), key.len(), error))?;
            let slice = (!slice.is_null()).then(|| Owned(slice, rocksdb_pinnableslice_destroy));
            Ok(slice.map(|slice| inspect(bytes(&slice, rocksdb_pinnableslice_value))))
        }
    }

    fn scan(&self, from: &Key, limit: usize, mut visit: impl FnMut(&[u8], &[u8])) -> Result<()> {
        // SAFETY: the iterator ends before the database. It is read and moved only while it is valid, and `visit`
        // cannot keep the slices until it moves.
        unsafe {
            let iterator = Owned(rocksdb_create_iterator(self.db.0, self.reading.0), rocksdb_iter_destroy);
            for step in 0..limit {
                match step {
                    0 => rocksdb_iter_seek(iterator.0, from.as_ptr(), from.len()),
                    _ => rocksdb_iter_next(iterator.0),
                }
                if rocksdb_iter_valid(iterator.0) == 0 {
                    break;
                }
                visit(bytes(&iterator, rocksdb_iter_key), bytes(&iterator, rocksdb_iter_value));
            }
            checked(|error| rocksdb_iter_get_error(iterator.0, error))
        }
    }

    fn put(&self, key: &Key, value: &[u8]) -> Result<()> {
        self.write(true, [(key, value)])
    }

    fn modify(&self, key: &Key, change: impl FnOnce(&mut [u8])) -> Result<bool> {
        let lock = &self.locks[(u64::from_be_bytes(*key) % self.locks.len() as u64) as usize];
        let _held = lock.lock().unwrap_or_else(PoisonError::into_inner);
        let mut value = self.read(key, <[u8]>::to_vec)?.unwrap_or_default();
        change(&mut value);
        self.put(key, &value).map(|()| true)
    }
}

impl Peer for RocksDb {
    /// Empties the memtable, which is outside the cache's budget, and waits until no compaction is due.
    fn settle(&self) -> Result<()> {
        let options = Owned(rocksdb_flushoptions_create(), rocksdb_flushoptions_destroy);
        // SAFETY: both objects are live.
        checked(|error| unsafe { rocksdb_flush(self.db.0, options.0, error) })?;
        self.await_background_work()
    }

    fn describe(&self) -> String {
        let files: Vec<_> = (0..7).filter_map(|level| self.count(&format!("num-files-at-level{level}"))).collect();
        let [used, capacity] = ["usage", "capacity"].map(|it| self.count(&format!("block-cache-{it}")).unwrap_or(0));
        let cache = format!("{} of {} KiB of block cache in use", used >> 10, capacity >> 10);
        format!("RocksDB {}, with {files:?} files in its levels and {cache}", self.version)
    }
}
