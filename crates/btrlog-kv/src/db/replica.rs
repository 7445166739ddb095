//! The calls about primaries and replicas, and how far each has come.

use std::time::Duration;

use btrlog::Lsn;

use super::Db;
use crate::{Changes, Error, ErrorKind, Result};

impl Db {
    /// Waits, through any outage, until the log has no live primary, and makes this [replica](crate::Options::open_replica)
    /// the primary. Of any number that stand by, one does. Other threads may go on reading meanwhile.
    ///
    /// It returns at once if this is the primary already.
    ///
    /// ```
    /// # let directory = tempfile::tempdir().unwrap();
    /// # let (store, directory) = (directory.path().join("store"), directory.path().join("shop"));
    /// # let client = btrlog::blocking::Client::connect(store.to_str().unwrap())?;
    /// let options = btrlog_kv::Options::default().log(client.create_if_missing("shop", Default::default())?);
    /// let db = options.open_replica(directory)?; // every process does the same
    /// db.stand_by()?;
    /// db.put("stock/apples", "7")?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[doc(alias("promote", "failover"))]
    pub fn stand_by(&self) -> Result<()> {
        self.stand_by_while(|| true).map(drop)
    }

    /// Like [`stand_by`](Db::stand_by), but returns false, still a replica, once `keep_waiting` does. It is asked about
    /// every 20 ms.
    pub fn stand_by_while(&self, keep_waiting: impl FnMut() -> bool) -> Result<bool> {
        self.engine.stand_by_while(keep_waiting)
    }

    /// Whether it takes commits, which a replica, a read-only handle and one that has stopped do not. A read that begins
    /// after this was true is never stale.
    pub fn is_primary(&self) -> bool {
        self.engine.is_primary()
    }

    /// Waits until the handle has stopped, and says why: [`Fenced`](ErrorKind::Fenced) if another primary has taken
    /// over, or any other error that [needs a new opening](Error::needs_reopen).
    pub fn lost(&self) -> Error {
        self.lost_timeout(Duration::MAX).expect("there is no timeout")
    }

    /// Like [`lost`](Db::lost), but `None` after `timeout`.
    pub fn lost_timeout(&self, timeout: Duration) -> Option<Error> {
        self.engine.lost_timeout(timeout)
    }

    /// An LSN of the log that covers every commit that this handle has made or shown. Take it after a commit, and give it
    /// to a replica's [`wait_for`](Db::wait_for) to read that commit there.
    ///
    /// With [`Durability::Interval`](crate::Durability::Interval), it first makes those commits durable. Nothing else
    /// makes it wait or fail.
    #[doc(alias = "lsn")]
    pub fn position(&self) -> Result<Lsn> {
        self.engine.position()
    }

    /// Waits until reads see every commit up to `position`. It returns false if that takes longer than `timeout`.
    pub fn wait_for(&self, position: Lsn, timeout: Duration) -> Result<bool> {
        self.engine.wait_for(position, timeout)
    }

    /// [`Changes::follow`] on the database's log. A local redo log keeps no past, so there it fails as
    /// [`Invalid`](ErrorKind::Invalid).
    #[doc(alias("watch", "subscribe"))]
    pub fn changes(&self, prefix: impl AsRef<[u8]>, after: Lsn) -> Result<Changes> {
        let local =
            || ErrorKind::Invalid.because("only a database with a log has a feed of changes; this one's is local");
        Changes::follow(self.engine.options.log.as_ref().ok_or_else(local)?, prefix, after)
    }
}
