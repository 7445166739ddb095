//! A node's looks at a log's manifest. It joins an epoch, and drops one, on its own store's word alone: whoever asks may
//! be working on a copy of the store, or on one that has gone back.
//!
//! A log has one look under way at a time, and neither changes threads nor is forgotten meanwhile. So an answer is
//! never older than what the node has done about that log.

use std::collections::{BTreeMap, VecDeque};
use std::task::{Poll, ready};

use super::Archiver;
use crate::format::keys::LogRef;
use crate::format::manifest::{Manifest, Standing};
use crate::node::fair_share::FairShare;
use crate::node::replicas::{JoinRequest, Replicas};
use crate::rules::Rule;
use crate::runtime::{Call, Context, Handle, Machine, Operation};
use crate::wire::{Assignment, Body, Refusal};
use crate::{ErrorKind, Instant, KeyId, LogId, Lsn, Map, NodeId, Result, TaskId};

const RUNNING_MAX: usize = 64;
/// Beyond these, a request is left to be sent again.
const REQUESTS_MAX: usize = 1 << 14;
const REQUESTS_PER_LOG_MAX: usize = 8;

#[derive(Debug, Default)]
struct Lookup {
    /// Each request says whether it came before the look that is under way. Only then can that look refuse it.
    requests: Vec<(JoinRequest, bool)>,
    /// The epoch that the node holds may have been closed since the last look began.
    is_wanted: bool,
    /// No peer has told it so.
    is_alone: bool,
}

#[derive(Debug)]
pub(super) struct Lookups {
    logs: Map<LogId, Lookup>,
    /// The keys take turns, so that no tenant holds up the others. None of these queues is empty.
    queues: VecDeque<(Option<KeyId>, VecDeque<LogId>)>,
    running: BTreeMap<TaskId, (LogRef, Handle<Operation<Look>>)>,
    places: FairShare,
}

impl Lookups {
    pub fn new() -> Lookups {
        Lookups {
            logs: Default::default(),
            queues: Default::default(),
            running: Default::default(),
            places: FairShare::new(REQUESTS_MAX),
        }
    }

    pub fn has(&self, log: LogId) -> bool {
        self.logs.contains_key(&log)
    }

    fn entry(&mut self, log: LogId, key: Option<KeyId>) -> &mut Lookup {
        if !self.has(log) {
            self.enqueue(log, key);
        }
        self.logs.entry(log).or_default()
    }

    fn enqueue(&mut self, log: LogId, key: Option<KeyId>) {
        match self.queues.iter_mut().find(|(other, _)| *other == key) {
            Some((_, queue)) => queue.push_back(log),
            None => self.queues.push_back((key, [log].into())),
        }
    }

    fn dequeue(&mut self) -> Option<LogId> {
        let (key, mut queue) = self.queues.pop_front()?;
        let log = queue.pop_front();
        self.queues.extend((!queue.is_empty()).then_some((key, queue)));
        log
    }
}

#[derive(Debug)]
struct Seen {
    /// `None` if the log has been deleted.
    manifest: Option<Manifest>,
    is_store_behind: bool,
}

#[derive(Debug)]
struct Look {
    log: LogRef,
    /// The node and its count, if it may have forgotten this log. The registry is then read too.
    forgettings: Option<(NodeId, u64)>,
    calls: [Option<Call>; 2],
    is_store_behind: bool,
    manifest: Option<Option<Manifest>>,
}

impl Machine for Look {
    type Output = Seen;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Seen>> {
        if self.manifest.is_none()
            && let Poll::Ready(manifest) = cx.load_existing(&mut self.calls[0], &self.log)?
        {
            self.manifest = Some(manifest);
        }
        if let Some((node, count)) = self.forgettings {
            self.is_store_behind = ready!(cx.registry(&mut self.calls[1]))?.is_behind(node, count);
            self.forgettings = None;
        }
        let Some(manifest) = self.manifest.take() else { return Poll::Pending };
        Poll::Ready(Ok(Seen { manifest, is_store_behind: self.is_store_behind }))
    }
}

impl Archiver {
    pub fn ask_to_join(&mut self, replicas: &mut Replicas, now: Instant, request: JoinRequest) {
        let log = request.caller.stamp.log;
        let key = request.caller.route.key();
        if !self.lookups.places.has_room(key, 1) {
            return;
        }
        let requests = &mut self.lookups.entry(log, key).requests;
        if requests.len() < REQUESTS_PER_LOG_MAX && !requests.iter().any(|(other, _)| other.caller == request.caller) {
            requests.push((request, false));
            self.lookups.places.take(key, 1);
        }
        self.start_lookups(replicas, now);
    }

    /// There is word that the epoch which this node holds of `log` is no longer open.
    pub fn look_for_close(&mut self, replicas: &mut Replicas, now: Instant, log: LogId, is_alone: bool) {
        let lookup = self.lookups.entry(log, None);
        lookup.is_wanted = true;
        lookup.is_alone |= is_alone;
        self.start_lookups(replicas, now);
    }

