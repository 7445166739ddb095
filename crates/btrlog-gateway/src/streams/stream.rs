//! A stream whose writer this gateway is. It puts all appends in one order, and checks their conditions.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use btrlog::{Attachments, ErrorKind, Log, Lsn, NewRecord, Writer};
use bytes::Bytes;
use s2_api::v1::stream::AppendConditionFailed;
use s2_common::config::{TimestampingConfig, TimestampingMode};
use s2_common::record::{CommandRecord, FencingToken, Header, MeteredSize, Record, StreamPosition};
use s2_common::stream::{AppendAck, AppendInput};
use serde::{Deserialize, Serialize};
use tokio::task::JoinHandle;

use crate::error::{Code, Error, Result};
use crate::metrics::{Metrics, Presence};
use crate::names::APPLICATION;
use crate::settings::{Settings, from_ms, now_ms, to_ms};

const VERSION: u8 = 2;
/// An answer waits this long for its trim, which may have many objects to delete.
const TRIM_PATIENCE: Duration = Duration::from_secs(1);

/// The token must outlive its record, and a trim its gateway. So both are stored before their records are appended.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Commands {
    version: u8,
    token: FencingToken,
    trim_before: Lsn,
    /// Each of these takes the place of the one above if the log has its record at this LSN.
    next_token: Option<(Lsn, FencingToken)>,
    next_trim: Option<(Lsn, Lsn)>,
}

/// What an append changes, in the order of the log.
#[derive(Debug)]
struct Head {
    token: FencingToken,
    trim_before: Lsn,
    /// The last record's, once this writer has appended one.
    timestamp: Option<u64>,
    /// An append was given up between storing a command and appending its record. Only a new claim settles that.
    is_in_doubt: bool,
}

#[derive(Debug)]
pub struct Stream {
    pub log: Log,
    /// As the other gateways find it in the log.
    pub address: String,
    writer: Writer,
    head: tokio::sync::Mutex<Head>,
    timestamping: Mutex<TimestampingConfig>,
    /// The end of the last append that has been acknowledged.
    tail: Mutex<Option<StreamPosition>>,
    is_lost: AtomicBool,
    pub used_at_ms: AtomicU64,
    pub configured_at_ms: AtomicU64,
    metrics: Arc<Metrics>,
    _owned: Presence,
}

/// An append that has its place in the log.
#[derive(Debug)]
pub struct Submitted {
    stream: Arc<Stream>,
    start: StreamPosition,
    end: StreamPosition,
    bytes: usize,
    trim: Option<JoinHandle<()>>,
}

struct Prepared {
    timestamp: u64,
    headers: Vec<Header>,
    body: Bytes,
}

impl Stream {
    pub async fn start(log: Log, writer: Writer, address: String, metrics: Arc<Metrics>) -> Result<Arc<Stream>> {
        let attachments = log.attachments(APPLICATION);
        let loaded = tokio::try_join!(recover(&log, &attachments, &writer), load_timestamping(&log));
        let (Commands { token, trim_before, .. }, timestamping) = loaded?;
        let stream = Arc::new(Stream {
            log,
            address,
            writer,
            head: Head { token, trim_before, timestamp: None, is_in_doubt: false }.into(),
            timestamping: timestamping.into(),
            tail: None.into(),
            is_lost: false.into(),
            used_at_ms: now_ms().into(),
            configured_at_ms: now_ms().into(),
            _owned: metrics.owned_streams.enter(),
            metrics,
        });
        if trim_before > 1 {
            tokio::spawn(stream.clone().trim(stream.writer.committed_lsn(), trim_before));
        }
        Ok(stream)
    }

    /// Trims once `last` has committed. After a failure, the stream's next writer does.
    async fn trim(self: Arc<Self>, last: Lsn, before: Lsn) {
        let synced = if last > self.writer.committed_lsn() { self.writer.sync(last).await } else { Ok(()) };
        if let Err(error) = async {
            synced?;
            self.writer.trim(before).await
        }
        .await
        {
            tracing::warn!("a trim has to wait: {error}");
        }
    }

    pub async fn reconfigure(&self) -> Result<()> {
        self.configured_at_ms.store(now_ms(), Relaxed);
        let timestamping = load_timestamping(&self.log).await?;
        *self.timestamping.lock().unwrap_or_else(PoisonError::into_inner) = timestamping;
        Ok(())
    }

    pub fn is_lost(&self) -> bool {
        self.is_lost.load(Relaxed)
    }

