//! A process's way to the log, whichever process has it.

use std::io::ErrorKind::{PermissionDenied, TimedOut, WouldBlock};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use btrlog::{ErrorKind, Lsn};
use rustix::event::{EventfdFlags, eventfd};

use super::primary::Primary;
use super::socket::{Answer, Request, Stream};
use crate::error::{Error, Result};
use crate::history::{Position, encode};
use crate::image::{Change, Image};
use crate::site::{Pause, Site, lock};

#[derive(Debug)]
pub struct Life {
    pub connections: usize,
    pub idle_since: Instant,
    /// The process is exiting, or the database is to be opened afresh.
    pub must_end: bool,
}

#[derive(Debug)]
pub struct Link {
    pub site: Arc<Site>,
    pub life: Mutex<Life>,
    /// If this process has the log.
    pub(super) own: Mutex<Option<Arc<Primary>>>,
    /// Why it has failed to get the log.
    pub(super) obstacle: Mutex<Option<Error>>,
    /// It wakes the keeper.
    pub(super) alarm: OwnedFd,
    idle_stream: Mutex<Option<Stream>>,
}

impl Link {
    pub fn new(site: Arc<Site>) -> Result<Link> {
        let alarm = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let alarm = alarm.map_err(|error| Error::io("make an event", error.into()))?;
        let life = Mutex::new(Life { connections: 1, idle_since: Instant::now(), must_end: false });
        Ok(Link { site, life, own: None.into(), obstacle: None.into(), alarm, idle_stream: None.into() })
    }

    pub fn wake_keeper(&self) {
        let _ = rustix::io::write(&self.alarm, &1u64.to_ne_bytes());
    }

    fn try_call(&self, request: Request<'_>) -> Answer {
        self.site.check_running()?;
        let own = lock(&self.own).clone();
        if let Some(primary) = own {
            return primary.handle(request);
        }
        let idle = lock(&self.idle_stream).take();
        let stream = idle.map_or_else(|| Stream::connect(&self.site.sidecar), Ok);
        // The owner's own timeout should come first, since its error says more.
        let timeout = self.site.settings.access.timeout + Duration::from_secs(1);
        match stream.and_then(|stream| Ok((stream.ask(request, timeout)?, stream))) {
            Ok((answer, stream)) => {
                *lock(&self.idle_stream) = Some(stream);
                answer
            }
            Err(error) if matches!(error.kind(), TimedOut | WouldBlock) => Err(self.unanswered()),
            Err(error) if error.kind() == PermissionDenied => Err(Error::file("use", self.site.directory())(error)),
            Err(_) => Ok(None),
        }
    }

    fn unanswered(&self) -> Error {
        let silent = "the process that has it does not answer: check whether that one is stopped";
        lock(&self.obstacle).clone().unwrap_or_else(|| self.site.history.refuse(ErrorKind::Unavailable, silent))
    }

    /// Waits for an owner, which may turn out to be this process.
    fn call(&self, request: Request<'_>) -> Result<Lsn> {
        let (pause, settings) = (Pause::new(), &self.site.settings);
        loop {
            if let Some(lsn) = self.try_call(request)? {
                return Ok(lsn);
            }
            if pause.began.elapsed() > settings.access.timeout + 2 * settings.lease || lock(&self.life).must_end {
                return Err(self.unanswered());
            }
            self.wake_keeper();
            pause.sleep();
        }
    }

    /// The log's end, which no earlier commit will move. It needs SQLite's lock for writing.
    pub fn settle(&self) -> Result<Lsn> {
        self.site.shared.next_attempt();
        self.call(Request::Settle)
    }

    pub fn confirm(&self) -> Result<()> {
        self.call(Request::Confirm).map(drop)
    }

    pub fn snapshot(&self) -> Result<Lsn> {
        self.call(Request::Snapshot)
    }

    /// Returns once `change` is durable. After an error it may yet be in the log.
    pub fn commit(
        &self,
        change: &Change<'_, impl Image, impl Image, impl Iterator<Item = u64> + Clone>,
        from: Position,
        is_wal: bool,
    ) -> Result<Position> {
        let mut is_in_doubt = false;
        // The application must not take such a COMMIT for one that has certainly not happened.
        self.try_commit(change, from, is_wal, &mut is_in_doubt).map_err(|error| match is_in_doubt {
            true => error.about("the commit has failed, but may yet take effect"),
            false => error.about("the commit has failed"),
        })
    }

    fn try_commit(
        &self,
        change: &Change<'_, impl Image, impl Image, impl Iterator<Item = u64> + Clone>,
        from: Position,
        is_wal: bool,
        is_in_doubt: &mut bool,
    ) -> Result<Position> {
        loop {
            let attempt = self.site.shared.next_attempt();
            let append = |record: &[u8], is_last| {
                *is_in_doubt = is_last;
                self.try_call(Request::Append { attempt, record, is_last })
            };
            if let Some(position) = encode(change, from, is_wal, append)? {
                return Ok(position);
            }
            // The owner has gone. Only the log knows how far it came.
            let mut commits = self.site.history.commits(from, Some(self.settle()?), self.site.directory());
            if let Some(commit) = commits.next_within(Duration::MAX)? {
                return Ok(commit.position);
            }
        }
    }
}
