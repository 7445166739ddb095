//! What each request does to the objects.

mod listing;

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use btrlog_proto::Rng;
use bytes::Bytes;
use percent_encoding::percent_decode_str;

use crate::{Call, Dialect, LargeFlaw, Latency, Mishap, Quirks, Reply};

/// A write that would store more in all is refused.
const STORED_SIZE_MAX: usize = 4 << 30;
/// How long a write stays under way for the quirks that are about races.
const RACE_WINDOW: Duration = Duration::from_millis(10);
/// Nothing reads it, but clients insist on one.
const MODIFIED: &str = "Last-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n";

/// Requests as they arrive, refused ones included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Statistics {
    pub puts: u64,
    /// A `HEAD` counts as a `GET`.
    pub gets: u64,
    pub lists: u64,
    pub deletes: u64,
    /// The requests that were answered with 409, 429 or 503.
    pub put_off: u64,
    pub mishaps: u64,
    pub in_flight: u64,
    pub in_flight_max: u64,
}

#[derive(Clone, Debug)]
struct Content {
    body: Bytes,
    e_tag: String,
}

#[derive(Debug)]
pub(crate) struct Object {
    content: Content,
    /// The content before the last overwrite, which is kept only for stale reads.
    previous: Option<Content>,
    written_at: Instant,
}

impl Object {
    pub fn size(&self) -> usize {
        self.content.body.len()
    }
}

#[derive(Debug)]
pub(crate) struct State {
    pub objects: BTreeMap<String, Object>,
    pub quirks: Quirks,
    pub statistics: Statistics,
    pub last_written: String,
    being_written: HashSet<String>,
    cached_e_tags: HashSet<String>,
    stored_size: usize,
    rng: Rng,
}

#[derive(Debug)]
pub(crate) struct Bucket {
    latency: Latency,
    state: Mutex<State>,
}

fn hash(bytes: &[u8]) -> u64 {
    crc_fast::checksum(crc_fast::CrcAlgorithm::Crc64Nvme, bytes)
}

fn sleep_until(at: Instant) {
    thread::sleep(at.saturating_duration_since(Instant::now()));
}

fn reply(status: u16, content: &Content, body: Bytes) -> Reply {
    Reply::Http { status, headers: format!("ETag: {}\r\n{MODIFIED}", content.e_tag), body }
}

fn no_such_key() -> Reply {
    Reply::refusal(404, "NoSuchKey", "There is no such key.")
}

fn conflict() -> Reply {
    Reply::refusal(409, "ConditionalRequestConflict", "Another write to the key is under way.")
}