    fn note(&self, error: &btrlog::Error) {
        if !matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::OverLimit | ErrorKind::Invalid) {
            self.is_lost.store(true, Relaxed);
        }
    }

    /// Whether it is still the writer. That costs nothing while its lease holds.
    pub async fn confirm(&self) -> Result<bool> {
        match self.writer.confirm().await.inspect_err(|error| self.note(error)) {
            Err(error) if !self.is_lost() => Err(error.into()),
            _ => Ok(!self.is_lost()),
        }
    }

    /// `None` unless it is sure that nobody has acknowledged more.
    pub fn tail(&self) -> Option<StreamPosition> {
        let tail = *self.tail.lock().unwrap_or_else(PoisonError::into_inner);
        // A reader may have seen a commit whose own answer is still on its way.
        tail.filter(|tail| tail.seq_num == self.writer.committed_lsn() && self.writer.has_lease())
    }

    pub async fn close(&self) -> Result<()> {
        self.is_lost.store(true, Relaxed);
        Ok(self.writer.close().await?)
    }

    /// A failed condition speaks of earlier appends, so those must have committed, under this writer.
    async fn refuse(&self, last: Lsn, failure: AppendConditionFailed) -> Error {
        let synced = if last > self.writer.committed_lsn() { self.writer.sync(last).await } else { Ok(()) };
        match synced.and(self.writer.confirm().await).inspect_err(|error| self.note(error)) {
            Ok(()) => Error::Condition(failure),
            Err(error) => moved(error),
        }
    }

    /// Returns when the records have their place. Giving it up before that appends nothing.
    pub async fn submit(self: &Arc<Self>, input: AppendInput) -> Result<Submitted> {
        let (now, bytes) = (now_ms(), input.records.metered_size());
        self.used_at_ms.store(now, Relaxed);
        let timestamping = *self.timestamping.lock().unwrap_or_else(PoisonError::into_inner);
        let (mut fence, mut trim, mut records) = (None, None, Vec::with_capacity(input.records.len()));
        for (index, parts) in (0..).zip(input.records.into_iter().map(|record| record.into_parts())) {
            let record = parts.record.into_inner();
            match &record {
                Record::Command(CommandRecord::Fence(token)) => fence = Some((index, token.clone())),
                Record::Command(CommandRecord::Trim(before)) => trim = trim.max(Some((*before, index))),
                Record::Envelope(_) => {}
            }
            let (headers, body) = record.into_parts();
            records.push(Prepared { timestamp: stamp(timestamping, parts.timestamp, now)?, headers, body });
        }

        let mut head = self.head.lock().await;
        if head.is_in_doubt {
            self.is_lost.store(true, Relaxed);
        }
        if self.is_lost() {
            return Err(moved("this gateway is no longer the stream's writer"));
        }
        let first = self.writer.next_lsn();
        let failure = match (input.fencing_token, input.match_seq_num) {
            (Some(token), _) if token != head.token => {
                Some(AppendConditionFailed::FencingTokenMismatch(head.token.clone()))
            }
            (_, Some(seq_num)) if seq_num != first - 1 => Some(AppendConditionFailed::SeqNumMismatch(first - 1)),
            _ => None,
        };
        if let Some(failure) = failure {
            drop(head);
            return Err(self.refuse(first - 1, failure).await);
        }
        let mut latest = head.timestamp.unwrap_or(0);
        for record in &mut records {
            latest = latest.max(record.timestamp);
            record.timestamp = latest;
        }
        let next_trim =
            trim.map(|(seq_num, index)| (first + index, head.trim_before.max(seq_num.min(first + index) + 1)));
        if fence.is_some() || next_trim.is_some() {
            // An earlier command's record must be durable before the store stops saying that it may not be.
            if first - 1 > self.writer.committed_lsn() {
                self.writer.sync(first - 1).await.inspect_err(|error| self.note(error)).map_err(moved)?;
            }
            let next_token = fence.clone().map(|(index, token)| (first + index, token));
            let commands = Commands {
                version: VERSION,
                token: head.token.clone(),
                trim_before: head.trim_before,
                next_token,
                next_trim,
            };
            head.is_in_doubt = true;
            self.log.attachments(APPLICATION).publish_catalog(&self.writer, &commands).await.map_err(moved)?;
        }
        let batch: Vec<_> = records.iter().map(Prepared::as_new).collect();
        let lsns =
            self.writer.append_batch(&batch).await.inspect_err(|error| self.note(error)).map_err(
                |error| match error.kind() {
                    ErrorKind::Invalid => error.into(),
                    ErrorKind::OverLimit => Error::new(Code::RateLimited, error),
                    _ => moved(error),
                },
            )?;
        head.is_in_doubt = false;
        head.token = fence.map_or_else(|| head.token.clone(), |fence| fence.1);
        head.trim_before = next_trim.map_or(head.trim_before, |next| next.1);
        let trim = next_trim.map(|(_, before)| tokio::spawn(self.clone().trim(lsns.end - 1, before)));
        let mut earliest = records[0].timestamp;
        if head.timestamp.is_none() {
            // The log has raised it to the time of an earlier writer's last record.
            earliest = self.writer.read(lsns.start).await.map_err(Error::in_doubt)?.time().map_or(0, to_ms);
        }
        let latest = *head.timestamp.insert(latest.max(earliest));
        Ok(Submitted {
            stream: self.clone(),
            start: StreamPosition { seq_num: lsns.start - 1, timestamp: earliest },
            end: StreamPosition { seq_num: lsns.end - 1, timestamp: latest },
            bytes,
            trim,
        })
    }
}

