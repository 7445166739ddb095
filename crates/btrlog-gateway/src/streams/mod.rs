//! Which gateway writes each stream. Its log's lease decides that, so gateways need no state of their own.

mod peers;
mod stream;

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use btrlog::{Client, ErrorKind, Holder, Log, Writer, WriterOptions};
use futures_util::StreamExt;
pub use peers::{FORWARDED, Peer, Peers};
pub use stream::{Stream, Submitted, moved};

use crate::access::Keys;
use crate::error::{Code, Error, Result};
use crate::metrics::Metrics;
use crate::settings::now_ms;

/// A writer's name starts with this if it is a gateway.
const HOLDER: &str = "gateway ";
/// A stream is given up after this long without an append, so that the library can open it.
const IDLE_MS: u64 = 30_000;
/// A change through another gateway takes effect within this time.
const RECONFIGURE_MS: u64 = 5_000;
const AT_ONCE_MAX: usize = 32;
/// Past it, appends to other streams are refused until some have been idle.
const STREAMS_MAX: usize = 100_000;

#[derive(Clone, Debug)]
pub enum Route {
    Here(Arc<Stream>),
    There(Arc<Peer>),
}

#[derive(Debug, Default)]
enum Place {
    #[default]
    Unknown,
    Here(Arc<Stream>),
    /// The writer's address, and when it was last used.
    There(String, u64),
}

/// Whoever finds out where a stream is, or closes it, holds this meanwhile.
type Slot = Arc<tokio::sync::Mutex<Place>>;

#[derive(Debug)]
pub struct Streams {
    pub client: Client,
    pub address: String,
    pub lease: Duration,
    pub timeout: Duration,
    pub keys: Option<Arc<dyn Keys>>,
    pub peers: Peers,
    pub metrics: Arc<Metrics>,
    pub slots: Slots,
}

#[derive(Debug, Default)]
pub struct Slots(Mutex<HashMap<String, Slot>>);

pub fn is_gateway(holder: &Holder) -> bool {
    holder.name.starts_with(HOLDER) && holder.lease.is_some()
}

pub fn in_use(log: &Log, holder: Option<&Holder>) -> Error {
    let writer = holder.map_or("a writer".into(), |holder| format!("{:?}", holder.name));
    let problem =
        format!("{writer} has log {:?} open, and is no gateway: close that one, or run `btrlog fence`", log.name());
    Error::with_status(Code::Invalid, StatusCode::CONFLICT, problem)
}

impl Streams {
    fn slot(&self, name: &str) -> Result<Slot> {
        let mut slots = self.slots.0.lock().unwrap_or_else(PoisonError::into_inner);
        match slots.get(name) {
            Some(slot) => Ok(slot.clone()),
            None if slots.len() >= STREAMS_MAX => {
                Err(Error::new(Code::RateLimited, "this gateway is in use for 100,000 streams: add another, or wait"))
            }
            None => Ok(slots.entry(name.into()).or_default().clone()),
        }
    }

    /// The stream, if it is known at once that this gateway writes it.
    pub fn owned(&self, name: &str) -> Option<Arc<Stream>> {
        let slot = self.slots.0.lock().unwrap_or_else(PoisonError::into_inner).get(name)?.clone();
        if let Place::Here(stream) = &*slot.try_lock().ok()? { Some(stream.clone()) } else { None }
    }

    /// Finds the stream's writer, or becomes it. With `must_look`, it does not trust what it remembers of another.
    pub async fn route(self: &Arc<Self>, name: &str, must_look: bool) -> Result<Route> {
        let mut place = self.slot(name)?.lock_owned().await;
        match &mut *place {
            Place::Here(stream) if !stream.is_lost() && stream.confirm().await? => {
                return Ok(Route::Here(stream.clone()));
            }
            // Closing it spares the next claim the wait for its lease.
            Place::Here(stream) => _ = stream.close().await,
            Place::There(address, used_at_ms) if !must_look => {
                if let Some(peer) = self.peers.find(address) {
                    *used_at_ms = now_ms();
                    return Ok(Route::There(peer));
                }
            }
            _ => {}
        }
        *place = Place::Unknown;
        // A takeover may take longer than a client waits, and must not start again with each of its tries.
        let (streams, name) = (self.clone(), name.to_owned());
        tokio::spawn(async move { streams.search(&name, &mut place).await }).await.map_err(moved)?
    }

    async fn search(&self, name: &str, place: &mut Place) -> Result<Route> {
        let (log, began) = (self.client.log(name).await?, Instant::now());
        log.check_single_writer()?;
        loop {
            match self.locate(&log, place).await? {
                Ok(route) => return Ok(route),
                Err(obstacle) if began.elapsed() >= self.timeout => return Err(moved(obstacle)),
                Err(_) => {}
            }
        }
    }

    fn writer_options(&self) -> WriterOptions {
        let name = format!("{HOLDER}{}:{}", btrlog_io::host_name().replace(char::is_control, "?"), std::process::id());
        WriterOptions::default().lease(Some(self.lease)).name(name).address(self.signed_address())
    }

    fn signed_address(&self) -> String {
        let signature = self.keys.as_ref().and_then(|keys| keys.sign(&self.address).into_iter().next());
        signature.map_or(self.address.clone(), |signature| format!("{} {signature}", self.address))
    }

