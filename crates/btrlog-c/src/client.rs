//! Clients and logs.

use std::ffi::c_char;

use btrlog::{LogOptions, blocking};

use crate::arguments::{out, text};
use crate::status::{Status, guard};
use crate::{handle, options};

/// A connection to one store and its nodes. Its logs share one socket.
#[derive(Debug)]
pub struct Client(blocking::Client);

/// A log. Having one does not disturb its writer.
#[derive(Debug)]
pub struct Log(pub(crate) blocking::Log);

/// `store` is a directory, or a file, s3, gs or az URL. Nothing is sent yet, so an outage shows in a later call.
///
/// `options` is NULL, or an array of "name=value" strings that ends with NULL. The names are key_file, zone,
/// timeout_ms, window_size, tail_size and datagram_size_max.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_connect(
    store: *const c_char,
    options: *const *const c_char,
    client: *mut *mut Client,
) -> Status {
    guard(|| {
        // SAFETY: the host keeps the header's rules.
        let (client, store, options) =
            unsafe { (out("client", client)?, text("store", store)?, options::client(options)?) };
        handle::count_forks()?;
        *client = handle::new(Client(blocking::Client::connect_with(store, options)?));
        Ok(())
    })
}

/// The connection ends with the last of its logs, writers and scans.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_client_free(client: *mut Client) {
    // SAFETY: the host keeps the header's rules.
    unsafe { handle::free(client) }
}

unsafe fn get_log(
    client: *const Client,
    name: *const c_char,
    options: *const *const c_char,
    log: *mut *mut Log,
    get: fn(&blocking::Client, &str, LogOptions) -> btrlog::Result<blocking::Log>,
) -> Status {
    guard(|| {
        // SAFETY: the host keeps the header's rules.
        let (log, client, name, options) =
            unsafe { (out("log", log)?, handle::get("client", client)?, text("name", name)?, options::log(options)?) };
        *log = handle::new(Log(get(&client.0, name, options)?));
        Ok(())
    })
}

/// Creates a log, or fails with BTRLOG_CONFLICT. A name has up to 255 bytes.
///
/// `options` is as for btrlog_connect. The names are mode, fallback, replicas, write_quorum, segment_size,
/// puts_in_flight, puts_per_second, compression, retain_age_s and retain_size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_create(
    client: *const Client,
    name: *const c_char,
    options: *const *const c_char,
    log: *mut *mut Log,
) -> Status {
    // SAFETY: the host keeps the header's rules.
    unsafe { get_log(client, name, options, log, blocking::Client::create) }
}

/// Creates a log, or returns the one that exists, whatever its options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_create_if_missing(
    client: *const Client,
    name: *const c_char,
    options: *const *const c_char,
    log: *mut *mut Log,
) -> Status {
    // SAFETY: the host keeps the header's rules.
    unsafe { get_log(client, name, options, log, blocking::Client::create_if_missing) }
}

/// Finds a log, or fails with BTRLOG_NOT_FOUND.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_find(client: *const Client, name: *const c_char, log: *mut *mut Log) -> Status {
    // SAFETY: the host keeps the header's rules.
    unsafe { get_log(client, name, std::ptr::null(), log, |client, name, _| client.log(name)) }
}

/// Drops the records below `before`, which must all be committed. `first` is the first LSN that is left, which is
/// lower than `before` if a hold is in the way, or if `before` lies within a batch.
///
/// While this client has a writer of the log, this is btrlog_writer_trim on the newest one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_trim(log: *const Log, before: u64, first: *mut u64) -> Status {
    guard(|| {
        // SAFETY: the host keeps the header's rules.
        let (first, log) = unsafe { (out("first", first)?, handle::get("log", log)?) };
        *first = log.0.trim(before)?;
        Ok(())
    })
}

/// Frees the handle. The log stays.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_log_free(log: *mut Log) {
    // SAFETY: the host keeps the header's rules.
    unsafe { handle::free(log) }
}
