//! Keeping an eye on the server's settings. A connection that streams takes no command, so this makes its own.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::Duration;

use super::advice::Review;
use crate::server::Server;
use crate::{Error, Result, Source};

/// This differs from the bridge's name, which would make the connection count as the synchronous standby.
const APPLICATION: &str = "btrlog settings";
const PERIOD: Duration = Duration::from_secs(2);

/// The thread ends when this is dropped.
pub struct SettingsWatch {
    reviews: Receiver<Result<Review>>,
    _keep_alive: SyncSender<()>,
}

impl SettingsWatch {
    pub fn start(source: &Arc<Source>, server: &Server, bridge: &str) -> Result<SettingsWatch> {
        let (sender, reviews) = mpsc::sync_channel(1);
        let (_keep_alive, dropped) = mpsc::sync_channel(0);
        let source = source.clone();
        let host = server.host.clone();
        let bridge = bridge.to_owned();
        // Each review connects anew. A connection that stayed open would keep a WAL sender from backups and standbys,
        // and look like a stuck standby.
        let review = move || Review::of(&mut Server::connect_to(&source, &host, APPLICATION, "")?, &bridge);
        let work = move || {
            while dropped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) && sender.send(review()).is_ok() {}
        };
        std::thread::Builder::new().name("pg-watch".into()).spawn(work).map_err(Error::no_thread)?;
        Ok(SettingsWatch { reviews, _keep_alive })
    }

    pub fn news(&self) -> Option<Result<Review>> {
        self.reviews.try_recv().ok()
    }
}
