//! What a copied or restored store needs done to its registry. Its logs are seen to by [`Repair`](super::Repair).

use std::task::{Poll, ready};
use std::time::Duration;

use super::Status;
use crate::epoch::RollCall;
use crate::format::document::Document;
use crate::format::keys;
use crate::format::manifest::Member;
use crate::format::registry::Registry;
use crate::runtime::{Call, Context, Edit, Machine, Update};
use crate::store::{Request, Response};
use crate::{ErrorKind, Instant, NodeId, Nonce, Result};

/// How long a node has to read the registry and say what it has found.
const NODE_PATIENCE: Duration = Duration::from_secs(3);

/// Has the nodes read their registries, and waits until they have this one's revision or later.
fn announce(cx: &mut Context<'_>, registry: &Registry) -> (RollCall, Instant) {
    cx.contacts.follow(cx.now, registry);
    let roll_call = RollCall::new(registry.nodes.iter().map(|node| node.member.clone()));
    (roll_call.awaiting_mark(registry.mark), cx.now + NODE_PATIENCE)
}

/// Makes a copy of a store a store of its own: it gets a new identity, and knows no nodes. Returns those that it knew.
///
/// It first writes a mark, and asks the nodes for the mark that they see. One that sees this one serves this very store.
#[derive(Debug, Default)]
pub struct Detach {
    update: Update<Registry>,
    asking: Option<(RollCall, Instant)>,
    former: Option<Vec<Member>>,
    is_forced: bool,
}

impl Detach {
    /// Unless `is_forced`, it takes a node's word that this is a copy.
    pub fn new(is_forced: bool) -> Detach {
        Detach { is_forced, ..Detach::default() }
    }
}

impl Machine for Detach {
    type Output = Vec<Member>;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Vec<Member>>> {
        let fresh = Nonce(cx.rng.word());
        if self.asking.is_none() {
            let mark = |registry: Option<Registry>| match registry {
                Some(registry) if !registry.nodes.is_empty() => Ok(Edit::Write(Registry { mark: fresh, ..registry })),
                other => Ok(Edit::Keep(other.unwrap_or_default())),
            };
            let registry = ready!(self.update.poll(cx, keys::REGISTRY, mark))?;
            self.asking = Some(announce(cx, &registry));
        }
        if let Some((roll_call, deadline)) = self.asking.as_mut().filter(|_| self.former.is_none()) {
            let is_complete = roll_call.poll(cx);
            if let Some((member, _)) = roll_call.answers().find(|(_, load)| load.is_some()) {
                return Poll::Ready(Err(ErrorKind::Conflict.because(format!(
                    "this is no copy: the node at {} serves this very store; check the store's URL",
                    member.address
                ))));
            }
            if !is_complete {
                ready!(cx.sleep_until(*deadline));
            }
            roll_call
                .check_all_heard(cx)
                .map_err(|error| error.within("only its nodes can say that this is a copy"))?;
            if !is_complete && !roll_call.has_other_mark && !self.is_forced {
                return Poll::Ready(Err(ErrorKind::Unavailable.because(
        "none of its nodes answers, so this may be the original: check the store's URL, and add --force if it is a copy",
    )));
            }
            self.former = Some(roll_call.answers().map(|(member, _)| member.clone()).collect());
        }
        let detach = |registry: Option<Registry>| {
            Ok(Edit::Write(Registry { store_id: fresh, nodes: Vec::new(), ..registry.unwrap_or_default() }))
        };
        ready!(self.update.poll(cx, keys::REGISTRY, detach))?;
        Poll::Ready(Ok(self.former.take().unwrap_or_default()))
    }
}

#[derive(Debug)]
enum Step {
    Ask(Status),
    Raise(Vec<(NodeId, u64)>, Update<Registry>),
    Tell(usize, RollCall, Instant),
}

/// Lets the nodes join epochs again that have found the store to be older than they have seen it. Returns how many they
/// were. Every log must have been repaired before, or a node may vote on an epoch that it has forgotten.
#[derive(Debug)]
pub struct Readmit {
    /// Those that were asked about every log.
    nodes: Vec<NodeId>,
    step: Step,
}

impl Readmit {
    pub fn new(nodes: Vec<NodeId>) -> Readmit {
        Readmit { nodes, step: Step::Ask(Status::default()) }
    }
}

impl Machine for Readmit {
    type Output = usize;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<usize>> {
        loop {
            self.step = match &mut self.step {
                Step::Ask(status) => {
                    let nodes =
                        ready!(status.poll(cx))?.into_iter().filter(|(it, _)| self.nodes.contains(&it.member.id));
                    let counts = nodes.filter_map(|(it, load)| {
                        Some((it.member.id, load?.forgettings)).filter(|own| own.1 > it.forgettings)
                    });
                    match counts.collect::<Vec<_>>() {
                        counts if counts.is_empty() => return Poll::Ready(Ok(0)),
                        counts => Step::Raise(counts, Update::default()),
                    }
                }
                Step::Raise(counts, update) => {
                    let mark = Nonce(cx.rng.word());
                    let raise = |registry: Option<Registry>| {
                        let mut registry = registry.unwrap_or_default();
                        for node in &mut registry.nodes {
                            let own = counts.iter().filter(|(id, _)| *id == node.member.id).map(|(_, count)| *count);
                            node.forgettings = own.fold(node.forgettings, u64::max);
                        }
                        Ok(Edit::Write(Registry { mark, ..registry }))
                    };
                    let registry = ready!(update.poll(cx, keys::REGISTRY, raise))?;
                    let (roll_call, deadline) = announce(cx, &registry);
                    Step::Tell(counts.len(), roll_call, deadline)
                }
                Step::Tell(count, roll_call, deadline) => {
                    if !roll_call.poll(cx) {
                        ready!(cx.sleep_until(*deadline));
                    }
                    return Poll::Ready(Ok(*count));
                }
            };
        }
    }
}

/// Puts a copy of the registry in the place of one that is missing or damaged.
#[derive(Debug)]
pub struct RestoreRegistry {
    registry: Registry,
    load: Option<Call>,
    swap: Option<Call>,
}

impl RestoreRegistry {
    pub fn new(registry: Registry) -> RestoreRegistry {
        RestoreRegistry { registry, load: None, swap: None }
    }
}

impl Machine for RestoreRegistry {
    /// False if the store has a sound one already, which stays.
    type Output = bool;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool>> {
        loop {
            if let Some(swap) = &mut self.swap {
                if ready!(cx.poll_swap(swap))? {
                    return Poll::Ready(Ok(true));
                }
                self.swap = None;
            }
            let expected = match ready!(cx.store(&mut self.load, || Request::Load { key: keys::REGISTRY.into() }))? {
                Response::Document { body, version } => match Registry::decode(keys::REGISTRY, &body) {
                    Ok(found) if found.store_id == self.registry.store_id => return Poll::Ready(Ok(false)),
                    Ok(found) if !found.nodes.is_empty() => {
                        let message = "that is the registry of another store than this one; check the store's URL";
                        return Poll::Ready(Err(ErrorKind::Conflict.because(message)));
                    }
                    Err(error) if error.kind != ErrorKind::Corrupt => return Poll::Ready(Err(error)),
                    _ => Some(version),
                },
                _ => None,
            };
            self.swap = Some(cx.swap(keys::REGISTRY.into(), expected, &mut self.registry)?);
        }
    }
}
