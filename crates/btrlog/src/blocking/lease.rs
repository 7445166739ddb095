//! Leases and standbys, for threads.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::{Log, Writer};
use crate::driver::park_on;
use crate::{Error, Result, WriterOptions};

const ASK_INTERVAL: Duration = Duration::from_millis(20);

/// A takeover that is not done by then is given up in the background.
const WITHDRAWAL_PATIENCE: Duration = Duration::from_secs(5);

impl Log {
    /// See [`crate::Log::open_with`].
    pub fn open_with(&self, options: &WriterOptions) -> Result<Writer> {
        self.0.connection.serve(self.0.open_with(options)).map(Writer)
    }

    /// See [`crate::Log::take_over_with`].
    pub fn take_over_with(&self, options: &WriterOptions) -> Result<Writer> {
        self.0.connection.serve(self.0.take_over_with(options)).map(Writer)
    }

    /// See [`crate::Log::stand_by`].
    pub fn stand_by(&self, options: &WriterOptions) -> Result<Writer> {
        park_on(pin!(self.0.stand_by(options)), Duration::MAX).expect("there is no deadline").map(Writer)
    }

    /// Like [`stand_by`](Self::stand_by), but gives up with `None` once `goes_on` returns false. It is asked every 20 ms.
    /// If it has just become the writer then, it closes the log again first, so the process can exit at once.
    pub fn stand_by_while(&self, options: &WriterOptions, mut goes_on: impl FnMut() -> bool) -> Result<Option<Writer>> {
        let is_wanted = AtomicBool::new(true);
        let mut standby = pin!(self.0.stand_by_while(options, &is_wanted));
        while goes_on() {
            if let Some(writer) = park_on(standby.as_mut(), ASK_INTERVAL) {
                return writer.map(Writer).map(Some);
            }
        }
        is_wanted.store(false, Relaxed);
        if let Some(Ok(writer)) = park_on(standby, WITHDRAWAL_PATIENCE) {
            Writer(writer).close()?;
        }
        Ok(None)
    }
}

impl Writer {
    /// See [`crate::Writer::has_lease`].
    #[inline]
    pub fn has_lease(&self) -> bool {
        self.0.has_lease()
    }

    /// See [`crate::Writer::lease_left`].
    pub fn lease_left(&self) -> Duration {
        self.0.lease_left()
    }

    /// See [`crate::Writer::lost`].
    pub fn lost(&self) -> Error {
        self.lost_timeout(Duration::MAX).expect("there is no deadline")
    }

    /// Like [`lost`](Self::lost), but returns `None` if it is still the writer after `timeout`, for all that it knows.
    pub fn lost_timeout(&self, timeout: Duration) -> Option<Error> {
        park_on(pin!(self.0.lost()), timeout)
    }
}
