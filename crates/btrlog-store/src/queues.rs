//! Each kind of request has its own queue and its own share of the store, so that none starves another.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::{Request, key};

/// How many requests may wait in one queue. Further ones are refused.
pub(crate) const WAITING_MAX: usize = 4096;
/// A process that may open this many files can keep the most requests to a bucket in flight.
pub(crate) const FILES_WANTED: u64 = 4096;
const UPLOAD_BYTES_MIN: usize = 1 << 20;

/// How many jobs run at once, if there are as many cores. A reader takes no more records than so many inflate.
pub(crate) const JOBS_MAX: usize = 4;

/// A free thread serves the queues in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Queue {
    /// What renews a lease, which must not wait while thousands of logs are being opened.
    Lease,
    Document,
    /// Small creates, such as the commits of a `bucket` log.
    Create,
    Read,
    /// Reads of segments, of which every scan asks for several at once.
    Download,
    Upload,
    Listing,
    Delete,
    /// Jobs for the processor, which never reach the backend.
    Compute,
    /// Answers requests that found their queue full. It cannot refuse in turn, because every caller is owed an answer
    /// and none may be blocked; but it does no I/O, and holds callbacks only.
    Overflow,
}

pub(crate) const QUEUES: usize = Queue::Overflow as usize + 1;

impl Queue {
    pub fn of(request: &Request) -> Queue {
        match request {
            Request::Load { key } | Request::Swap { key, .. } if key::is_lease(key) => Queue::Lease,
            Request::Load { .. } | Request::Reload { .. } | Request::Swap { .. } => Queue::Document,
            Request::Create { .. } if request.upload_size() >= UPLOAD_BYTES_MIN => Queue::Upload,
            Request::Create { .. } => Queue::Create,
            Request::Get { key, .. } if key::is_segment(key) => Queue::Download,
            Request::Get { .. } => Queue::Read,
            Request::GetPart { .. } => Queue::Download,
            Request::Compute(_) => Queue::Compute,
            Request::List { .. } | Request::Folders { .. } => Queue::Listing,
            Request::Delete { .. } => Queue::Delete,
        }
    }
}

/// How many requests of each [`Queue`] may be in flight at once.
pub(crate) type InFlightMax = [usize; QUEUES];

/// Bounds the requests that each queue holds, whether they wait or are in flight.
pub(crate) struct Admission {
    in_flight_max: InFlightMax,
    counts: [Arc<AtomicUsize>; QUEUES],
}

/// A request counts against its queue until this is dropped.
pub(crate) struct Place(Arc<AtomicUsize>);

impl Admission {
    pub fn new(in_flight_max: InFlightMax) -> Admission {
        Admission { in_flight_max, counts: Default::default() }
    }

    /// Returns `None` if the queue is full.
    pub fn enter(&self, queue: Queue) -> Option<Place> {
        let count = &self.counts[queue as usize];
        let count_max = self.in_flight_max[queue as usize] + WAITING_MAX;
        count.fetch_update(SeqCst, SeqCst, |count| (count < count_max).then_some(count + 1)).ok()?;
        Some(Place(Arc::clone(count)))
    }

    pub fn is_empty(&self) -> bool {
        self.counts.iter().all(|count| count.load(SeqCst) == 0)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}