impl Bucket {
    pub fn new(latency: Latency, seed: u64) -> Bucket {
        let state = State {
            objects: BTreeMap::new(),
            quirks: Quirks::default(),
            statistics: Statistics::default(),
            last_written: String::new(),
            being_written: HashSet::new(),
            cached_e_tags: HashSet::new(),
            stored_size: 0,
            rng: Rng::from_seed(seed),
        };
        Bucket { latency, state: Mutex::new(state) }
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The request takes effect halfway through its time.
    pub fn answer(self: &Arc<Self>, call: &Call) -> Reply {
        let (path, query) = call.target.split_once('?').unwrap_or((&call.target, ""));
        let key = percent_decode_str(path.trim_start_matches('/')).decode_utf8_lossy();
        let is_listing = call.method == "GET" && !key.trim_end_matches('/').contains('/');
        let mut state = self.lock();
        let quirks = state.quirks;
        let time = self.latency.draw(&mut state.rng);
        let (number, put_number) = state.statistics.begin(&call.method, is_listing);
        drop(state);

        sleep_until(call.at + time / 2);
        let reply = match &*call.method {
            _ if quirks.denies_access => Reply::refusal(403, "AccessDenied", "Access is denied."),
            _ if quirks.lacks_bucket => Reply::refusal(404, "NoSuchBucket", "There is no such bucket."),
            _ if quirks.silence.is_some_and(|burst| burst.strikes(number)) => Reply::Silence,
            _ if quirks.burst.is_some_and(|burst| burst.strikes(number)) => {
                Reply::refusal(503, "SlowDown", "Send fewer requests.")
            }
            "GET" if is_listing => listing::page(&self.lock(), Dialect::of(call), key.trim_end_matches('/'), query),
            "GET" | "HEAD" => self.get(&key, call, &quirks),
            "PUT" => match quirks.mishap.filter(|(period, _)| put_number.is_multiple_of(*period)) {
                Some((_, mishap)) => self.put_badly(&key, call, quirks, mishap),
                None => self.put(&key, call, &quirks),
            },
            "DELETE" => self.delete(&key, &quirks),
            _ => Reply::refusal(501, "NotImplemented", "The mock does not know this request."),
        };
        let status = if let Reply::Http { status, .. } = reply { status } else { 0 };
        sleep_until(call.at + time + if status == 412 { quirks.loser_delay } else { Duration::ZERO });
        let statistics = &mut self.lock().statistics;
        statistics.in_flight -= 1;
        statistics.put_off += u64::from(matches!(status, 409 | 429 | 503));
        reply
    }

    fn get(&self, key: &str, call: &Call, quirks: &Quirks) -> Reply {
        let State { objects, cached_e_tags, .. } = &mut *self.lock();
        let Some(object) = objects.get(key) else { return no_such_key() };
        let content = object.previous.as_ref().filter(|_| quirks.reads_stale).unwrap_or(&object.content);
        let known = call.header("if-none-match").filter(|_| !quirks.ignores_conditional_get);
        if let Some(known) = known.filter(|known| *known == content.e_tag || cached_e_tags.contains(*known)) {
            cached_e_tags.extend(quirks.caches_not_modified.then(|| known.into()));
            return reply(304, content, Bytes::new());
        }
        match call.header("range").and_then(|range| range.strip_prefix("bytes=")?.split_once('-')) {
            Some((first, last)) => partial_reply(content, first, last),
            None => reply(200, content, content.body.clone()),
        }
    }

    fn put(&self, key: &str, call: &Call, quirks: &Quirks) -> Reply {
        let size = call.body.len() - usize::from(quirks.strikes(LargeFlaw::LosesLastByte, call.body.len()));
        let content = Content { e_tag: format!("\"{:016x}\"", hash(&call.body)), body: call.body.slice(..size) };
        let mut state = self.lock();
        if quirks.conflicts {
            if !state.being_written.insert(key.into()) {
                return conflict();
            }
            state = self.pause(state);
            state.being_written.remove(key);
        }
        if let Some(refusal) = state.throttle(key, quirks).or_else(|| state.judge(key, call, quirks)) {
            return refusal;
        }
        if quirks.checks_before_writing {
            state = self.pause(state);
        }
        if state.stored_size + key.len() + content.body.len() > STORED_SIZE_MAX {
            return Reply::refusal(507, "InsufficientStorage", "The mock keeps at most 4 GiB.");
        }
        let previous = state.remove(key).map(|object| object.content).filter(|_| quirks.reads_stale);
        let answer = reply(200, &content, Bytes::new());
        state.stored_size += key.len() + content.body.len();
        state.objects.insert(key.into(), Object { content, previous, written_at: Instant::now() });
        key.clone_into(&mut state.last_written);
        answer
    }

    fn pause(&self, state: MutexGuard<'_, State>) -> MutexGuard<'_, State> {
        drop(state);
        thread::sleep(RACE_WINDOW);
        self.lock()
    }

    fn put_badly(self: &Arc<Self>, key: &str, call: &Call, quirks: Quirks, mishap: Mishap) -> Reply {
        self.lock().statistics.mishaps += 1;
        match mishap {
            Mishap::Conflict => conflict(),
            Mishap::Repeated => {
                self.put(key, call, &quirks);
                self.put(key, call, &quirks)
            }
            Mishap::AnswerWrong => {
                self.put(key, call, &quirks);
                Reply::refusal(500, "InternalError", "Something went wrong.")
            }
            Mishap::AnswerLost => {
                self.put(key, call, &quirks);
                Reply::HangUp
            }
            Mishap::AnswerLate(delay) => {
                let reply = self.put(key, call, &quirks);
                thread::sleep(delay);
                reply
            }
            Mishap::LandsLate(delay) => {
                let bucket = Arc::clone(self);
                let key = key.to_owned();
                let call = call.clone();
                thread::spawn(move || {
                    thread::sleep(delay);
                    bucket.put(&key, &call, &quirks);
                });
                Reply::HangUp
            }
        }
    }

    fn delete(&self, key: &str, quirks: &Quirks) -> Reply {
        if quirks.denies_deletes {
            return Reply::refusal(403, "AccessDenied", "Deletes are denied.");
        }
        let mut state = self.lock();
        if let Some(refusal) = state.throttle(key, quirks) {
            return refusal;
        }
        let size = state.objects.get(key).map_or(0, Object::size);
        if !quirks.ignores_deletes && !quirks.strikes(LargeFlaw::IgnoresDeletes, size) {
            state.remove(key);
        }
        Reply::Http { status: 204, headers: String::new(), body: Bytes::new() }
    }
}

impl State {
    fn throttle(&self, key: &str, quirks: &Quirks) -> Option<Reply> {
        let is_too_soon = quirks.write_interval? > self.objects.get(key)?.written_at.elapsed();
        is_too_soon.then(|| Reply::refusal(429, "TooManyRequests", "Write to this key less often."))
    }

    /// The refusal, if a write's condition is false.
    fn judge(&self, key: &str, call: &Call, quirks: &Quirks) -> Option<Reply> {
        let is_create = call.header("if-none-match").is_some() && !quirks.ignores_if_none_match;
        let expected = call.header("if-match").filter(|_| !quirks.ignores_if_match);
        match self.objects.get(key) {
            _ if quirks.strikes(LargeFlaw::IgnoresConditions, call.body.len()) => None,
            Some(object) if is_create || expected.is_some_and(|e_tag| e_tag != object.content.e_tag) => {
                Some(Reply::refusal(412, "PreconditionFailed", "The condition is false."))
            }
            None if expected.is_some() && !quirks.creates_on_if_match => Some(no_such_key()),
            _ => None,
        }
    }

    fn remove(&mut self, key: &str) -> Option<Object> {
        let object = self.objects.remove(key)?;
        self.stored_size -= key.len() + object.size();
        Some(object)
    }
}

impl Statistics {
    /// Returns how many requests came before this one, and how many `PUT`s there have been with it.
    fn begin(&mut self, method: &str, is_listing: bool) -> (u64, u64) {
        let earlier = self.puts + self.gets + self.lists + self.deletes;
        *match method {
            "PUT" => &mut self.puts,
            "DELETE" => &mut self.deletes,
            _ if is_listing => &mut self.lists,
            _ => &mut self.gets,
        } += 1;
        self.in_flight += 1;
        self.in_flight_max = self.in_flight_max.max(self.in_flight);
        (earlier, self.puts)
    }
}

fn partial_reply(content: &Content, first: &str, last: &str) -> Reply {
    let size = content.body.len();
    let (Ok(first), Ok(last)) = (first.parse::<usize>(), last.parse::<usize>()) else {
        return Reply::refusal(501, "NotImplemented", "The mock knows only ranges with both ends.");
    };
    if first >= size || last < first {
        return Reply::refusal(416, "InvalidRange", "The range is not within the object.");
    }
    let last = last.min(size - 1);
    let mut reply = reply(206, content, content.body.slice(first..=last));
    if let Reply::Http { headers, .. } = &mut reply {
        *headers += &format!("Content-Range: bytes {first}-{last}/{size}\r\n");
    }
    reply
}
