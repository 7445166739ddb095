//! The phases that use no log: durable writes, cold reads, and the bare round trip of a compare-and-swap.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use btrlog_store::{Request, Response};
use bytes::Bytes;

use super::Row;
use super::context::PhaseContext;
use super::logs::RECORD_SIZE;
use super::window::{Window, timed};
use crate::{Latencies, Payloads, Result, parallel};

pub(super) const WRITERS: usize = 4;
const PREFIX: &str = "objects/";

fn key(number: u64) -> String {
    format!("{PREFIX}{number:010}")
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A buffer for each worker.
fn payloads(context: &PhaseContext<'_>, size: usize) -> [Mutex<Payloads>; WRITERS] {
    std::array::from_fn(|_| Mutex::new(Payloads::new(context.phase.name, size)))
}

pub(super) fn write_and_read(context: &PhaseContext<'_>, size: usize, read_name: &str) -> Result<[Row; 2]> {
    let (written, acked) = write(context, size)?;
    let read = read(context, size, acked, read_name)?;
    let written = Row { acked, verified: read.verified, orphans: count_orphans(context, acked)?, ..written };
    Ok([written, read].map(|row| Row { bytes_per_s: Some((row.ops_per_s * size as f64).round()), ..row }))
}

fn write(context: &PhaseContext<'_>, size: usize) -> Result<(Row, u64)> {
    let store = context.open()?;
    let payloads = payloads(context, size);
    let next = AtomicU64::new(0);
    let window = Window::start(context);
    window.repeat(WRITERS, |worker| {
        let number = next.fetch_add(1, Relaxed);
        let body = vec![Bytes::copy_from_slice(lock(&payloads[worker]).get(number))];
        match timed(|| context.ask(&store, Request::Create { key: key(number), body }))? {
            // An earlier attempt may have landed. Reading it back tells.
            ((Response::Created, _) | (Response::Exists, true), latency) => Ok(latency),
            _ => Err(context.failed("the store refused to create a new key")),
        }
    })?;
    Ok((window.row(), next.into_inner()))
}

/// Each object is read for the first time, on new connections. So there is no warm-up.
fn read(context: &PhaseContext<'_>, size: usize, acked: u64, name: &str) -> Result<Row> {
    context.progress(&format!("reading {acked} objects back"));
    let store = context.open()?;
    let payloads = payloads(context, size);
    let latencies = Mutex::new(Latencies::default());
    let read_share = |worker: usize| {
        (worker as u64..acked).step_by(WRITERS).try_for_each(|number| {
            let ((response, _), latency) = timed(|| context.ask(&store, Request::get(key(number))))?;
            match response {
                Response::Object(body) if body == lock(&payloads[worker]).get(number) => {}
                Response::Object(_) => return Err(context.failed(format!("{} is not what was written", key(number)))),
                _ => return Err(context.failed(format!("{} was acknowledged, but is not there", key(number)))),
            }
            lock(&latencies).record(latency);
            Ok(())
        })
    };
    let ((), elapsed) = timed(|| parallel::on_threads(WRITERS, read_share))?;
    let latencies = lock(&latencies);
    Ok(Row { acked, verified: latencies.count(), ..Row::new(name, acked, elapsed, &latencies) })
}

fn count_orphans(context: &PhaseContext<'_>, acked: u64) -> Result<u64> {
    let (mut listed, mut orphans) = (0, 0);
    context.list(&context.open()?, PREFIX, |entry| match listed < acked && entry.key == key(listed) {
        true => listed += 1,
        false => orphans += 1,
    })?;
    if listed < acked {
        return Err(context.failed(format!("{} was acknowledged, but is not listed", key(listed))));
    }
    Ok(orphans)
}

/// Replaces one document again and again. Only its last body is left to verify.
pub(super) fn swap(context: &PhaseContext<'_>) -> Result<Row> {
    let store = context.open()?;
    let key = key(0);
    let load = || Ok::<_, crate::Error>(context.ask(&store, Request::Load { key: key.clone() })?.0);
    let state = Mutex::new((Payloads::new(context.phase.name, RECORD_SIZE), 0, None));
    let window = Window::start(context);
    window.repeat(1, |_| {
        let (payloads, number, current) = &mut *lock(&state);
        *number += 1;
        let body = Bytes::copy_from_slice(payloads.get(*number));
        let request = Request::Swap { key: key.clone(), expected: current.take(), body: body.clone() };
        let (version, latency) = timed(|| match context.ask(&store, request)? {
            (Response::Swapped(version), _) => Ok(version),
            (_, was_retried) => match load()? {
                Response::Document { body: found, version } if was_retried && found == body => Ok(version),
                _ => Err(context.failed("the store refused to replace the current version")),
            },
        })?;
        *current = Some(version);
        Ok(latency)
    })?;
    let (payloads, number, _) = &mut *lock(&state);
    if !matches!(load()?, Response::Document { body, .. } if body == payloads.get(*number)) {
        return Err(context.failed("the last swap was acknowledged, but a read does not show it"));
    }
    let mut orphans = 0;
    context.list(&store, PREFIX, |entry| orphans += u64::from(entry.key != key))?;
    Ok(Row { acked: 1, verified: 1, orphans, ..window.row() })
}

#[cfg(test)]
mod tests {
    use super::super::context::with_context;
    use super::*;

    #[test]
    fn an_object_that_is_extra_lost_or_changed_is_noticed() {
        with_context("write-4k", |context| {
            let ((_, acked), store) = (write(context, 4096).unwrap(), context.open().unwrap());
            let create = |key| store.execute(Request::Create { key, body: vec![vec![0; 4096].into()] }).unwrap();
            let problem = || read(context, 4096, acked, "read").unwrap_err().message;
            assert_eq!(read(context, 4096, acked, "read").unwrap().verified, acked);
            assert_eq!(count_orphans(context, acked).unwrap(), 0);
            create(key(acked));
            assert_eq!(count_orphans(context, acked).unwrap(), 1);
            store.execute(Request::Delete { key: key(7) }).unwrap();
            assert!(problem().contains("0000000007 was acknowledged, but is not there"));
            assert!(count_orphans(context, acked).unwrap_err().message.contains("is not listed"));
            create(key(7));
            assert!(problem().contains("0000000007 is not what was written"));
        });
    }
}
