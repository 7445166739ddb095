//! The thread that keeps the workers' policy current: it follows the secret's file and the registry.
//!
//! The registry is also kept in the node's directory, with every revocation that the node has seen. So neither a
//! restart while the store is down, nor a registry that is put back, lets a revoked key in again.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use btrlog_proto::admin::Register;
use btrlog_proto::format::document::Document;
use btrlog_proto::format::keys;
use btrlog_proto::format::registry::{Registration, Registry};
use btrlog_proto::node::{Identity, Policy};
use btrlog_proto::runtime::LoadRegistry;
use btrlog_proto::secure::{KEY_FILE_SIZE_MAX, KeyFile, Secrets};
use btrlog_proto::store::{Outcome, Request, Response, Version};
use btrlog_store::{Store, new_rng};
use tracing::{debug, error, info, warn};

use crate::directory::Directory;
use crate::mail::Delivery;
use crate::store_health::StoreHealth;
use crate::{Control, ErrorKind, Result, failed};

/// How often the secret's file is read.
const TICK: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_millis(500);
/// An operator's command says at once that the registry has changed. This is for a node that missed it.
const POLL_INTERVAL: Duration = Duration::from_secs(10);
const POLL_INTERVAL_MIN: Duration = Duration::from_millis(20);
const STORE_PATIENCE: Duration = Duration::from_secs(2);

pub(crate) fn read_secrets(path: &Path) -> Result<Secrets> {
    let file = KeyFile::from_read("secret", path, btrlog_io::read_private(path, KEY_FILE_SIZE_MAX));
    file.and_then(|file| file.into_secrets(path)).map_err(|error| ErrorKind::Invalid.because(error.message))
}

#[derive(Debug)]
enum Event {
    Refresh,
    RaiseCount,
    /// The registry has been read, by a request that was sent at that time.
    Loaded(Instant, Outcome),
}

/// How others reach the policy keeper.
#[derive(Debug)]
pub(crate) struct PolicyHandle {
    events: mpsc::SyncSender<Event>,
    policy: Mutex<Arc<Policy>>,
    /// A worker is about to forget logs.
    wants_count_raised: AtomicBool,
}

#[derive(Debug)]
pub(crate) struct Inbox(mpsc::Receiver<Event>);

impl PolicyHandle {
    pub fn open() -> (PolicyHandle, Inbox) {
        let (events, inbox) = mpsc::sync_channel(2);
        (PolicyHandle { events, policy: Mutex::default(), wants_count_raised: AtomicBool::new(false) }, Inbox(inbox))
    }

    /// Never waits. A wish that is dropped is repeated by whoever has it.
    pub fn refresh(&self) {
        let _ = self.events.try_send(Event::Refresh);
    }

