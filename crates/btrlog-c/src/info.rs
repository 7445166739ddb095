//! What a log says about itself.

use std::ffi::{CString, c_char};

use crate::arguments::out;
use crate::client::Log;
use crate::handle;
use crate::status::{Status, c_string, guard, quietly};

/// A log's state at one moment. The library fills it.
#[derive(Debug)]
#[repr(C)]
pub struct LogInfo {
    /// The first record that has not been trimmed.
    pub first_lsn: u64,
    /// The last record that is known to be committed.
    pub committed_lsn: u64,
    /// The store has every record up to this one.
    pub archived_lsn: u64,
    /// It rises with every new writer and every change of nodes.
    pub epoch: u64,
    /// The highest that was given to a takeover.
    pub term: u64,
    /// Whether it has a writer that has neither closed it nor been fenced. That writer may be dead.
    pub is_open: bool,
    /// False if a writer may have committed more than the nodes can confirm.
    pub is_complete: bool,
    /// How records become durable now. It differs from `mode` while the log has fallen back.
    pub active_mode: *const c_char,
    /// This and the fields up to `retain_size` are the options of btrlog_create.
    pub mode: *const c_char,
    pub fallback: *const c_char,
    pub compression: *const c_char,
    pub replicas: u64,
    pub write_quorum: u64,
    pub segment_size: u64,
    pub puts_in_flight: u64,
    pub puts_per_second: u64,
    /// 0 stands for none, here and in the next.
    pub retain_age_s: u64,
    pub retain_size: u64,
    /// The length of the next two arrays, which are sorted by name.
    pub hold_count: usize,
    pub hold_names: *const *const c_char,
    pub hold_lsns: *const u64,
    /// The name of the lowest hold if it keeps records that retention would trim now, or else NULL.
    pub blocking_hold: *const c_char,
    /// The name of the writer that has it open, or NULL if there is none or it has no name.
    pub holder_name: *const c_char,
    /// NULL if that writer gave none.
    pub holder_address: *const c_char,
    /// 0 if it has no lease.
    pub holder_lease_ms: u64,
    /// How long it has been silent, or -1 if that is not known.
    pub holder_silence_ms: i64,
}

/// A pointer to this is one to its [`LogInfo`], which points into the other fields.
#[repr(C)]
struct OwnedInfo {
    info: LogInfo,
    texts: Vec<CString>,
    hold_names: Vec<*const c_char>,
    hold_lsns: Vec<u64>,
}

impl OwnedInfo {
    fn of(info: btrlog::LogInfo) -> OwnedInfo {
        let mut texts = Vec::new();
        let mut keep = |text: &str| {
            texts.push(c_string(text));
            texts[texts.len() - 1].as_ptr()
        };
        let hold_names: Vec<_> = info.holds.keys().map(|name| keep(name)).collect();
        let hold_lsns: Vec<_> = info.holds.into_values().collect();
        let holder = info.holder.as_ref();
        let info = LogInfo {
            first_lsn: info.first_lsn,
            committed_lsn: info.committed_lsn,
            archived_lsn: info.archived_lsn,
            epoch: info.epoch,
            term: info.term,
            is_open: info.open,
            is_complete: info.complete,
            active_mode: keep(&info.active_mode.to_string()),
            mode: keep(&info.mode.to_string()),
            fallback: keep(&info.fallback.map_or("none".into(), |mode| mode.to_string())),
            compression: keep(&info.compression.to_string()),
            replicas: info.replicas as u64,
            write_quorum: info.write_quorum as u64,
            segment_size: info.segment_size,
            puts_in_flight: info.puts_in_flight as u64,
            puts_per_second: info.puts_per_second.into(),
            retain_age_s: info.retain_age.map_or(0, |age| age.as_secs()),
            retain_size: info.retain_size.unwrap_or(0),
            hold_count: hold_names.len(),
            hold_names: hold_names.as_ptr(),
            hold_lsns: hold_lsns.as_ptr(),
            blocking_hold: info.blocking_hold.as_deref().map_or(std::ptr::null(), &mut keep),
            holder_name: holder.map_or(std::ptr::null(), |it| keep(&it.name)),
            holder_address: holder.and_then(|it| it.address.as_deref()).map_or(std::ptr::null(), keep),
            holder_lease_ms: holder.and_then(|it| it.lease).map_or(0, |lease| lease.as_millis() as u64),
            holder_silence_ms: holder.and_then(|it| it.silence?.as_millis().try_into().ok()).unwrap_or(-1),
        };
        OwnedInfo { info, texts, hold_names, hold_lsns }
    }
}

/// Asks the store and the nodes about the log. Give `info` to btrlog_info_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_info(log: *const Log, info: *mut *mut LogInfo) -> Status {
    guard(|| {
        // SAFETY: the host keeps the header's rules.
        let (info, log) = unsafe { (out("info", info)?, handle::get("log", log)?) };
        *info = Box::into_raw(Box::new(OwnedInfo::of(log.0.info()?))).cast();
        Ok(())
    })
}

/// Frees what btrlog_info has given, with its strings and arrays.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btrlog_info_free(info: *mut LogInfo) {
    if !info.is_null() {
        // SAFETY: it comes from `btrlog_info`, and the host gives it up.
        quietly(|| drop(unsafe { Box::from_raw(info.cast::<OwnedInfo>()) }));
    }
}