    fn start_lookups(&mut self, replicas: &mut Replicas, now: Instant) {
        while self.lookups.running.len() < RUNNING_MAX
            && let Some(log) = self.lookups.dequeue()
        {
            let lookup = &mut self.lookups.logs[&log];
            let known = replicas.storage.logs.get(&log).map(|stored| &stored.replica.state.assignment.name);
            let Some(name) = known.or(lookup.requests.first().map(|(request, _)| &request.name)).cloned() else {
                self.lookups.logs.swap_remove(&log);
                continue;
            };
            lookup.is_wanted = false;
            lookup.requests.iter_mut().for_each(|(request, is_earlier)| *is_earlier = request.name == name);
            let forgettings = Some((replicas.id, replicas.policy.forgettings)).filter(|it| it.1 > 0 && known.is_none());
            let (log, calls) = (LogRef { name, id: log }, [None, None]);
            let look = Look { log: log.clone(), forgettings, calls, is_store_behind: false, manifest: None };
            let handle = self.client.run(now, look);
            self.lookups.running.insert(handle.id(), (log, handle));
        }
    }

    /// Returns whether `task` was a look.
    pub fn finish_lookup(&mut self, replicas: &mut Replicas, now: Instant, task: TaskId) -> bool {
        let Some(result) = self.lookups.running.get(&task).and_then(|(_, handle)| self.client.result(handle)) else {
            return false;
        };
        let (log, _) = self.lookups.running.remove(&task).expect("it has just been found");
        self.client.remove(task);
        let mut lookup = std::mem::take(&mut self.lookups.logs[&log.id]);
        self.settle_held_epoch(replicas, now, log.id, &result, lookup.is_alone);
        lookup.requests.retain(|(request, is_earlier)| {
            let is_answered = self.answer_request(replicas, now, &log, request, *is_earlier, &result);
            if is_answered {
                self.lookups.places.give_back(request.caller.route.key(), 1);
            }
            !is_answered
        });
        let is_open = replicas.storage.logs.get(&log.id).is_some_and(|stored| !stored.replica.state.closed);
        if lookup.requests.is_empty() && !(lookup.is_wanted && is_open) {
            self.lookups.logs.swap_remove(&log.id);
        } else {
            self.lookups.enqueue(log.id, lookup.requests.first().and_then(|(request, _)| request.caller.route.key()));
            self.lookups.logs[&log.id] = lookup;
        }
        self.start_lookups(replicas, now);
        true
    }

    fn settle_held_epoch(
        &mut self,
        replicas: &mut Replicas,
        now: Instant,
        log: LogId,
        result: &Result<Seen>,
        is_alone: bool,
    ) {
        let Some(state) = replicas.storage.logs.get(&log).map(|it| &it.replica.state).filter(|it| !it.closed) else {
            return;
        };
        let open = &state.assignment.open;
        let error = match result {
            Ok(Seen { manifest: None, .. }) => return replicas.close(now, log, None, is_alone),
            Ok(Seen { manifest: Some(manifest), .. }) => {
                match manifest.standing(open.epoch, open.nonce, state.commit) {
                    Standing::Open => return,
                    Standing::Closed => {
                        let end = manifest.closed_epoch(open.epoch).map(|closed| closed.ending.end);
                        return replicas.close(now, log, end, is_alone);
                    }
                    Standing::Foreign => {
                        crate::audit::outdated(format_args!("its manifest lacks epoch {}", open.epoch))
                    }
                }
            }
            Err(error) => error.clone(),
        };
        replicas.schedule.look_later(now, state, &replicas.settings, &error);
    }

    /// Returns false if it takes a later look.
    fn answer_request(
        &mut self,
        replicas: &mut Replicas,
        now: Instant,
        log: &LogRef,
        request: &JoinRequest,
        is_earlier: bool,
        result: &Result<Seen>,
    ) -> bool {
        let JoinRequest { caller, name, probe } = request;
        if *name != log.name {
            // Once the id is taken here, a log of another name cannot have it.
            return replicas.storage.logs.contains_key(&log.id);
        }
        let held = replicas.storage.logs.get(&log.id).map(|stored| &stored.replica);
        if held.is_some_and(|held| held.epoch() >= caller.stamp.epoch) {
            replicas.handle_joined(now, caller, *probe);
            return true;
        }
        let refusal = match result {
            Ok(Seen { is_store_behind: true, .. }) => Refusal::Foreign,
            Ok(Seen { manifest: None, .. }) => Refusal::Superseded,
            Ok(Seen { manifest: Some(manifest), .. }) => {
                match manifest.standing(caller.stamp.epoch, caller.nonce, Lsn(0)) {
                    // An epoch that is still held after this look is one that the manifest does not account for.
                    Standing::Open
                        if held.is_some_and(|held| !held.state.closed) && Rule::CloseNeedsOwnStore.holds() =>
                    {
                        Refusal::Foreign
                    }
                    Standing::Open => {
                        let mut open = manifest.open.clone().expect("it is open");
                        open.members.iter_mut().for_each(|member| member.zone = None);
                        replicas.join(now, caller, Assignment { name: name.clone(), open }, *probe);
                        return true;
                    }
                    Standing::Closed => Refusal::Superseded,
                    Standing::Foreign => Refusal::Foreign,
                }
            }
            Err(error) if error.kind == ErrorKind::Corrupt => Refusal::Foreign,
            // Whoever asks will ask again.
            Err(_) => return is_earlier,
        };
        if is_earlier {
            replicas.replies.send(caller, Body::Refused(refusal));
        }
        is_earlier
    }
}
