//! The databases that this process has open, each shared by its connections.

mod first;
mod open;

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Once, Weak};
use std::thread::JoinHandle;
use std::time::Instant;

use btrlog::blocking::Client;

use crate::error::{Error, Result};
use crate::local::fork::{at_exit, generation};
use crate::owner::Link;
use crate::settings::{Access, Settings};
use crate::site::{Site, lock, spawn};

struct Running {
    link: Weak<Link>,
    keeper: JoinHandle<()>,
}

/// Opening a database locks its slot, and no other's.
type Slot = Arc<Mutex<Option<Running>>>;

struct Registry {
    slots: BTreeMap<PathBuf, Slot>,
    clients: Vec<(Access, Weak<Client>)>,
}

/// One for each generation of forks, since a parent's may have been locked at the fork.
static REGISTRIES: [Mutex<Registry>; 32] =
    [const { Mutex::new(Registry { slots: BTreeMap::new(), clients: Vec::new() }) }; _];

fn registry() -> Result<&'static Mutex<Registry>> {
    REGISTRIES.get(generation() as usize).ok_or_else(|| Error::invalid("this process is 32 forks deep: call exec"))
}

/// All databases with the same access share a socket and a thread.
fn client(access: &Access) -> Result<Arc<Client>> {
    let clients = &mut lock(registry()?).clients;
    clients.retain(|(_, client)| client.strong_count() > 0);
    if let Some(client) = clients.iter().find(|it| it.0 == *access).and_then(|it| it.1.upgrade()) {
        return Ok(client);
    }
    let client = Arc::new(Client::connect_with(&access.store, access.client_options())?);
    clients.push((access.clone(), Arc::downgrade(&client)));
    Ok(client)
}

impl Running {
    fn ask_to_end(&self) {
        if let Some(link) = self.link.upgrade() {
            lock(&link.life).must_end = true;
            link.wake_keeper();
        }
    }

    /// `None` if it has to be opened afresh.
    fn enter(&self, settings: &Settings) -> Result<Option<Arc<Link>>> {
        let Some(link) = self.link.upgrade() else { return Ok(None) };
        let mut life = lock(&link.life);
        if life.connections > 0 {
            open::admit(&link.site, settings)?;
        } else if life.must_end || !may_revive(&link.site, settings) {
            return Ok(None);
        }
        life.connections += 1;
        drop(life);
        Ok(Some(link))
    }
}

/// While it lingered, anything may have been done to its files. Opening it afresh examines them.
fn may_revive(site: &Site, settings: &Settings) -> bool {
    let is_as_left = || {
        let (shared, stamp) = (&site.shared, site.open_file().and_then(|file| site.stamp(&file)).ok());
        let mark = shared.progress().mark;
        let is_wal_in_use = mark.frames > 0 && site.beside("-wal").exists();
        (stamp == Some(mark.stamp) || is_wal_in_use || shared.is_replica.is_set())
            && shared.committing_since.load(SeqCst) != 1
    };
    *settings == site.settings && open::admit(site, settings).is_ok() && is_as_left()
}

/// Gives up the leases of a process that exits with connections open, or just after closing them.
extern "C" fn end_all() {
    let Ok(registry) = registry() else { return };
    let slots: Vec<_> = lock(registry).slots.values().cloned().collect();
    let running: Vec<_> = slots.iter().filter_map(|slot| slot.try_lock().ok()?.take()).collect();
    running.iter().for_each(Running::ask_to_end);
    running.into_iter().for_each(|it| _ = it.keeper.join());
}

/// One connection's use of a database.
#[derive(Debug)]
pub struct Database {
    link: ManuallyDrop<Option<Arc<Link>>>,
    generation: u64,
}

impl Database {
    pub fn open(path: &Path, settings: &Settings, may_create: bool) -> Result<Database> {
        static AT_EXIT: Once = Once::new();
        AT_EXIT.call_once(|| at_exit(end_all));
        let slot = lock(registry()?).slots.entry(path.into()).or_default().clone();
        let mut slot = lock(&slot);
        let link = match slot.as_ref().map_or(Ok(None), |running| running.enter(settings))? {
            Some(link) => link,
            None => {
                let client = client(&settings.access)?;
                if let Some(running) = slot.take() {
                    running.ask_to_end();
                    let _ = running.keeper.join();
                }
                forget_ended()?;
                let (link, keeper) = open::open(&client, path, settings, may_create)?;
                let keeper = spawn("keeper", move || (keeper.run(), client).0)?;
                *slot = Some(Running { link: Arc::downgrade(&link), keeper });
                link
            }
        };
        Ok(Database { link: ManuallyDrop::new(Some(link)), generation: generation() })
    }

    #[inline]
    pub fn check_not_inherited(&self) -> Result<()> {
        match self.generation == generation() {
            true => Ok(()),
            false => Err(Error::invalid("this connection was opened before a fork: open a new one in the child")),
        }
    }
}

fn forget_ended() -> Result<()> {
    let has_ended = |slot: &Slot| slot.try_lock().is_ok_and(|it| it.as_ref().is_none_or(|it| it.keeper.is_finished()));
    lock(registry()?).slots.retain(|_, slot| Arc::strong_count(slot) > 1 || !has_ended(slot));
    Ok(())
}

impl Deref for Database {
    type Target = Link;

    #[inline]
    fn deref(&self) -> &Link {
        self.link.as_ref().expect("only a drop takes it")
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        if let Some(link) = self.link.take_if(|_| self.generation == generation()) {
            let mut life = lock(&link.life);
            life.connections -= 1;
            life.idle_since = Instant::now();
            if life.connections == 0 && link.site.shared.is_stopped.is_set() {
                link.wake_keeper();
            }
        }
    }
}
