//! The threads of the process that has a primary's log.

use std::net::Shutdown;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::thread::JoinHandle;

use super::primary::Primary;
use super::socket::{self, Stream};
use crate::error::Result;
use crate::local::fork::Unshared;
use crate::report::report;
use crate::site::{lock, spawn};

/// Each takes a thread. A process has one stream, and another while it waits for a snapshot.
const GUESTS_MAX: usize = 1024;

#[derive(Debug)]
pub struct Serving {
    pub primary: Arc<Primary>,
    pub listener: Unshared<UnixListener>,
    guests: Vec<(Arc<Stream>, JoinHandle<()>)>,
    upkeep: Option<JoinHandle<()>>,
    /// As it was when that thread was started.
    pub is_overdue: bool,
}

impl Serving {
    pub fn start(primary: Primary) -> Result<Serving> {
        let listener = socket::listen(&primary.site.sidecar)?;
        Ok(Serving { primary: Arc::new(primary), listener, guests: Vec::new(), upkeep: None, is_overdue: false })
    }

    /// It never waits for long, since the lease must be shared in time.
    pub fn tick(&mut self) -> Result<()> {
        self.primary.share_lease();
        self.guests.retain(|(_, thread)| !thread.is_finished());
        while let Ok((stream, _)) = self.listener.accept() {
            if self.guests.len() < GUESTS_MAX {
                let stream = Arc::new(Stream(Unshared::new(stream)));
                let (served, primary) = (stream.clone(), self.primary.clone());
                self.guests
                    .push((stream, spawn("guest", move || _ = served.serve(|request| primary.handle(request)))?));
            }
        }
        self.upkeep.take_if(|thread| thread.is_finished());
        let site = &self.primary.site;
        let idle = self.primary.upkeep.try_lock().ok().filter(|_| self.upkeep.is_none());
        let Some((is_due, is_overdue)) = idle.map(|it| (it.is_due(site), it.is_overdue(site))) else { return Ok(()) };
        self.is_overdue = is_overdue;
        if is_due {
            let primary = self.primary.clone();
            self.upkeep = Some(spawn("upkeep", move || {
                let outcome = lock(&primary.upkeep).run(&primary).map_err(|error| primary.note(error));
                if let Some(error) = outcome.err().filter(|_| primary.check_open().is_ok()) {
                    report(primary.site.path(), &error.about("its snapshots and retention have to wait"));
                }
            })?);
        }
        Ok(())
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        self.primary.begin_closing();
        for (stream, thread) in self.guests.drain(..) {
            // An answer that is on its way still gets there.
            let _ = stream.0.shutdown(Shutdown::Read);
            let _ = thread.join();
        }
        self.upkeep.take().map(JoinHandle::join);
        let site = &self.primary.site;
        if site.check_running().is_ok() && site.is_in_place() && site.path().exists() {
            let _ = lock(&self.primary.upkeep).syncer.sync(site).map_err(|error| report(site.path(), &error));
        }
    }
}
