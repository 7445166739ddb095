//! Taking a node out of service. It is out once no manifest has an open epoch that names it.
//!
//! A manifest that cannot be read may name it too. The node itself then has to say that it holds no open epoch.

use std::task::{Poll, ready};
use std::time::Duration;

use super::{ListLogs, Status, failures_tolerated};
use crate::format::keys::{self, LogRef};
use crate::format::manifest::OpenEpoch;
use crate::format::name::LogName;
use crate::format::registry::Registry;
use crate::runtime::{Context, Edit, Machine, Update};
use crate::transition::{Goal, Transition};
use crate::{Error, ErrorKind, Instant, NodeId, Result};

const CLOSES_MAX: usize = 8;
/// A writer that chose its members just before the mark should have opened its epoch by then.
const SETTLING_TIME: Duration = Duration::from_millis(500);

#[derive(Debug)]
enum Step {
    Status(Status),
    /// Checks that the nodes that would be left can carry every log.
    Check(<Status as Machine>::Output, ListLogs),
    Mark(Update<Registry>),
    List(Instant, ListLogs),
    Close {
        waiting: Vec<(LogRef, OpenEpoch)>,
        running: Vec<(LogRef, Transition)>,
    },
    /// Waits for the node to empty. It has the start of the wait, and the time of the next question.
    Confirm(Instant, Instant, Status),
    Remove(Update<Registry>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Drained {
    /// How many epochs were closed.
    pub closed: usize,
    /// The logs that were passed over, since their manifests cannot be read.
    pub unreadable: Vec<LogName>,
}

/// Marks a node as draining, and closes every epoch that names it. Their writers go on without it.
#[derive(Debug)]
pub struct Drain {
    node: NodeId,
    forgets: bool,
    step: Step,
    is_up: bool,
    drained: Drained,
    has_settled: bool,
}

impl Drain {
    pub fn new(node: NodeId) -> Drain {
        Drain {
            node,
            forgets: false,
            step: Step::Status(Status::default()),
            is_up: false,
            drained: Drained::default(),
            has_settled: false,
        }
    }

    /// Drains a node, and removes it from the registry. It must be down or drained.
    pub fn and_forget(node: NodeId) -> Drain {
        Drain { forgets: true, ..Drain::new(node) }
    }
}

fn all_logs() -> ListLogs {
    ListLogs::new("").with_all_unreadable()
}

fn epochs_naming(node: NodeId, logs: <ListLogs as Machine>::Output) -> Vec<(LogRef, OpenEpoch)> {
    let epochs = logs.into_iter().filter_map(|(name, manifest)| {
        manifest.and_then(|manifest| Some((LogRef { name, id: manifest.log_id }, manifest.open?)))
    });
    epochs.filter(|(_, open)| open.members.iter().any(|member| member.id == node)).collect()
}

/// `open_logs` is the node's answer, if it gave one.
fn unconfirmed(unreadable: &[LogName], open_logs: Option<u64>) -> Error {
    let others = if unreadable.len() > 1 { format!(" and {} more", unreadable.len() - 1) } else { String::new() };
    let cause = format!("the manifest of log {:?}{others} cannot be read", unreadable[0].as_str());
    match open_logs {
        Some(count) => ErrorKind::Corrupt.because(format!(
            "{cause}, and the node still holds {count} open; all other logs have left it: mend that manifest, or stop \
             the node, keep its disk, and use `btrlog forget`"
        )),
        None => ErrorKind::Unavailable.because(format!(
            "{cause}, and the node does not answer whether it holds that log; start it, or use `btrlog forget`"
        )),
    }
}

impl Machine for Drain {
    type Output = Drained;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Drained>> {
        let node = self.node;
        let edit = |registry: Option<Registry>, change: fn(&mut Registry, usize)| {
            let mut registry = registry.unwrap_or_default();
            let before = registry.clone();
            if let Some(index) = registry.nodes.iter().position(|it| it.member.id == node) {
                change(&mut registry, index);
            }
            Ok(if registry == before { Edit::Keep(registry) } else { Edit::Write(registry) })
        };
        loop {
            self.step = match &mut self.step {
                Step::Status(status) => {
                    let nodes = ready!(status.poll(cx))?;
                    let Some((own, load)) = nodes.iter().find(|(it, _)| it.member.id == node) else {
                        return Poll::Ready(Err(
                            ErrorKind::NotFound.because("it is not registered; see `btrlog status`")
                        ));
                    };
                    if self.forgets && load.is_some() && !own.draining {
                        return Poll::Ready(Err(ErrorKind::Conflict.because("it is up; use `btrlog drain` first")));
                    }
                    let left = nodes.iter().filter(|(it, _)| it.member.id != node).cloned();
                    self.is_up = load.is_some();
                    if self.is_up { Step::Check(left.collect(), all_logs()) } else { Step::Mark(Update::default()) }
                }
                Step::Check(left, list) => {
                    let epochs = epochs_naming(node, ready!(list.poll(cx))?);
                    let would_stop =
                        |open: &OpenEpoch| failures_tolerated(left, open.members.len(), open.write_quorum).is_none();
                    if let Some((log, open)) = epochs.iter().find(|(_, open)| would_stop(open)) {
                        return Poll::Ready(Err(ErrorKind::Conflict.because(format!(
                            "log {} needs {} nodes to write, and too few would be left; start another node first",
                            log.name, open.write_quorum
                        ))));
                    }
                    Step::Mark(Update::default())
                }
                Step::Mark(update) => {
                    ready!(
                        update.poll(cx, keys::REGISTRY, |it| edit(it, |registry, index| registry.nodes[index]
                            .draining = true))
                    )?;
                    Step::List(cx.now, all_logs())
                }
                Step::List(not_before, list) => {
                    ready!(cx.sleep_until(*not_before));
                    let logs = ready!(list.poll(cx))?;
                    let unreadable = logs.iter().filter(|(_, manifest)| manifest.is_none());
                    self.drained.unreadable = unreadable.map(|(name, _)| name.clone()).collect();
                    let waiting = epochs_naming(node, logs);
                    // Forgetting a dead node takes nothing from any log: manifests keep their own lists of members.
                    let must_ask = !self.drained.unreadable.is_empty() && (self.is_up || !self.forgets);
                    if !waiting.is_empty() || !self.has_settled {
                        Step::Close { waiting, running: Vec::new() }
                    } else if must_ask {
                        Step::Confirm(cx.now, cx.now, Status::default())
                    } else if self.forgets {
                        Step::Remove(Update::default())
                    } else {
                        return Poll::Ready(Ok(self.drained.clone()));
                    }
                }
                Step::Close { waiting, running } => {
                    let mut index = 0;
                    loop {
                        for (log, open) in waiting.drain(waiting.len().saturating_sub(CLOSES_MAX - running.len())..) {
                            running.push((log.clone(), Transition::new(log, Goal::Close { epoch: open.epoch })));
                        }
                        let Some((log, transition)) = running.get_mut(index) else { break };
                        let about = |error: Error| error.within(format_args!("log {} still needs it", log.name));
                        if transition.poll(cx).map_err(about)?.is_ready() {
                            running.remove(index);
                            self.drained.closed += 1;
                        } else {
                            index += 1;
                        }
                    }
                    if !running.is_empty() {
                        return Poll::Pending;
                    }
                    self.has_settled = true;
                    Step::List(cx.now + SETTLING_TIME, all_logs())
                }
                Step::Confirm(since, not_before, status) => {
                    ready!(cx.sleep_until(*not_before));
                    let nodes = ready!(status.poll(cx))?;
                    let load = nodes.iter().find(|(it, _)| it.member.id == node).and_then(|(_, load)| *load);
                    match load.map(|load| load.open_logs) {
                        Some(0) if self.forgets => Step::Remove(Update::default()),
                        Some(0) => return Poll::Ready(Ok(self.drained.clone())),
                        // It may not have heard of a close yet.
                        _ if self.is_up && cx.sleep_for_timeout(*since).is_pending() => {
                            Step::Confirm(*since, cx.now + SETTLING_TIME, Status::default())
                        }
                        open_logs => return Poll::Ready(Err(unconfirmed(&self.drained.unreadable, open_logs))),
                    }
                }
                Step::Remove(update) => {
                    let remove = |it| edit(it, |registry, index| drop(registry.nodes.remove(index)));
                    return update.poll(cx, keys::REGISTRY, remove).map_ok(|_| self.drained.clone());
                }
            };
        }
    }
}
