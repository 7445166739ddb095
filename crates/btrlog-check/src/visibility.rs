//! Whether a finished write shows at once. Each key is first read while it is missing, to fill any cache.

use btrlog_store::{Request, Response};

use crate::probe::{Probe, in_parallel};
use crate::{GateResult, require};

const KEYS: usize = 32;

pub(crate) fn read_after_write(probe: &Probe) -> GateResult {
    in_parallel(KEYS, |index| {
        let key = format!("read/object-{index}");
        let body = format!("object {index}");
        require(probe.get(&key)?.is_none(), "a read found a key that was never written")?;
        probe.create_new(&key, &body)?;
        require(probe.get(&key)?.is_some_and(|found| found == body), "a read did not show a new key")?;

        let document = format!("read/document-{index}");
        let [old, new] = [1, 2].map(|it| format!("{index} {it}"));
        let first = probe.replace(&document, None, &old)?;
        require(probe.load(&document)? == Some((old.into(), first.clone())), "a read did not show a new key")?;
        let version = probe.replace(&document, Some(&first), &new)?;
        let expected = Response::Document { body: new.into(), version };
        let loaded = probe.ask(Request::Load { key: document.clone() })?;
        require(loaded == expected, "a read did not show the last accepted write")?;
        let reloaded = probe.ask(Request::Reload { key: document, known: first })?;
        require(reloaded == expected, "a conditional read did not show the last accepted write")?;

        probe.ask(Request::Delete { key: key.clone() })?;
        require(probe.get(&key)?.is_none(), "a read showed a deleted key")
    })?;
    Ok(format!("{KEYS} creates, overwrites and deletes each showed in the next read"))
}

pub(crate) fn list_after_write(probe: &Probe) -> GateResult {
    let entry = |index: usize| (format!("list/{index:02}"), index as u64);
    let is_listed = |index| GateResult::Ok(probe.list("list/", None, 2 * KEYS)?.contains(&entry(index)));
    in_parallel(KEYS, |index| {
        probe.create_new(&entry(index).0, &"x".repeat(index))?;
        require(is_listed(index)?, "a listing left out a new key, or got its size wrong")
    })?;
    let (middle, all): (_, Vec<_>) = (KEYS / 2, (0..KEYS).map(entry).collect());
    require(probe.list("list/", None, 2 * KEYS)? == all, "a listing did not show exactly the keys that were written")?;
    let part = probe.list("list/", Some(&all[middle].0), 3)?;
    require(part == all[middle + 1..][..3], "a listing from a given key did not show the keys that follow it")?;
    in_parallel(KEYS, |index| {
        probe.ask(Request::Delete { key: entry(index).0 })?;
        require(!is_listed(index)?, "a listing showed a deleted key")
    })?;
    Ok(format!("{KEYS} creates and deletes each showed in the next listing"))
}