    /// A tenant could name its own writer like a gateway, to be sent other callers' tokens.
    fn verify<'a>(&self, text: &'a str) -> Option<&'a str> {
        let (address, signature) = text.split_once(' ').unwrap_or((text, ""));
        self.keys.as_ref().is_none_or(|keys| keys.sign(address).iter().any(|own| own == signature)).then_some(address)
    }

    /// The inner error is a reason to look again.
    async fn locate(&self, log: &Log, place: &mut Place) -> Result<Result<Route, String>> {
        match log.open_with(&self.writer_options()).await {
            Err(error) if error.kind() == ErrorKind::Conflict => {}
            opened => return self.adopt(log, opened.map_err(not_opened)?, place).await.map(Ok),
        }
        let info = log.info().await.map_err(not_opened)?;
        let Some(holder) = info.holder.as_ref().filter(|holder| is_gateway(holder)) else {
            return if info.open {
                Err(in_use(log, info.holder.as_ref()))
            } else {
                Ok(Err("its writer keeps changing".into()))
            };
        };
        let problem = match holder.address.as_deref().and_then(|text| self.verify(text)) {
            None => "its address is not signed with this gateway's secret".into(),
            Some(address) if address == self.address => {
                "it has this gateway's address: give each its own --advertise".into()
            }
            Some(address) => match self.peers.connect(address).await {
                Ok(peer) => {
                    *place = Place::There(address.into(), now_ms());
                    return Ok(Ok(Route::There(peer)));
                }
                Err(error) => format!("{address} cannot be reached: {error}"),
            },
        };
        let problem = format!("{:?} has the lease of log {:?}, and {problem}", holder.name, log.name());
        // The epoch makes sure that it evicts that gateway, and no writer that has come since.
        let options = self.writer_options().if_epoch(info.epoch);
        let patience = holder.lease.unwrap_or_default() * 2 + Duration::from_secs(1);
        match tokio::time::timeout(patience, log.stand_by(&options)).await {
            Ok(Ok(writer)) => {
                self.metrics.takeovers.add(1);
                self.adopt(log, writer, place).await.map(Ok)
            }
            Ok(Err(error)) if error.kind() != ErrorKind::Conflict => Err(not_opened(error)),
            Ok(Err(_)) => Ok(Err(problem)),
            Err(_) => {
                tracing::warn!("{problem}");
                Ok(Err(problem))
            }
        }
    }

    async fn adopt(&self, log: &Log, writer: Writer, place: &mut Place) -> Result<Route> {
        let stream = Stream::start(log.clone(), writer, self.signed_address(), self.metrics.clone()).await?;
        *place = Place::Here(stream.clone());
        Ok(Route::Here(stream))
    }

    /// Deletes the log. With `ending_at`, it does so only if it can become its writer and the log still ends there.
    pub async fn delete(&self, log: &Log, ending_at: Option<btrlog::Lsn>) -> Result<()> {
        let slot = self.slot(log.name())?;
        let mut place = slot.lock().await;
        let _writer = match ending_at {
            None => {
                if let Place::Here(stream) = std::mem::take(&mut *place) {
                    _ = stream.close().await;
                }
                // This waits out another gateway's lease, under which that one would go on answering for the log.
                if log.info().await?.open {
                    log.fence().await?;
                }
                None
            }
            Some(end) => match log.open_with(&self.writer_options()).await? {
                writer if writer.next_lsn() == end + 1 => Some(writer),
                writer => return Ok(writer.close().await?),
            },
        };
        log.delete().await?;
        *place = Place::Unknown;
        Ok(())
    }

    fn all(&self) -> Vec<Slot> {
        let mut slots = self.slots.0.lock().unwrap_or_else(PoisonError::into_inner);
        slots.retain(|_, slot| {
            Arc::strong_count(slot) > 1 || !slot.try_lock().is_ok_and(|it| matches!(*it, Place::Unknown))
        });
        slots.values().cloned().collect()
    }

    /// Gives up the streams that are idle, and has the others read their settings again.
    pub async fn tend(&self) {
        let address = &self.signed_address();
        // Once its secret has been revoked, the other gateways pass nothing on to it.
        let is_useless =
            &|stream: &Stream| stream.is_lost() || stream.address != *address && self.verify(&stream.address).is_none();
        let tend = |slot: Slot| async move {
            let (Ok(mut place), now) = (slot.try_lock(), now_ms()) else { return };
            let is_idle = |used_at_ms: u64| now.abs_diff(used_at_ms) >= IDLE_MS;
            match &*place {
                Place::There(_, used_at_ms) if is_idle(*used_at_ms) => *place = Place::Unknown,
                // A session keeps its stream, since its appends must stay in one writer's order.
                Place::Here(stream)
                    if is_useless(stream)
                        || is_idle(stream.used_at_ms.load(Relaxed)) && Arc::strong_count(stream) == 1 =>
                {
                    _ = stream.close().await;
                    *place = Place::Unknown;
                }
                Place::Here(stream)
                    if stream.used_at_ms.load(Relaxed) > stream.configured_at_ms.load(Relaxed) + RECONFIGURE_MS =>
                {
                    let stream = stream.clone();
                    drop(place);
                    _ = stream.reconfigure().await;
                }
                _ => {}
            }
        };
        futures_util::stream::iter(self.all()).for_each_concurrent(AT_ONCE_MAX, tend).await;
    }

    /// Lets other gateways take over at once.
    pub async fn close_all(&self) {
        let close = |slot: Slot| async move {
            if let Place::Here(stream) = std::mem::take(&mut *slot.lock().await) {
                _ = stream.close().await;
            }
        };
        futures_util::stream::iter(self.all()).for_each_concurrent(AT_ONCE_MAX, close).await;
    }
}

fn not_opened(error: btrlog::Error) -> Error {
    match error.kind() {
        ErrorKind::Unavailable | ErrorKind::Fenced => moved(error),
        ErrorKind::OverLimit => Error::new(Code::RateLimited, error),
        _ => error.into(),
    }
}
