//! A loopback server that speaks enough S3, GCS and Azure for btrlog, with simulated latency and faults that can be
//! switched on. **Internal: this crate has no stable API.**
//!
//! It keeps objects in memory, accepts any bucket name and checks no signature.
//!
//! ```
//! use btrlog_mock::{Latency, MockStore, Quirks};
//!
//! let mock = MockStore::start(Latency::None);
//! mock.set(Quirks { ignores_if_match: true, ..Quirks::default() });
//! // Open `btrlog_mock::URL` with `mock.variables()` as the environment.
//! assert!(mock.keys().is_empty());
//! ```

mod bucket;
mod dialect;
mod http;
mod latency;
mod quirks;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use bucket::Bucket;
pub use bucket::Statistics;
pub use dialect::Dialect;
pub use http::{Call, Reply, Server};
pub use latency::Latency;
pub use quirks::{Burst, LargeFlaw, Mishap, Quirks};

pub const URL: &str = Dialect::S3.url();

/// Stops when it is dropped.
#[derive(Debug)]
pub struct MockStore {
    server: Server,
    bucket: Arc<Bucket>,
}

impl MockStore {
    /// Starts a store on a free port. Panics if there is none.
    pub fn start(latency: Latency) -> MockStore {
        MockStore::listen(([127, 0, 0, 1], 0).into(), latency, 0).expect("a loopback port is free")
    }

    /// Starts a store with these quirks and no latency, on a free port.
    pub fn with(quirks: Quirks) -> MockStore {
        let mock = MockStore::start(Latency::None);
        mock.set(quirks);
        mock
    }

    /// `seed` fixes the series of latencies.
    pub fn listen(address: SocketAddr, latency: Latency, seed: u64) -> io::Result<MockStore> {
        let bucket = Arc::new(Bucket::new(latency, seed));
        let served = Arc::clone(&bucket);
        let handler = move |call: &Call| Dialect::of(call).translate(call, |call| served.answer(call));
        Ok(MockStore { server: Server::start(address, handler)?, bucket })
    }

    pub fn endpoint(&self) -> String {
        self.server.endpoint()
    }

    /// The environment that points a client here, with dummy keys. Its requests do not time out on a busy machine.
    pub fn variables(&self) -> [(String, String); 9] {
        let endpoint = &*self.endpoint();
        [
            ("AWS_ENDPOINT_URL", endpoint),
            ("AWS_ACCESS_KEY_ID", "dummy"),
            ("AWS_SECRET_ACCESS_KEY", "dummy"),
            ("GOOGLE_BASE_URL", endpoint),
            ("GOOGLE_BEARER_TOKEN", "dummy"),
            ("AZURE_STORAGE_ENDPOINT", endpoint),
            ("AZURE_STORAGE_ACCOUNT_NAME", "dummy"),
            ("AZURE_STORAGE_ACCOUNT_KEY", "dummykey"),
            ("BTRLOG_REQUEST_TIMEOUT", "15"),
        ]
        .map(|(name, value)| (name.into(), value.into()))
    }

    /// Applies to the requests that arrive from now on.
    pub fn set(&self, quirks: Quirks) {
        self.bucket.lock().quirks = quirks;
    }

    /// Returns all keys in order, each with its bucket's name and a slash in front.
    pub fn keys(&self) -> Vec<String> {
        self.bucket.lock().objects.keys().cloned().collect()
    }

    pub fn statistics(&self) -> Statistics {
        self.bucket.lock().statistics
    }

    /// How many connections it has accepted.
    pub fn connections(&self) -> u64 {
        self.server.connections()
    }
}