/// Nothing has been appended, and another try may find the stream's writer.
pub fn moved(cause: impl std::fmt::Display) -> Error {
    Error::new(Code::HotServer, format!("{cause}. Nothing was appended: try again"))
}

impl Submitted {
    /// Returns once the records have committed.
    pub async fn acknowledge(self) -> Result<AppendAck> {
        let Submitted { stream, start, end, bytes, trim } = self;
        stream.writer.sync(end.seq_num).await.inspect_err(|error| stream.note(error)).map_err(Error::in_doubt)?;
        stream.metrics.appended_records.add((end.seq_num - start.seq_num) as usize);
        stream.metrics.appended_bytes.add(bytes);
        let tail = {
            let mut tail = stream.tail.lock().unwrap_or_else(PoisonError::into_inner);
            let later = tail.filter(|tail| tail.seq_num > end.seq_num).unwrap_or(end);
            *tail.insert(later)
        };
        if let Some(trim) = trim {
            _ = tokio::time::timeout(TRIM_PATIENCE, trim).await;
        }
        Ok(AppendAck { start, end, tail })
    }
}

impl Prepared {
    fn as_new(&self) -> NewRecord<'_> {
        let record = NewRecord::new(&self.body).time(from_ms(self.timestamp));
        self.headers.iter().fold(record, |record, header| record.header(&header.name, &header.value))
    }
}

fn stamp(config: TimestampingConfig, given: Option<u64>, now: u64) -> Result<u64> {
    match (config.mode, given) {
        (TimestampingMode::ClientRequire, None) => Err(Error::invalid("this stream needs a timestamp on each record")),
        (TimestampingMode::Arrival, _) | (_, None) => Ok(now),
        (_, Some(given)) => Ok(if config.uncapped { given } else { given.min(now) }),
    }
}

async fn load_timestamping(log: &Log) -> Result<TimestampingConfig> {
    Ok(Settings::load(log).await?.stream(None)?.timestamping)
}

/// Finds out whether the last commands' records have committed, before any others can take their LSNs.
async fn recover(log: &Log, attachments: &Attachments, writer: &Writer) -> Result<Commands> {
    let mut commands: Commands = attachments.claim_catalog(writer).await?.unwrap_or_default();
    if commands.version > VERSION {
        return Err(Error::new(
            Code::Other,
            "a newer btrlog has stored this stream's fencing token: upgrade this gateway",
        ));
    }
    let (token, trim) = (commands.next_token.take(), commands.next_trim.take());
    // Both are in one batch.
    let Some((lsn, name)) = token.as_ref().map(|it| (it.0, "fence")).or(trim.map(|it| (it.0, "trim"))) else {
        return Ok(commands);
    };
    let has_committed = lsn < writer.next_lsn()
        && match log.read(lsn).await {
            Ok(record) => record.headers().eq([(&b""[..], name.as_bytes())]),
            Err(error) if error.kind() == ErrorKind::Trimmed => true,
            Err(error) => return Err(error.into()),
        };
    if has_committed {
        commands.token = token.map_or(commands.token, |it| it.1);
        commands.trim_before = trim.map_or(commands.trim_before, |it| it.1);
    }
    attachments.publish_catalog(writer, &commands).await?;
    Ok(commands)
}
