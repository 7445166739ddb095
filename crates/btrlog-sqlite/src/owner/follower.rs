//! Keeping a replica's file up to date.
//!
//! Commits are written to the file itself, under SQLite's exclusive lock. That works alike for every journal mode and
//! page size, but a reader that never finishes holds the replica back.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use btrlog::blocking::Canceller;
use btrlog::{ErrorKind, Lsn};

use crate::error::Result;
use crate::history::Commits;
use crate::image::{Overlay, State};
use crate::recovery::{self, Heading};
use crate::report::report;
use crate::site::{Exclusive, Site, lock, spawn};
use crate::sqlite::File;

const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// Applies `commits` until they end.
fn apply(site: &Site, file: &File, mut commits: Commits, goes_on: &impl Fn() -> bool) -> Result<()> {
    loop {
        let from = commits.position;
        let Some(first) = commits.next_within(Duration::MAX)? else { return Ok(()) };
        let mut overlay = Overlay::new(file, from.state.size, site.directory());
        let mut next = Some(first);
        while let Some(commit) = next {
            commit.apply(&mut overlay)?;
            next = if overlay.is_full() { None } else { commits.next_fetched()? };
        }
        let position = commits.position;
        if overlay.change(from.state, position.state.size).outcome()? != position.state {
            return Err(site.stop(site.diverged()));
        }
        let lock = Exclusive::take(file, goes_on)?;
        recovery::check_untouched(site, file, &site.shared.progress())?;
        recovery::reserve(site, file, position.state.size)?;
        recovery::rewrite(site, &lock, Heading::Replica, |file| overlay.flush(file, file.size()?).map(|()| position))?;
    }
}

/// Repairs what a crash has left, and then applies what `read` gives. If the log has gone on too far, it starts again
/// from a snapshot.
fn advance(site: &Site, read: impl Fn() -> Commits, goes_on: impl Fn() -> bool) -> Result<()> {
    let file = site.open_file()?;
    if site.shared.is_rewriting.is_set() {
        let lock = Exclusive::take(&file, &goes_on)?;
        match recovery::replay(site, &file, State::default(), None, true) {
            Err(error) if matches!(error.kind, ErrorKind::Trimmed | ErrorKind::Corrupt) => {
                recovery::reload(site, &lock)
            }
            replayed => replayed?.install(site, &lock, Heading::Replica),
        }?;
    }
    match apply(site, &file, read(), &goes_on) {
        Err(error) if error.kind == ErrorKind::Trimmed => {
            let lock = Exclusive::take(&file, &goes_on)?;
            recovery::check_untouched(site, &file, &site.shared.progress())?;
            recovery::reload(site, &lock)?;
            drop(lock);
            apply(site, &file, read(), &goes_on)
        }
        outcome => outcome,
    }
}

/// Up to `last`, or else to all that has been acknowledged.
pub fn catch_up(site: &Site, last: Option<Lsn>, goes_on: impl Fn() -> bool) -> Result<()> {
    advance(site, || site.history.commits(site.shared.progress().position, last, site.directory()), goes_on)
}

#[derive(Debug, Default)]
struct Brake {
    is_on: AtomicBool,
    scan: Mutex<Option<Canceller>>,
}

/// A thread that follows the log until this is dropped.
#[derive(Debug)]
pub struct Follower {
    brake: Arc<Brake>,
    thread: Option<JoinHandle<()>>,
}

impl Follower {
    pub fn start(site: Arc<Site>) -> Result<Follower> {
        let brake = Arc::<Brake>::default();
        Ok(Follower { brake: brake.clone(), thread: Some(spawn("follower", move || follow(&site, &brake))?) })
    }
}

fn follow(site: &Site, brake: &Brake) {
    let goes_on = || !brake.is_on.load(SeqCst) && !site.shared.is_stopped.is_set();
    let read = || {
        let commits = site.history.follow(site.shared.progress().position, site.directory());
        *lock(&brake.scan) = Some(commits.canceller());
        if !goes_on() {
            commits.canceller().cancel();
        }
        commits
    };
    while goes_on() {
        match advance(site, read, goes_on).err().filter(|_| goes_on()) {
            Some(error) if error.may_pass() => {
                report(site.path(), &error.about("the replica is falling behind"));
                std::thread::park_timeout(RETRY_INTERVAL);
            }
            // Its readers must not go on for ever with old data.
            Some(error) => _ = site.stop(error.about("the replica has stopped")),
            None => {}
        }
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.brake.is_on.store(true, SeqCst);
        lock(&self.brake.scan).iter().for_each(Canceller::cancel);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}
