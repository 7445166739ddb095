//! Tests through the public API. The ignored ones need an S3 server: `.ci/with-minio cargo test -- --ignored`.

mod cloud;
mod conformance;
mod connections;
mod credentials;
mod directory;
mod mock;
mod processes;
mod quirks;
mod settings;
mod tls;

use std::sync::mpsc::channel;

use btrlog_mock::{Dialect, MockStore, Quirks};
use btrlog_store::{Outcome, Request, Response, Store, Version};
use bytes::Bytes;

/// Only ends a test that hangs.
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(120);

fn temporary() -> (tempfile::TempDir, Store) {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path().to_str().unwrap()).unwrap();
    (directory, store)
}

fn mocked(quirks: Quirks) -> (MockStore, Store) {
    mocked_as(Dialect::S3, quirks)
}

fn mocked_as(dialect: Dialect, quirks: Quirks) -> (MockStore, Store) {
    let mock = MockStore::with(quirks);
    let store = Store::open_with(dialect.url(), mock.variables()).unwrap();
    (mock, store)
}

/// Submits all at once, and returns the outcomes in the same order.
fn together(store: &Store, requests: impl Iterator<Item = Request>) -> Vec<Outcome> {
    let submit = |request| {
        let (done, outcome) = channel();
        store.submit(request, move |outcome| done.send(outcome).unwrap());
        outcome
    };
    let pending: Vec<_> = requests.map(submit).collect();
    pending.iter().map(|outcome| outcome.recv_timeout(PATIENCE).unwrap()).collect()
}

fn get(key: &str) -> Request {
    Request::get(key.into())
}

fn create(key: &str, body: impl Into<Bytes>) -> Request {
    Request::Create { key: key.into(), body: vec![body.into()] }
}

fn delete(key: &str) -> Request {
    Request::Delete { key: key.into() }
}

fn load(key: &str) -> Request {
    Request::Load { key: key.into() }
}

fn reload(key: &str, known: &Version) -> Request {
    Request::Reload { key: key.into(), known: known.clone() }
}

fn swap(key: &str, expected: Option<&Version>, body: impl Into<Bytes>) -> Request {
    Request::Swap { key: key.into(), expected: expected.cloned(), body: body.into() }
}

fn list(prefix: &str, after: Option<&str>, limit: usize) -> Request {
    Request::List { prefix: prefix.into(), after: after.map(Into::into), limit }
}

fn folders(prefix: &str) -> Request {
    Request::Folders { prefix: prefix.into() }
}

#[track_caller]
fn swapped(store: &Store, request: Request) -> Version {
    match store.execute(request) {
        Ok(Response::Swapped(version)) => version,
        other => panic!("not swapped: {other:?}"),
    }
}

#[track_caller]
fn loaded(store: &Store, key: &str) -> (Bytes, Version) {
    match store.execute(load(key)) {
        Ok(Response::Document { body, version }) => (body, version),
        other => panic!("no document: {other:?}"),
    }
}

#[track_caller]
fn listed(store: &Store, request: Request) -> Vec<String> {
    match store.execute(request) {
        Ok(Response::Listed(entries)) => entries.into_iter().map(|entry| entry.key).collect(),
        Ok(Response::Folders(names)) => names,
        other => panic!("not listed: {other:?}"),
    }
}
