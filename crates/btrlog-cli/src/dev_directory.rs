//! Where `dev` keeps its nodes, and the locks by which other commands see it. Locks cannot go stale after a crash.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use btrlog::ErrorKind;
use btrlog_io::{as_owner_of, create_private_directory};
use btrlog_store::Store;

use crate::failure::{Failure, Result, failed};
use crate::options::STORE_DEFAULT;
use crate::output;

pub const NODES_MAX: u8 = 32;
const RUNNING: &str = "running.lock";
const STARTING: &str = "starting.lock";
/// How long a `dev` that was launched just before us may take to show.
const SHOW_TIMEOUT: Duration = Duration::from_millis(300);
const START_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Debug)]
pub struct DevDirectory {
    /// It is normalised, so that it means the same from any working directory.
    pub store_url: String,
    pub path: PathBuf,
    is_in_store: bool,
}

/// The two locks of a `dev`. It drops each when that stops being true.
#[derive(Debug)]
pub struct Claim {
    pub running: File,
    pub starting: File,
}

impl DevDirectory {
    pub fn of(store: &str) -> Result<DevDirectory> {
        let store_url = Store::open(store).map_err(btrlog_proto::Error::from)?.url().to_owned();
        let is_in_store = Path::new(&store_url).is_absolute();
        let path = match is_in_store {
            true => Path::new(&store_url).join("nodes"),
            false => {
                Path::new(STORE_DEFAULT).join(format!("nodes/{:08x}", crc_fast::crc32_iscsi(store_url.as_bytes())))
            }
        };
        Ok(DevDirectory { store_url, path, is_in_store })
    }

    pub fn claim(&self) -> Result<Claim> {
        let unusable = failed(format!("{} cannot be used", self.path.display()));
        // Beside a bucket, this makes the default store's directory, which a later command may put records in.
        let store = if self.is_in_store { &self.store_url } else { STORE_DEFAULT };
        [Path::new(store), &self.path].into_iter().try_for_each(create_private_directory).map_err(&unusable)?;
        let about = fs::metadata(&self.path).map_err(&unusable)?;
        let create = |name| as_owner_of(&about, || File::create(self.path.join(name))).map_err(&unusable);
        let running = create(RUNNING)?;
        running.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Failure::new(
                ErrorKind::Conflict,
                format!("another `btrlog dev` is running on {}; use that one, or give another --store", self.store_url),
            ),
            TryLockError::Error(error) => unusable(error),
        })?;
        let starting = create(STARTING)?;
        starting.lock().map_err(&unusable)?;
        Ok(Claim { running, starting })
    }

    /// Moves the nodes' directories out of the way, so that the next `dev` starts new nodes. Returns where they went.
    pub fn set_nodes_aside(&self) -> Result<Option<PathBuf>> {
        let node = |number: u8| self.path.join(number.to_string());
        let numbers: Vec<u8> = (1..=NODES_MAX).filter(|number| node(*number).exists()).collect();
        if numbers.is_empty() {
            return Ok(None);
        }
        let _claim = self.claim()?;
        let mut names = (1..).map(|number| self.path.join(format!("detached-{number}")));
        let aside = names.find(|path| !path.exists()).expect("the numbers do not end");
        let moved = create_private_directory(&aside).and_then(|()| {
            numbers.into_iter().try_for_each(|number| fs::rename(node(number), aside.join(number.to_string())))
        });
        moved.map_err(failed(format!("the nodes in {} cannot be moved", self.path.display())))?;
        Ok(Some(aside))
    }

    /// Lets `btrlog dev & btrlog create …` work when typed back to back.
    pub fn await_start(&self) {
        let is_starting = || {
            let lock = File::open(self.path.join(STARTING));
            lock.is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
        };
        if self.is_in_store {
            wait_while(SHOW_TIMEOUT, || !is_starting());
            wait_while(START_TIMEOUT, is_starting);
            if is_starting() {
                output::warn("`btrlog dev` is still starting its nodes; wait for it to say that they are ready");
            }
        }
    }
}

fn wait_while(timeout: Duration, condition: impl Fn() -> bool) {
    let began = Instant::now();
    while condition() && began.elapsed() < timeout {
        std::thread::sleep(Duration::from_millis(10));
    }
}
