//! Reading and swapping manifests and the registry.

use std::task::{Poll, ready};
use std::time::Duration;

use super::{Call, Context, Machine};
use crate::format::document::{Document, Revised};
use crate::format::keys::{self, LogRef};
use crate::format::manifest::Manifest;
use crate::format::registry::Registry;
use crate::rules::Rule;
use crate::store::{Request, Response, Version};
use crate::{Error, ErrorKind, Result};

const REGISTRY_AGE_MAX: Duration = Duration::from_millis(400);

/// A document, and the version that a swap of it must name.
#[derive(Clone, Debug)]
pub struct Versioned<D> {
    pub document: D,
    pub version: Version,
}

impl Context<'_> {
    pub(crate) fn load<D: Document>(
        &mut self,
        slot: &mut Option<Call>,
        key: &str,
    ) -> Poll<Result<Option<Versioned<D>>>> {
        self.reload(slot, key, None).map_ok(Option::flatten)
    }

    /// Like [`load`](Self::load), but `None` if the document is still at version `known`.
    pub(crate) fn reload<D: Document>(
        &mut self,
        slot: &mut Option<Call>,
        key: &str,
        known: Option<&Version>,
    ) -> Poll<Result<Option<Option<Versioned<D>>>>> {
        let request = || match known {
            Some(known) => Request::Reload { key: key.into(), known: known.clone() },
            None => Request::Load { key: key.into() },
        };
        Poll::Ready(Ok(match ready!(self.store(slot, request))? {
            Response::Document { body, version } => {
                let mut document = D::decode(&format!("{key} in the store"), &body)?;
                document.bind(key)?;
                Some(Some(Versioned { document, version }))
            }
            Response::Missing => Some(None),
            Response::Unchanged if known.is_some() => None,
            other => return Poll::Ready(Err(other.unexpected())),
        }))
    }

    /// Starts a swap, and gives `document` its new revision.
    pub(crate) fn swap<D: Revised>(
        &mut self,
        key: String,
        expected: Option<Version>,
        document: &mut D,
    ) -> Result<Call> {
        // No document is consistent with the highest revision.
        *document.revision_mut() = document.revision_mut().saturating_add(1);
        document.bind(&key)?;
        // Its fields come from the store and from nodes, so this need not be a bug of ours.
        if !document.is_consistent() {
            return Err(ErrorKind::Corrupt.because(format!(
                "{key} in the store was not changed, because its fields would contradict each other: \
                 check that nobody has edited it or rolled it back"
            )));
        }
        Ok(self.issue(Request::Swap { key, expected, body: document.encode() }))
    }

    /// False means "read it again": an earlier attempt of the same swap may have been the one that landed.
    pub(crate) fn poll_swap(&mut self, call: &mut Call) -> Poll<Result<bool>> {
        Poll::Ready(match ready!(self.poll_call(call))? {
            Response::Swapped(_) => Ok(true),
            Response::Conflict => Ok(call.backoff.tries() > 0 && !Rule::ConflictIsNotSuccess.holds()),
            other => Err(other.unexpected()),
        })
    }

    /// The manifest of `log`, which must not have been deleted.
    pub(crate) fn manifest(&mut self, slot: &mut Option<Call>, log: &LogRef) -> Poll<Result<Manifest>> {
        let loaded = ready!(self.load::<Manifest>(slot, &keys::manifest(&log.name)))?;
        Poll::Ready(log.check(loaded.map(|loaded| loaded.document)))
    }

    /// The manifest of `log`, or `None` if the store *says* that it was deleted. A manifest that has vanished, or a
    /// namesake that does not know of `log`, says no such thing, and gives nobody leave to drop records.
    pub(crate) fn load_existing(&mut self, slot: &mut Option<Call>, log: &LogRef) -> Poll<Result<Option<Manifest>>> {
        let loaded = ready!(self.load::<Manifest>(slot, &keys::manifest(&log.name)))?;
        Poll::Ready(log.check_existing(loaded).map(|loaded| loaded.map(|loaded| loaded.document)))
    }

    /// The registry, which is empty until a node or a log has been added. Contacts follow its addresses.
    pub(crate) fn registry(&mut self, slot: &mut Option<Call>) -> Poll<Result<Registry>> {
        let registry = ready!(self.load::<Registry>(slot, keys::REGISTRY))?.map(|it| it.document).unwrap_or_default();
        self.contacts.follow(self.now, &registry);
        self.calls.registry = Some((self.now, registry.clone()));
        Poll::Ready(Ok(registry))
    }

    /// The registry as of a moment ago if it is at hand, and otherwise without waiting for another task's request.
    pub(crate) fn any_recent_registry(&mut self, slot: &mut Option<Call>) -> Poll<Result<Registry>> {
        match &self.calls.registry {
            Some((at, registry)) if slot.is_none() && self.now.since(*at) < REGISTRY_AGE_MAX => {
                Poll::Ready(Ok(registry.clone()))
            }
            _ => self.registry(slot),
        }
    }

    /// The registry as of a moment ago, so that thousands of stalled writers share one request.
    pub(crate) fn recent_registry(&mut self, slot: &mut Option<Call>) -> Poll<Result<Registry>> {
        if slot.is_none() {
            if let Some((_, registry)) =
                self.calls.registry.as_ref().filter(|(at, _)| self.now.since(*at) < REGISTRY_AGE_MAX)
            {
                return Poll::Ready(Ok(registry.clone()));
            }
            if self.now < self.calls.registry_awaited_until {
                self.wake_at(self.now + REGISTRY_AGE_MAX / 8);
                return Poll::Pending;
            }
            self.calls.registry_awaited_until = self.now + REGISTRY_AGE_MAX;
        }
        self.registry(slot)
    }
}

impl LogRef {
    /// See [`Context::load_existing`].
    pub(crate) fn check_existing(&self, loaded: Option<Versioned<Manifest>>) -> Result<Option<Versioned<Manifest>>> {
        match loaded {
            Some(loaded) if loaded.document.log_id == self.id => Ok(Some(loaded).filter(|it| !it.document.deleted)),
            Some(loaded) if loaded.document.predecessors.contains(&self.id) => Ok(None),
            _ => Err(vanished()),
        }
    }

    /// `manifest`, if it is this log's and not a tombstone or a later namesake's.
    pub(crate) fn check(&self, manifest: Option<Manifest>) -> Result<Manifest> {
        match manifest {
            Some(manifest) if manifest.log_id == self.id && !manifest.deleted => Ok(manifest),
            Some(manifest) if manifest.log_id == self.id || manifest.predecessors.contains(&self.id) => Err(deleted()),
            _ => Err(vanished()),
        }
    }
}

pub(crate) fn deleted() -> Error {
    ErrorKind::NotFound.because("it has been deleted; create it again to start afresh")
}

fn vanished() -> Error {
    ErrorKind::Corrupt
        .because("its manifest has vanished from the store, or was put back to another log's: run `btrlog repair`")
}

#[derive(Debug, Default)]
pub struct LoadRegistry(Option<Call>);

impl Machine for LoadRegistry {
    type Output = Registry;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Registry>> {
        cx.registry(&mut self.0)
    }
}
