//! Looking for the objects of a log that its folder's manifest does not know, because that is gone or old.

use std::task::{Poll, ready};

use super::Listing;
use crate::format::keys::{self, LogRef};
use crate::format::manifest::Manifest;
use crate::format::name::LogName;
use crate::format::slot::SEAL_SIZE;
use crate::runtime::{Call, Context};
use crate::store::{Entry, Request, Response};
use crate::{LogId, Result};

/// Finds the creations of a log that have any object, apart from those that a manifest accounts for.
#[derive(Debug)]
pub(crate) struct Remains {
    name: LogName,
    call: Option<Call>,
    /// `None` until the folder has been listed.
    unchecked: Option<Vec<LogId>>,
    listing: Option<Listing>,
    found: Vec<LogId>,
}

impl Remains {
    pub fn new(name: LogName) -> Remains {
        Remains { name, call: None, unchecked: None, listing: None, found: Vec::new() }
    }

    pub fn poll(&mut self, cx: &mut Context<'_>, manifest: Option<&Manifest>) -> Poll<Result<Vec<LogId>>> {
        let unchecked = match &mut self.unchecked {
            Some(unchecked) => unchecked,
            None => match ready!(cx.store(&mut self.call, || Request::Folders { prefix: keys::folder(&self.name) }))? {
                Response::Folders(folders) => {
                    // Past that many creations, a listing for each would make the next one too slow.
                    let is_known = |id: &LogId| {
                        manifest.is_some_and(|it| {
                            it.log_id == *id || it.predecessors.contains(id) || it.has_forgotten_predecessors()
                        })
                    };
                    self.unchecked.insert(folders.iter().flat_map(|it| it.parse()).filter(|id| !is_known(id)).collect())
                }
                other => return Poll::Ready(Err(other.unexpected())),
            },
        };
        // A folder may be empty, or have the seals of a deleted log that a manifest of format 1 has left out.
        let counts = |entry: &Entry| manifest.is_none() || entry.size != SEAL_SIZE;
        while let Some(&id) = unchecked.last() {
            let log = LogRef { name: self.name.clone(), id };
            let listing = self.listing.get_or_insert_with(|| Listing::after(&log, String::new()));
            if ready!(listing.poll_entries(cx))?.iter().any(counts) {
                self.found.push(id);
            }
            self.listing = None;
            unchecked.pop();
        }
        Poll::Ready(Ok(self.found.clone()))
    }
}
