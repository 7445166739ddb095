//! How many requests a store has been sent, in the classes that providers bill.

use std::ops::Sub;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::{Outcome, Request, Response};

/// Attempts, whether they succeeded or not. The difference of two readings is what was sent in between.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Requests {
    /// Both creates and swaps count as puts.
    pub puts: u64,
    /// Reads of any kind count as gets, `HEAD` included.
    pub gets: u64,
    /// Each page of a listing counts, since each is billed.
    pub lists: u64,
    pub deletes: u64,
    /// The content of objects and documents, without headers.
    pub bytes_up: u64,
    pub bytes_down: u64,
}

impl Sub for Requests {
    type Output = Requests;

    fn sub(self, earlier: Requests) -> Requests {
        Requests {
            puts: self.puts - earlier.puts,
            gets: self.gets - earlier.gets,
            lists: self.lists - earlier.lists,
            deletes: self.deletes - earlier.deletes,
            bytes_up: self.bytes_up - earlier.bytes_up,
            bytes_down: self.bytes_down - earlier.bytes_down,
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Counters {
    puts: AtomicU64,
    gets: AtomicU64,
    lists: AtomicU64,
    deletes: AtomicU64,
    bytes_up: AtomicU64,
    bytes_down: AtomicU64,
}

impl Counters {
    pub fn put(&self, size: usize) {
        self.puts.fetch_add(1, Relaxed);
        self.bytes_up.fetch_add(size as u64, Relaxed);
    }

    pub fn get(&self) {
        self.gets.fetch_add(1, Relaxed);
    }

    pub fn received(&self, size: usize) {
        self.bytes_down.fetch_add(size as u64, Relaxed);
    }

    pub fn list(&self) {
        self.lists.fetch_add(1, Relaxed);
    }

    pub fn delete(&self) {
        self.deletes.fetch_add(1, Relaxed);
    }

    /// Counts a request and its answer, for a backend to which each request is one operation.
    pub fn around(&self, request: Request, perform: impl FnOnce(Request) -> Outcome) -> Outcome {
        match &request {
            Request::Create { .. } => self.put(request.upload_size()),
            Request::Swap { body, .. } => self.put(body.len()),
            Request::Compute(_) => {}
            Request::Get { .. } | Request::GetPart { .. } | Request::Load { .. } | Request::Reload { .. } => self.get(),
            Request::List { .. } | Request::Folders { .. } => self.list(),
            Request::Delete { .. } => self.delete(),
        }
        let outcome = perform(request);
        if let Ok(Response::Object(body) | Response::Document { body, .. }) = &outcome {
            self.received(body.len());
        }
        outcome
    }

    pub fn read(&self) -> Requests {
        Requests {
            puts: self.puts.load(Relaxed),
            gets: self.gets.load(Relaxed),
            lists: self.lists.load(Relaxed),
            deletes: self.deletes.load(Relaxed),
            bytes_up: self.bytes_up.load(Relaxed),
            bytes_down: self.bytes_down.load(Relaxed),
        }
    }
}
