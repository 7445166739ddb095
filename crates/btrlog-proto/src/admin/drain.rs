//! Taking a node out of service. It is out once no manifest has an open epoch that names it.

use std::task::{Poll, ready};
use std::time::Duration;

use super::{ListLogs, Status, failures_tolerated};
use crate::client::{Context, Edit, Machine, Update};
use crate::format::keys::{self, LogRef};
use crate::format::manifest::OpenEpoch;
use crate::format::registry::Registry;
use crate::transition::{Goal, Transition};
use crate::{Error, ErrorKind, Instant, NodeId, Result};

const CLOSES_MAX: usize = 8;
/// A writer that chose its members just before the mark should have opened its epoch by then.
const SETTLING_TIME: Duration = Duration::from_millis(500);

#[derive(Debug)]
enum Step {
    Status(Status),
    /// With the nodes that would be left.
    Check(<Status as Machine>::Output, ListLogs),
    Mark(Update<Registry>),
    List(Instant, ListLogs),
    Close {
        waiting: Vec<(LogRef, OpenEpoch)>,
        running: Vec<(LogRef, Transition)>,
    },
    Remove(Update<Registry>),
}

/// Marks a node as draining, and closes every epoch that names it. Their writers go on without it. Returns how many
/// epochs that were.
#[derive(Debug)]
pub struct Drain {
    node: NodeId,
    forgets: bool,
    step: Step,
    closed: usize,
    has_settled: bool,
}

impl Drain {
    pub fn new(node: NodeId) -> Drain {
        Drain { node, forgets: false, step: Step::Status(Status::default()), closed: 0, has_settled: false }
    }

    /// Also removes it from the registry. It must be down or drained.
    pub fn and_forget(node: NodeId) -> Drain {
        Drain { forgets: true, ..Drain::new(node) }
    }
}

fn epochs_naming(node: NodeId, logs: <ListLogs as Machine>::Output) -> Result<Vec<(LogRef, OpenEpoch)>> {
    let mut found = Vec::new();
    for (name, manifest) in logs {
        let Some(manifest) = manifest else {
            let message = format!("log {name} may need this node, but its manifest is damaged: restore that first");
            return Err(ErrorKind::Corrupt.because(message));
        };
        let open = manifest.open.filter(|open| open.members.iter().any(|member| member.id == node));
        found.extend(open.map(|open| (LogRef { name, id: manifest.log_id }, open)));
    }
    Ok(found)
}

impl Machine for Drain {
    type Output = usize;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<usize>> {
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
                    if load.is_some() {
                        Step::Check(left.collect(), ListLogs::new(""))
                    } else {
                        Step::Mark(Update::default())
                    }
                }
                Step::Check(left, list) => {
                    let epochs = epochs_naming(node, ready!(list.poll(cx))?)?;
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
                    Step::List(cx.now, ListLogs::new(""))
                }
                Step::List(not_before, list) => {
                    ready!(cx.sleep_until(*not_before));
                    let waiting = epochs_naming(node, ready!(list.poll(cx))?)?;
                    match (waiting.is_empty() && self.has_settled, self.forgets) {
                        (false, _) => Step::Close { waiting, running: Vec::new() },
                        (true, true) => Step::Remove(Update::default()),
                        (true, false) => return Poll::Ready(Ok(self.closed)),
                    }
                }
                Step::Close { waiting, running } => {
                    let mut index = 0;
                    loop {
                        for (log, open) in waiting.drain(waiting.len().saturating_sub(CLOSES_MAX - running.len())..) {
                            running.push((log.clone(), Transition::new(log, Goal::Retire { epoch: open.epoch })));
                        }
                        let Some((log, transition)) = running.get_mut(index) else { break };
                        let about =
                            |error: Error| error.kind.because(format!("log {} still needs it: {error}", log.name));
                        if transition.poll(cx).map_err(about)?.is_ready() {
                            running.remove(index);
                            self.closed += 1;
                        } else {
                            index += 1;
                        }
                    }
                    if !running.is_empty() {
                        return Poll::Pending;
                    }
                    self.has_settled = true;
                    Step::List(cx.now + SETTLING_TIME, ListLogs::new(""))
                }
                Step::Remove(update) => {
                    let remove = |it| edit(it, |registry, index| drop(registry.nodes.remove(index)));
                    return update.poll(cx, keys::REGISTRY, remove).map_ok(|_| self.closed);
                }
            };
        }
    }
}
