//! Temporary credentials, which are replaced in the background long before they run out.
//!
//! `object_store` would fetch them within a request, and fail that request while the ones in hand are still good.

mod grant;
mod source;

use std::fmt;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant, SystemTime};

use object_store::CredentialProvider;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::errors::Redactor;
use super::timeouts::grow;
use crate::{Failure, FailureKind};
pub(super) use grant::Grant;
pub(super) use source::{Flow, Secret, Source};

/// Metadata services have the next credentials ready by this long before the end.
const REFRESH_LEAD: Duration = Duration::from_secs(300);
/// A request needs time to arrive.
const EXPIRY_MARGIN: Duration = Duration::from_secs(10);
const INTERVAL_MIN: Duration = Duration::from_secs(1);
/// After a failure, the least pause before the next fetch. It doubles, up to [`INTERVAL_MIN`].
const PAUSE_FIRST: Duration = Duration::from_millis(50);
const RETRY_INTERVAL_MAX: Duration = Duration::from_secs(30);
/// How many fetches in a row may meet a refusal that is worth retrying before it counts as final.
const RETRIES_MAX: u32 = 3;
/// If the store rejects a replacement within this time, the credentials' age was not the problem.
const REPLACEMENT_INTERVAL_MIN: Duration = Duration::from_secs(30);

pub(super) struct CredentialCache {
    source: Source,
    state: watch::Sender<State>,
    started: Once,
}

/// Tells one set of credentials from the next.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Serial(u64);

#[derive(Default)]
struct State {
    /// The credentials and the end of their use, by the wall clock, which goes on while the machine sleeps.
    held: Option<(Grant, SystemTime)>,
    serial: Serial,
    is_rejected: bool,
    /// When rejected credentials were last replaced.
    replaced_at: Option<Instant>,
    /// A request waits for the next fetch to end.
    is_awaited: bool,
    fetches: u64,
    /// Why the last fetch failed, if it did.
    failure: Option<Failure>,
}

impl State {
    fn time_left(&self) -> Option<Duration> {
        self.held.as_ref().filter(|_| !self.is_rejected)?.1.duration_since(SystemTime::now()).ok()
    }

    fn record(&mut self, outcome: Result<Grant, Failure>) {
        self.fetches += 1;
        self.is_awaited = false;
        self.failure = outcome.as_ref().err().cloned();
        let Ok(grant) = outcome else { return };
        let until = SystemTime::now() + grant.lifetime - EXPIRY_MARGIN.min(grant.lifetime / 10);
        self.held = Some((grant, until));
        self.serial = Serial(self.fetches);
        if std::mem::take(&mut self.is_rejected) {
            self.replaced_at = Some(Instant::now());
        }
    }
}

impl CredentialCache {
    /// Fetches nothing before the first [`CredentialCache::ready`].
    pub fn new(source: Source) -> Arc<CredentialCache> {
        Arc::new(CredentialCache { source, state: watch::Sender::default(), started: Once::new() })
    }

    /// Waits for one fetch, unless good credentials are in hand. `limit` is the time for the first fetch of all.
    pub async fn ready(self: &Arc<Self>, limit: Duration) -> Result<Serial, Failure> {
        let (mut serial, mut fetches) = (None, 0);
        self.state.send_if_modified(|state| {
            serial = state.time_left().map(|_| state.serial);
            fetches = state.fetches;
            serial.is_none() && !std::mem::replace(&mut state.is_awaited, true)
        });
        if let Some(serial) = serial {
            return Ok(serial);
        }
        self.started.call_once(|| drop(tokio::spawn(Arc::clone(self).keep_fresh(limit))));
        let mut changes = self.state.subscribe();
        let state = changes.wait_for(|state| state.fetches > fetches).await.expect("the sender is in `self`");
        state.failure.clone().map_or(Ok(state.serial), Err)
    }

    /// The store has rejected these credentials. Returns whether the next attempt will have others.
    pub fn replace(&self, serial: Serial) -> bool {
        let mut will_differ = true;
        self.state.send_modify(|state| {
            if state.serial == serial {
                will_differ = state.replaced_at.is_none_or(|at| at.elapsed() > REPLACEMENT_INTERVAL_MIN);
                state.is_rejected |= will_differ;
            }
        });
        will_differ
    }

    pub fn add_secrets_to(&self, redactor: &mut Redactor) {
        if let Some((grant, _)) = &self.state.borrow().held {
            redactor.hide(&grant.token);
            redactor.hide(&grant.secret_key);
        }
    }

    /// Hands the credentials to `object_store`, which asks after [`CredentialCache::ready`] and so never waits.
    pub fn provider<C>(self: &Arc<Self>, shape: fn(&Grant) -> C) -> Arc<dyn CredentialProvider<Credential = C>>
    where
        C: Send + Sync + 'static,
    {
        Arc::new(Provider { cache: Arc::clone(self), shape })
    }

    /// This task ends only with the store's runtime.
    async fn keep_fresh(self: Arc<Self>, first_limit: Duration) {
        let mut changes = self.state.subscribe();
        let mut limit = first_limit;
        let mut failures = 0_u32;
        loop {
            let outcome = self.source.fetch(limit).await.map_err(|error| {
                let will_retry = error.is_worth_retrying && failures < RETRIES_MAX;
                Failure { kind: if will_retry { FailureKind::Transient } else { error.failure.kind }, ..error.failure }
            });
            let (pause, interval) = match &outcome {
                Ok(grant) => {
                    limit = first_limit;
                    failures = 0;
                    (Duration::ZERO, refresh_interval(grant.lifetime))
                }
                Err(failure) => {
                    let factor = 1 << failures.min(8);
                    let left = self.state.borrow().time_left();
                    limit = grow(limit);
                    failures = failures.saturating_add(1);
                    if let Some(left) = left {
                        tracing::warn!("the store's credentials run out in {} s: {failure}", left.as_secs());
                    }
                    ((PAUSE_FIRST * factor).min(INTERVAL_MIN), (INTERVAL_MIN * factor).min(RETRY_INTERVAL_MAX))
                }
            };
            self.state.send_modify(|state| state.record(outcome));
            sleep(pause).await;
            // With nothing in hand to keep fresh, only a request is a reason to ask again.
            let is_idle = self.state.borrow().time_left().is_none();
            let awaited = async { drop(changes.wait_for(|state| state.is_awaited).await) };
            if is_idle { awaited.await } else { timeout(interval, awaited).await.unwrap_or_default() }
        }
    }
}

/// Refreshing at half the lifetime leaves the other half for an outage of the service.
fn refresh_interval(lifetime: Duration) -> Duration {
    let latest = lifetime.checked_sub(REFRESH_LEAD).unwrap_or(lifetime);
    (lifetime / 2).min(latest).max(INTERVAL_MIN)
}

struct Provider<C> {
    cache: Arc<CredentialCache>,
    shape: fn(&Grant) -> C,
}

impl<C> fmt::Debug for Provider<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Provider").finish_non_exhaustive()
    }
}

#[async_trait::async_trait]
impl<C: Send + Sync> CredentialProvider for Provider<C> {
    type Credential = C;

    async fn get_credential(&self) -> object_store::Result<Arc<C>> {
        let state = self.cache.state.borrow();
        Ok(Arc::new((self.shape)(&state.held.as_ref().expect("each request waits for credentials first").0)))
    }
}
