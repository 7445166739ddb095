//! Of the processes that have a database open, one owns its log: it writes or follows it for all. Each has a thread,
//! the keeper, that does so or waits to step in.

mod follower;
mod link;
mod primary;
mod serving;
mod socket;
mod standby;
mod upkeep;

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use btrlog::ErrorKind;
pub use follower::catch_up;
pub use link::Link;
pub use primary::{Claim, Primary};
use rustix::event::{PollFd, PollFlags, poll};
use serving::Serving;
use standby::Replica;

use crate::error::Result;
use crate::local::LockFile;
use crate::report::report;
use crate::site::lock;

/// The log stays open for this long after the last connection, since many programs open one for each request.
pub const LINGER: Duration = Duration::from_secs(1);
const TICK_MAX: Duration = Duration::from_millis(200);

#[derive(Debug)]
enum Duty {
    Waiting,
    Primary(Serving),
    Replica(Replica),
}

/// Its fields are in the order in which they must go.
#[derive(Debug)]
pub struct Keeper {
    duty: Duty,
    owner: LockFile,
    users: LockFile,
    link: Arc<Link>,
    failed_at: Option<Instant>,
}

impl Keeper {
    /// With a `primary`, `owner` must be locked.
    pub fn new(link: Arc<Link>, owner: LockFile, users: LockFile, primary: Option<Primary>) -> Result<Keeper> {
        let mut keeper = Keeper { duty: Duty::Waiting, owner, users, link, failed_at: None };
        primary.map_or(Ok(()), |primary| keeper.serve(primary)).map(|()| keeper)
    }

    fn serve(&mut self, primary: Primary) -> Result<()> {
        self.duty = Duty::Waiting;
        let serving = Serving::start(primary)?;
        *lock(&self.link.own) = Some(serving.primary.clone());
        self.duty = Duty::Primary(serving);
        Ok(())
    }

    fn resign(&mut self) {
        let own = lock(&self.link.own).take();
        self.duty = Duty::Waiting;
        // Another thread may be in a call. The lease must be given up before a successor shares its own.
        // But one that calls `exit` from a signal's handler never returns.
        let began = Instant::now();
        let is_stuck = || began.elapsed() > LINGER && lock(&self.link.life).must_end;
        while own.as_ref().is_some_and(|primary| Arc::strong_count(primary) > 1) && !is_stuck() {
            std::thread::sleep(Duration::from_millis(1));
        }
        drop(own);
        self.owner.release();
    }

    pub fn run(mut self) {
        let site = self.link.site.clone();
        let tick = TICK_MAX.min(site.settings.lease / 8);
        loop {
            let is_resting = self.failed_at.is_some_and(|at| at.elapsed() < TICK_MAX);
            if site.shared.is_stopped.is_set() {
                self.resign();
            } else if !is_resting || matches!(self.duty, Duty::Primary(_)) {
                self.work();
            }
            if self.decide_to_end() {
                break;
            }
            self.sleep(tick);
        }
        // Whoever opens the database meanwhile should find it either in use or closed.
        let _gate = site.is_in_place().then(|| site.sidecar.lock_gate());
        self.resign();
        self.users.release();
    }

    fn work(&mut self) {
        let obstacle = self.step().err().inspect(|error| {
            report(self.link.site.path(), error);
            self.failed_at = Some(Instant::now());
            if matches!(self.duty, Duty::Waiting) {
                self.owner.release();
            }
        });
        *lock(&self.link.obstacle) = obstacle;
    }

    fn step(&mut self) -> Result<()> {
        let (link, site) = (self.link.clone(), self.link.site.clone());
        let is_wanted = || {
            let life = lock(&link.life);
            life.connections > 0 && !life.must_end
        };
        match &mut self.duty {
            Duty::Primary(serving) => serving.tick(),
            Duty::Replica(replica) => match replica.tick(is_wanted) {
                Ok(primary) => primary.map_or(Ok(()), |primary| self.serve(primary)),
                Err(error) => {
                    if !site.shared.is_replica.is_set() {
                        self.duty = Duty::Waiting;
                    }
                    Err(error)
                }
            },
            // A replica goes on following while it lingers, so that the next connection finds it up to date.
            Duty::Waiting if !(is_wanted() || site.shared.is_replica.is_set()) || !self.owner.try_exclusive()? => {
                Ok(())
            }
            Duty::Waiting if site.shared.is_replica.is_set() => {
                Replica::start(site).map(|it| self.duty = Duty::Replica(it))
            }
            Duty::Waiting if site.sidecar.existing_anchor()?.is_replica => {
                Err(site.deposed("the process that was making it the primary has died"))
            }
            Duty::Waiting => match Claim::resume(&site, is_wanted) {
                Ok((claim, catalog)) => self.serve(Primary::new(site, claim, catalog)?),
                Err(error) if error.kind == ErrorKind::Fenced => Err(site.stop(error)),
                Err(_) if !is_wanted() => {
                    self.owner.release();
                    Ok(())
                }
                Err(error) => Err(error),
            },
        }
    }

    fn decide_to_end(&self) -> bool {
        if matches!(&self.duty, Duty::Primary(serving) if serving.is_overdue) {
            return false;
        }
        let mut life = lock(&self.link.life);
        let has_lingered = life.idle_since.elapsed() >= LINGER || self.link.site.shared.is_stopped.is_set();
        life.must_end |= life.connections == 0 && has_lingered;
        life.must_end
    }

    fn sleep(&self, tick: Duration) {
        let alarm = self.link.alarm.as_fd();
        let listener = if let Duty::Primary(serving) = &self.duty { serving.listener.as_fd() } else { alarm };
        let mut events = [alarm, listener].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let _ = poll(&mut events, tick.try_into().ok().as_ref());
        let _ = rustix::io::read(alarm, &mut [0; 8]);
    }
}
