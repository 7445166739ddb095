//! Each kind of request has its own queue and its own share of the store, so that none starves another.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{Request, key};

/// How many requests may wait in one lane. Further ones are refused.
pub(crate) const QUEUE_MAX: usize = 4096;
const UPLOAD_BYTES_MIN: usize = 1 << 20;

/// In the order in which a free thread serves them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    Document,
    /// Small creates, such as the commits of a `bucket` log.
    Create,
    Read,
    /// Reads of segments, of which every scan asks for several at once.
    Download,
    Upload,
    Listing,
    Delete,
    /// Answers the requests that found their lane full. It cannot refuse in turn, because every caller is owed an answer
    /// and none may be blocked; but it does no I/O, and holds callbacks only.
    Refusal,
}

pub(crate) const LANES: usize = Lane::Refusal as usize + 1;

impl Lane {
    pub fn of(request: &Request) -> Lane {
        match request {
            Request::Load { .. } | Request::Reload { .. } | Request::Swap { .. } => Lane::Document,
            Request::Create { .. } if request.upload_size() >= UPLOAD_BYTES_MIN => Lane::Upload,
            Request::Create { .. } => Lane::Create,
            Request::Get { key, .. } if key::is_segment(key) => Lane::Download,
            Request::Get { .. } => Lane::Read,
            Request::List { .. } | Request::Folders { .. } => Lane::Listing,
            Request::Delete { .. } => Lane::Delete,
        }
    }
}

/// Counts the requests in each lane.
pub(crate) struct Lanes([Counts; LANES]);

struct Counts {
    width: usize,
    /// For the requests that wait or are in flight.
    places: Arc<Semaphore>,
    /// For those in flight.
    turns: Arc<Semaphore>,
}

impl Lanes {
    /// `widths` says how many requests of each [`Lane`] are in flight at once.
    pub fn new(widths: [usize; LANES]) -> Lanes {
        let semaphore = |permits| Arc::new(Semaphore::new(permits));
        Lanes(widths.map(|width| Counts { width, places: semaphore(width + QUEUE_MAX), turns: semaphore(width) }))
    }

    /// A place in the lane, or `None` if its queue is full.
    pub fn enter(&self, lane: Lane) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.0[lane as usize].places).try_acquire_owned().ok()
    }

    /// Waits until one more of the lane's requests may be in flight. The first to ask is the first to go.
    pub async fn turn(&self, lane: Lane) -> OwnedSemaphorePermit {
        Arc::clone(&self.0[lane as usize].turns).acquire_owned().await.expect("nobody closes the semaphore")
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|lane| lane.places.available_permits() == lane.width + QUEUE_MAX)
    }
}
