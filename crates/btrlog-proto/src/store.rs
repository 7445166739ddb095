//! The one vocabulary in which every state machine asks for object store I/O.
//!
//! A store holds two kinds of key. An *object* is created once and never changes. A *document* is replaced by
//! compare-and-swap and never removed. Every request may be sent again unchanged after a [`Failure`].
//!
//! Whatever a response shows is durable: no later power cut takes back an object that was read, listed or found to
//! exist, or a document version that was loaded.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;

use crate::Time;

type Task = Box<dyn FnOnce() + Send>;

/// Work that needs only a processor. It keeps its result to itself, and runs once however often it is sent.
#[derive(Clone)]
pub struct Job(Arc<Mutex<Option<Task>>>);

impl Job {
    pub(crate) fn new(task: impl FnOnce() + Send + 'static) -> Job {
        Job(Arc::new(Mutex::new(Some(Box::new(task)))))
    }

    pub fn run(&self) -> Response {
        let task = self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        task.into_iter().for_each(|task| task());
        Response::Computed
    }
}

impl std::fmt::Debug for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Job")
    }
}

impl PartialEq for Job {
    fn eq(&self, other: &Job) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Job {}

/// Identifies one version of a document. Only the store that issued it can interpret it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Version(pub String);

/// Keys are `/`-separated and relative to the store's root. No part is empty or starts with a dot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    /// Reads an object: [`Response::Object`] or [`Response::Missing`]. One of more than `size_max` bytes is a failure.
    Get { key: String, size_max: u64 },
    /// Like `Get`, but reads only these bytes, which are not none. It gives fewer if the object ends within them.
    GetPart { key: String, range: Range<u64> },
    /// Writes the concatenation of `body` unless the key exists: [`Response::Created`] or [`Response::Exists`].
    Create { key: String, body: Vec<Bytes> },
    /// Removes an object, if it is there: [`Response::Deleted`].
    Delete { key: String },
    /// Reads a document: [`Response::Document`] or [`Response::Missing`].
    Load { key: String },
    /// Like `Load`, but [`Response::Unchanged`] if the document is still at version `known`.
    Reload { key: String, known: Version },
    /// Replaces version `expected` of a document, or creates it if `expected` is `None`: [`Response::Swapped`] or
    /// [`Response::Conflict`].
    Swap { key: String, expected: Option<Version>, body: Bytes },
    /// Lists the first `limit` objects, at any depth and in byte order, whose keys start with `prefix` (which ends in
    /// `/`) and sort after `after`: [`Response::Listed`]. Documents may or may not appear.
    List { prefix: String, after: Option<String>, limit: usize },
    /// Names the folders directly below the last `/` of `prefix` that start with the rest of it: [`Response::Folders`].
    Folders { prefix: String },
    /// Runs a job on one of the store's threads, where it holds up no commit: [`Response::Computed`].
    Compute(Job),
}

impl Request {
    /// Gets an object of any size.
    pub fn get(key: String) -> Request {
        Request::Get { key, size_max: u64::MAX }
    }

    /// The size of the object that it creates, if any.
    pub fn upload_size(&self) -> usize {
        if let Request::Create { body, .. } = self { body.iter().map(Bytes::len).sum() } else { 0 }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Response {
    Object(Bytes),
    Document {
        body: Bytes,
        version: Version,
    },
    Unchanged,
    Missing,
    Created,
    /// The object is known to be there, whole.
    Exists,
    Deleted,
    Swapped(Version),
    /// This attempt did not replace the document. An earlier attempt with the same bytes may have.
    Conflict,
    /// Fewer entries than the limit means that there are no more.
    Listed(Vec<Entry>),
    /// The names are sorted, and have no prefix or slash. A folder may turn out to be empty.
    Folders(Vec<String>),
    Computed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub key: String,
    pub size: u64,
    /// By the store's clock. A copy of the store may show the time of copying.
    pub written_at: Time,
}

/// A request that got no definite answer. A write may have taken effect, or may still do so.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: FailureKind,
    /// Names the store, the cause and, where there is one, the next step.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    /// Worth sending again: a timeout, a refused connection, throttling, a server error.
    Transient,
    /// Credentials are missing or not sufficient.
    Denied,
    /// The store's URL or settings make no sense, or it lacks a feature that we need.
    Invalid,
    /// The store cannot work until someone repairs it: a missing bucket, a path that is not a directory.
    Broken,
}

pub type Outcome = Result<Response, Failure>;
