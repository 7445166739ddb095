//! The ways in which real stores differ from an ideal one.

use std::time::Duration;

/// The default has none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quirks {
    /// Overwrites in spite of `If-None-Match: *`.
    pub ignores_if_none_match: bool,
    pub ignores_if_match: bool,
    /// Takes `If-Match` on a missing key for true, as MinIO does.
    pub creates_on_if_match: bool,
    /// Never answers 304.
    pub ignores_conditional_get: bool,
    /// Having answered 304 for an ETag once, does so for ever.
    pub caches_not_modified: bool,
    /// Strikes objects of more than 200 KiB only, as in a server that has a second path for them.
    pub large_flaw: Option<LargeFlaw>,
    /// Checks a write's condition, and writes a moment later whatever has happened in between.
    pub checks_before_writing: bool,
    /// Answers 409 to a write while another one to its key is under way, as S3 may.
    pub conflicts: bool,
    /// Answers 429 to a write or delete this soon after the last accepted write to its key, as R2 and GCS do.
    pub write_interval: Option<Duration>,
    /// Holds back each 412 for this long, as SeaweedFS does in a race.
    pub loser_delay: Duration,
    /// Answers 503 in bursts.
    pub burst: Option<Burst>,
    /// Neither performs nor answers requests, in bursts, and keeps their connections open.
    pub silence: Option<Burst>,
    /// Strikes every nth `PUT`.
    pub mishap: Option<(u64, Mishap)>,
    /// Reads show the content from before the last overwrite.
    pub reads_stale: bool,
    /// Listings leave out the key that was written last.
    pub lists_stale: bool,
    /// Lists in the order of a hash and ignores `start-after`, like S3 Express.
    pub lists_unordered: bool,
    /// Puts at most this many keys in a page, and an empty page in front.
    pub page_size_max: Option<usize>,
    /// Acknowledges deletes, and keeps the keys.
    pub ignores_deletes: bool,
    pub denies_deletes: bool,
    pub denies_access: bool,
    pub lacks_bucket: bool,
}

impl Quirks {
    pub(crate) fn strikes(&self, flaw: LargeFlaw, size: usize) -> bool {
        self.large_flaw == Some(flaw) && size > 200 << 10
    }
}

/// The first `length` of every `period` requests.
#[derive(Clone, Copy, Debug)]
pub struct Burst {
    pub period: u64,
    pub length: u64,
}

impl Burst {
    pub(crate) fn strikes(self, number: u64) -> bool {
        number % self.period.max(1) < self.length
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LargeFlaw {
    LosesLastByte,
    IgnoresConditions,
    IgnoresDeletes,
}

#[derive(Clone, Copy, Debug)]
pub enum Mishap {
    /// The write has no effect, and is answered with 409, as on S3 if another one was under way.
    Conflict,
    /// The write arrives twice, as through a proxy that retries, and the second gets the answer.
    Repeated,
    /// The write takes effect, and is answered with 500.
    AnswerWrong,
    /// The write takes effect, and the connection is closed without an answer.
    AnswerLost,
    /// The write takes effect, and is answered this much later.
    AnswerLate(Duration),
    /// The connection is closed, and the write takes effect this much later, if its condition then holds.
    LandsLate(Duration),
}