    /// Never waits either.
    pub fn ask_to_raise_count(&self) {
        if !self.wants_count_raised.swap(true, Ordering::SeqCst) {
            let _ = self.events.try_send(Event::RaiseCount);
        }
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policy.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

pub(crate) struct PolicyKeeper {
    pub control: Control,
    pub store: Store,
    pub health: Arc<StoreHealth>,
    pub directory: Weak<Directory>,
    pub identity: Identity,
    /// The disk has been held against the registry, and has counted this start.
    pub is_counted: bool,
    pub entry: Registration,
    pub secrets: Option<(PathBuf, Secrets)>,
    /// The last that was read. One of another store is never taken.
    pub registry: Registry,
}

/// What the thread remembers between turns.
struct Routine {
    version: Option<Version>,
    is_loading: bool,
    load_at: Instant,
    loaded_at: Instant,
    /// When the last answer came.
    answered_at: Instant,
    file_error: Option<String>,
    /// The last attempt to raise the count has failed, so the next waits until then.
    raise_at: Instant,
}

impl PolicyKeeper {
    /// Sets the first policy, which the workers must wait for, and starts the thread.
    pub fn start(self, inbox: Inbox) -> Result<()> {
        self.save()?;
        self.publish();
        let run = move || self.run(&inbox);
        thread::Builder::new().name("btrlog-policy".into()).spawn(run).map(drop).map_err(failed("no thread"))
    }

    fn run(mut self, Inbox(events): &Inbox) {
        let now = Instant::now();
        let load_at = if self.is_registered() { now + POLL_INTERVAL } else { now };
        let mut routine = Routine {
            version: None,
            is_loading: false,
            load_at,
            loaded_at: now,
            answered_at: now,
            file_error: None,
            raise_at: now,
        };
        while !self.control.is_stopping() {
            // One that hangs must not hide that the store is back.
            let load_at = if routine.is_loading { routine.loaded_at + STORE_PATIENCE } else { routine.load_at };
            let time_left = load_at.saturating_duration_since(Instant::now());
            if time_left.is_zero() {
                self.load(&mut routine);
                continue;
            }
            match events.recv_timeout(time_left.min(TICK)) {
                Ok(Event::Refresh) => routine.load_at = routine.load_at.min(routine.loaded_at + POLL_INTERVAL_MIN),
                Ok(Event::Loaded(asked_at, outcome)) => {
                    routine.is_loading = false;
                    if !self.handle_loaded(&mut routine, asked_at, outcome) {
                        routine.load_at = routine.load_at.min(Instant::now() + RETRY_DELAY);
                    }
                }
                Ok(Event::RaiseCount) | Err(_) => {}
            }
            if Instant::now() >= routine.raise_at
                && self.control.0.policy_handle.wants_count_raised.swap(false, Ordering::SeqCst)
                && !self.raise_count()
            {
                routine.raise_at = Instant::now() + STORE_PATIENCE;
            }
            self.reread_secrets(&mut routine);
        }
    }

    fn is_registered(&self) -> bool {
        self.control.is_store_confirmed()
    }

    fn load(&self, routine: &mut Routine) {
        routine.is_loading = true;
        routine.loaded_at = Instant::now();
        routine.load_at = routine.loaded_at + POLL_INTERVAL;
        let key = keys::REGISTRY.into();
        let events = self.control.0.policy_handle.events.clone();
        let request = match routine.version.clone() {
            Some(known) => Request::Reload { key, known },
            None => Request::Load { key },
        };
        let asked_at = routine.loaded_at;
        self.health.submit(request, move |outcome| _ = events.send(Event::Loaded(asked_at, outcome)));
    }

    /// Returns false if it should be tried again soon.
    fn handle_loaded(&mut self, routine: &mut Routine, asked_at: Instant, outcome: Outcome) -> bool {
        let Ok(response) = outcome else { return false };
        let id = self.entry.member.id;
        let mut is_current = self.is_registered();
        if let Response::Document { body, version } = response {
            let decoded = Registry::decode("the registry", &body);
            // An older one counts only if it cannot have been overtaken. Then the store has been restored.
            if asked_at < routine.answered_at && decoded.as_ref().is_ok_and(|it| it.revision < self.registry.revision) {
                return false;
            }
            routine.version = Some(version);
            match decoded {
                // The last one is kept until the entry is back, since only that shows the loss.
                Ok(registry)
                    if registry.store_id == self.registry.store_id && registry.has_lost(id, &self.registry) =>
                {
                    is_current = false
                }
                Ok(registry) if registry.store_id == self.registry.store_id => {
                    is_current &= self.is_current_in(&registry);
                    self.take(registry);
                }
                Ok(_) => warn!(node_id = %id, "the registry is another store's; keeping the last keys and limits"),
                Err(error) => warn!(node_id = %id, %error, "keeping the last keys and limits"),
            }
        }
        let has_secrets = self.registry.node(id).is_none_or(|registered| registered.secrets == self.entry.secrets);
        let is_done = (is_current && has_secrets) || self.register();
        if !is_done {
            // So that the next answer is looked at in full again.
            routine.version = None;
        }
        routine.answered_at = Instant::now();
        is_done
    }

    /// Whether a registry has all that this node has put there or seen there. One that was put back may not.
    fn is_current_in(&self, registry: &Registry) -> bool {
        let mut merged = registry.clone();
        merged.keep_revoked(&self.registry.revoked, &self.entry.secrets);
        let own = registry.node(self.entry.member.id);
        merged.revoked == registry.revoked && own.is_none_or(|own| own.starts >= self.entry.starts)
    }

    fn registration(&self) -> Register {
        Register::new(self.entry.clone(), Some(self.registry.store_id), None).keeping(self.registry.clone())
    }

    fn write_identity(&self, identity: &Identity) -> Result<()> {
        let directory = self.directory.upgrade().ok_or(ErrorKind::Other.because("the node has stopped"))?;
        directory.write_identity(identity)
    }

    /// Counts the start of a node that began to serve without the store.
    fn count_start(&mut self) -> Result<()> {
        let registry = self.store.run(LoadRegistry::default(), STORE_PATIENCE)?;
        let mut identity = self.identity.clone();
        if registry.store_id == self.registry.store_id && identity.is_from_snapshot(&registry) {
            identity.renew(&mut new_rng()?);
            self.write_identity(&identity)?;
            return Err(ErrorKind::Conflict
                .because("its disk is from a snapshot, so it has taken a new identity; start it again"));
        }
        identity.starts += 1;
        self.write_identity(&identity)?;
        self.entry.starts = identity.starts;
        self.identity = identity;
        self.is_counted = true;
        Ok(())
    }

    /// Raises the count in the registry, then on the disk, and only then for the workers. Returns whether it has risen.
    fn raise_count(&mut self) -> bool {
        if !self.is_registered() {
            return false;
        }
        let mut identity = self.identity.clone();
        let raised = self.store.run(self.registration().again().forgetting(), STORE_PATIENCE).and_then(|registry| {
            identity.follow(&registry);
            self.write_identity(&identity).map(|()| registry)
        });
        let has_risen = raised.is_ok() && identity.forgettings > self.identity.forgettings;
        match raised {
            Ok(registry) => {
                self.entry.forgettings = identity.forgettings;
                self.identity = identity;
                self.take(registry);
                self.publish();
            }
            Err(error) => debug!(node_id = %self.entry.member.id, %error, "closed logs cannot be forgotten yet"),
        }
        has_risen
    }

    /// Registers again, after a start without the store, with other secrets, or in a registry that has gone back.
    fn register(&mut self) -> bool {
        let counted = if self.is_counted { Ok(()) } else { self.count_start() };
        let register = self.registration();
        let register = if self.is_registered() { register.again() } else { register };
        match counted.and_then(|()| self.store.run(register, STORE_PATIENCE)) {
            Ok(registry) => {
                self.control.0.is_store_confirmed.store(true, Ordering::SeqCst);
                self.take(registry);
                self.publish();
                return true;
            }
            // It would not have started if the store had been up.
            Err(error)
                if !self.is_registered() && matches!(error.kind, ErrorKind::Conflict | ErrorKind::Unauthorized) =>
            {
                self.control.fail(error)
            }
            Err(error) => debug!(node_id = %self.entry.member.id, %error, "its entry in the registry is not current"),
        }
        false
    }

    fn take(&mut self, mut registry: Registry) {
        if self.is_registered() && self.identity.is_from_snapshot(&registry) {
            let message = "another node has been started on a copy of its directory; give each node an empty one";
            return self.control.fail(ErrorKind::Conflict.because(message));
        }
        registry.keep_revoked(&self.registry.revoked, &self.entry.secrets);
        if registry == self.registry {
            return;
        }
        let earlier = std::mem::replace(&mut self.registry, registry);
        let node_id = self.entry.member.id;
        let Registry { revoked, limits, .. } = &self.registry;
        if (&earlier.revoked, &earlier.limits) != (revoked, limits) {
            info!(%node_id, revoked = revoked.len(), tenants = limits.len(), "revocations or limits have changed");
        }
        if let Err(error) = self.save() {
            warn!(%node_id, %error, "a restart while the store is down would go back to older revocations");
        }
        self.publish();
    }

    fn save(&self) -> Result<()> {
        self.directory.upgrade().map_or(Ok(()), |directory| directory.write_policy(&self.registry))
    }

    fn reread_secrets(&mut self, routine: &mut Routine) {
        // A pipe can be read only once.
        let Some((path, secrets)) = self.secrets.as_mut().filter(|(path, _)| path.is_file()) else { return };
        let node_id = self.entry.member.id;
        match read_secrets(path) {
            Ok(fresh) if fresh != *secrets => {
                self.entry.secrets = fresh.fingerprints();
                *secrets = fresh;
                info!(%node_id, fingerprints = ?self.entry.secrets, "the secrets have changed");
                routine.file_error = None;
                routine.load_at = Instant::now();
                self.publish();
            }
            Ok(_) => routine.file_error = None,
            Err(error) if routine.file_error.as_ref() == Some(&error.message) => {}
            Err(error) => {
                warn!(%node_id, %error, "keeping the secrets that were last read");
                routine.file_error = Some(error.message);
            }
        }
    }

    fn publish(&self) {
        let policy_handle = &self.control.0.policy_handle;
        let secrets = self.secrets.as_ref().map(|(_, secrets)| secrets.clone());
        if secrets.is_some() && self.entry.secrets.iter().all(|secret| self.registry.revoked.contains(secret)) {
            error!(node_id = %self.entry.member.id, "all its secrets are revoked, so it serves nobody; add the current one to --secret");
        }
        let id = self.entry.member.id;
        let forgettings = self.identity.forgettings;
        let earlier = policy_handle.policy();
        if self.registry.is_behind(id, forgettings) && !earlier.registry.is_behind(id, forgettings) {
            error!(node_id = %id, "the store is older than one that this node has seen, so it joins no new log; run `btrlog repair`");
        }
        let policy = earlier.succeed(secrets, &self.registry);
        let policy = Arc::new(if self.is_registered() { policy.checked(forgettings) } else { policy });
        *policy_handle.policy.lock().unwrap_or_else(PoisonError::into_inner) = policy;
        for worker in &self.control.0.workers {
            worker.post(Delivery::Policy);
            worker.waker.wake();
        }
    }
}
