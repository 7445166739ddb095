//! The HTTP server, from its start to its stop.

mod append;
mod connection;
mod input;
mod read;
mod relay;
mod routes;
mod state;
mod tls;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use axum::http::Uri;
use btrlog::Client;
use state::Gateway;
pub use tls::Tls;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::access::Keys;
use crate::catalog::Catalog;
use crate::metrics::Metrics;
use crate::streams::{Peers, Streams};

/// At a stop, requests that are under way get this long.
const GRACE: Duration = Duration::from_secs(5);
const TEND_INTERVAL: Duration = Duration::from_secs(1);
const HEALTH_INTERVAL: Duration = Duration::from_secs(10);
const SWEEP_INTERVAL_MIN: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Options {
    pub listen: SocketAddr,
    /// The URL at which other gateways reach this one.
    pub advertise: Option<String>,
    pub tls: Option<Tls>,
    /// Without them, whoever can connect may do anything.
    pub keys: Option<Arc<dyn Keys>>,
    pub lease: Duration,
    /// How long an append looks for its stream's writer.
    pub timeout: Duration,
}

/// A gateway that is listening, and has yet to run.
pub struct Server {
    pub address: SocketAddr,
    /// Where the other gateways reach it.
    pub url: String,
    gateway: Arc<Gateway>,
    listener: TcpListener,
    tls: tls::Configs,
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Server").field("url", &self.url).finish_non_exhaustive()
    }
}

fn check_url(url: &str, scheme: &str) -> io::Result<()> {
    let is_plain = |uri: Uri| uri.scheme_str() == Some(scheme) && uri.path_and_query().is_none_or(|it| it == "/");
    if url.len() <= 200 && url.parse().is_ok_and(is_plain) {
        return Ok(());
    }
    Err(io::Error::new(
        io::ErrorKind::InvalidInput,
        format!("it cannot advertise {url:?}: give a URL like {scheme}://HOST:PORT"),
    ))
}

impl Server {
    /// An error of kind `InvalidInput` is a mistake in the options.
    pub fn bind(client: Client, options: Options) -> io::Result<Server> {
        let Options { listen, advertise, tls, keys, lease, timeout } = options;
        let scheme = if tls.is_some() { "https" } else { "http" };
        let tls = tls::Configs::read(tls)?;
        let peers = Peers::new(tls.client.subscribe(), lease);
        let listener = TcpListener::bind(listen).map_err(|error| {
            io::Error::new(error.kind(), format!("it cannot listen on {listen}: {error}; choose another --listen"))
        })?;
        let address = listener.local_addr()?;
        let url = advertise.unwrap_or_else(|| match address.ip().is_unspecified() {
            true => format!("{scheme}://{}:{}", btrlog_io::host_name(), address.port()),
            false => format!("{scheme}://{address}"),
        });
        check_url(&url, scheme)?;
        let (metrics, slots) = (Arc::<Metrics>::default(), Default::default());
        let streams = Streams {
            client: client.clone(),
            address: url.clone(),
            lease,
            timeout,
            keys: keys.clone(),
            peers,
            metrics: metrics.clone(),
            slots,
        };
        let streams = Arc::new(streams);
        let gateway = Gateway {
            catalog: Catalog { client, streams: streams.clone() },
            streams,
            sources: Arc::default(),
            metrics,
            trusts_loopback: keys.is_none() && address.ip().to_canonical().is_loopback(),
            keys,
            budget: Semaphore::new(input::BUDGET).into(),
            stopping: CancellationToken::new(),
            illness: None.into(),
        };
        Ok(Server { address, url, gateway: Arc::new(gateway), listener, tls })
    }

    /// Calling the result, from any thread, makes [`run`](Self::run) stop.
    pub fn stopper(&self) -> impl FnOnce() + Send + use<> {
        let stopping = self.gateway.stopping.clone();
        move || stopping.cancel()
    }

    /// Serves until it is stopped. It then answers what it has appended, and gives up its streams.
    pub fn run(self) -> io::Result<()> {
        let Server { gateway, listener, tls, .. } = self;
        listener.set_nonblocking(true)?;
        // The client's own threads need cores too, and waking an idle worker delays each answer.
        let workers = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2));
        tokio::runtime::Builder::new_multi_thread()
            .worker_threads(workers)
            .thread_name("btrlog-gateway")
            .enable_all()
            .build()?
            .block_on(async {
                let (listener, tasks) = (tokio::net::TcpListener::from_std(listener)?, TaskTracker::new());
                let chores = tokio::spawn(chores(gateway.clone()));
                let config = tls.server.subscribe();
                tokio::spawn(tls.keep_current());
                connection::accept_all(&gateway, listener, config, &tasks).await;
                tasks.close();
                _ = tokio::time::timeout(GRACE, tasks.wait()).await;
                chores.abort();
                _ = tokio::time::timeout(gateway.streams.timeout, gateway.streams.close_all()).await;
                Ok(())
            })
    }
}

async fn chores(gateway: Arc<Gateway>) {
    let tend = async {
        loop {
            tokio::time::sleep(TEND_INTERVAL).await;
            gateway.streams.tend().await;
        }
    };
    let watch = async {
        loop {
            let found = tokio::time::timeout(HEALTH_INTERVAL, gateway.catalog.client.nodes()).await;
            if let Ok(Err(error)) = &found {
                tracing::warn!("{error}");
            }
            // Anybody may ask, so the cause goes only to the log.
            let illness =
                (!matches!(found, Ok(Ok(_)))).then(|| "the store cannot be read: see the gateway's log".into());
            *gateway.illness.lock().unwrap_or_else(PoisonError::into_inner) = illness;
            tokio::time::sleep(HEALTH_INTERVAL).await;
        }
    };
    let sweep = async {
        let mut pause = SWEEP_INTERVAL_MIN;
        loop {
            tokio::time::sleep(pause).await;
            let began = Instant::now();
            if let Err(error) = gateway.catalog.delete_empty().await {
                tracing::warn!("empty streams cannot be looked for: {error}");
            }
            // A pass reads every stream's settings, so it takes at most a two-hundredth of the time.
            pause = SWEEP_INTERVAL_MIN.max(began.elapsed() * 200);
        }
    };
    tokio::join!(tend, watch, sweep);
}
