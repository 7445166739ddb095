//! Taking a datagram of requests apart. Each frame is handled here, or passed to the thread that has its log.

use std::net::SocketAddr;

use super::Worker;
use crate::format::record::Stamp;
use crate::node::gate::Arrival;
use crate::node::replies::{Caller, Route};
use crate::node::siblings::Forwarded;
use crate::secure::Rights;
use crate::wire::{Assignment, Body, Datagram, Envelope, Fetch, Frame, Header, Notice, Refusal, Versions};
use crate::{Instant, LogId, Nonce, SessionId};

impl Worker {
    pub fn handle_datagram(&mut self, now: Instant, from: SocketAddr, bytes: &[u8]) {
        self.replicas.now = now;
        self.siblings.note_activity(now);
        let mut plain = std::mem::take(&mut self.plain);
        let arrival = match Envelope::parse(bytes) {
            Some(envelope) => self.gate.open(&mut self.replicas, from, envelope, &mut plain),
            None => Ok(Arrival::Junk),
        };
        let is_sound = match arrival {
            // Any other port is meant for a thread that had this one before.
            Ok(Arrival::Requests(_, datagram))
                if ![0, self.siblings.thread_place.port].contains(&datagram.header.reply_to) =>
            {
                true
            }
            Ok(Arrival::Requests(session, datagram)) => {
                self.handle_requests(now, Route::new(from, &datagram.header, session), datagram, 0)
            }
            Ok(Arrival::Reply(envelope)) => {
                let is_sound = self.archiver.client.handle_envelope(now, envelope);
                self.collect_jobs(now);
                is_sound
            }
            Ok(Arrival::Hello) => true,
            Ok(Arrival::Junk) => false,
            Err(reason) => {
                let replies = &mut self.replicas.replies;
                if let Some(notice) = Notice::about(bytes, reason, Versions::OURS).filter(|_| !replies.is_full()) {
                    replies.ready().push(from, &notice.encode());
                }
                false
            }
        };
        self.plain = plain;
        self.replicas.counters.junk_datagrams += u64::from(!is_sound);
    }

    /// `hops` counts the threads that have passed these frames on. Returns false for junk.
    pub(super) fn handle_requests(
        &mut self,
        now: Instant,
        route: Route,
        mut datagram: Datagram<'_>,
        hops: usize,
    ) -> bool {
        let header = datagram.header;
        let mut caller = Caller { route, task: 0, stamp: Stamp::default(), nonce: Nonce(0) };
        let mut forwarded = Forwarded::default();
        let mut rest = datagram.rest();
        let mut is_first = true;
        // The thread that gets the last frame gives the receipt, so that the sender keeps to that thread's pace.
        let mut last_owner = None;
        while !self.replicas.replies.is_full() {
            let frame = datagram.next();
            let Some(Ok(Frame { task, stamp, ref body })) = frame else {
                if frame.is_some() {
                    return false;
                }
                break;
            };
            caller.task = task;
            caller.stamp = stamp;
            caller.nonce = body.nonce().unwrap_or_default();
            let is_relay = is_first && header.node == self.replicas.id && matches!(body, Body::Relay { .. });
            // Only the thread that has a log knows where its other members are.
            let log = if is_relay { first_log(datagram) } else { stamp.log };
            last_owner = self.other_owner(log);
            match (body, last_owner) {
                (_, Some(owner)) if is_relay => {
                    forwarded.add(owner, rest);
                    break;
                }
                (_, Some(owner)) => forwarded.add(owner, &rest[..rest.len() - datagram.rest().len()]),
                (Body::Origin(address), _) if is_first && caller.route.session.is_none() => {
                    caller.route.address = *address
                }
                (&Body::Voucher { session, key }, _) if is_first && caller.route.has_rights(Rights::Node) => {
                    // From here on, the frames have the writer's rights and not the peer's.
                    let Some((address, session)) = self.gate.listener.vouched_for(now, session, key) else {
                        return true;
                    };
                    caller.route = Route::new(address, &header, Some(session));
                }
                (&Body::Relay { to, number, port, session }, _)
                    if is_relay && caller.route.has_rights(Rights::Write) =>
                {
                    let header = Header { node: to, number, reply_to: port, ..header };
                    self.relay(now, &caller.route, session, header, datagram.rest())
                }
                // No refusal, which would make the log's own clients give up although the other members may do.
                (body, _) if self.replicas.is_misnamed(stamp.log, body) => self.replicas.counters.junk_datagrams += 1,
                (body, _) if !self.replicas.permits(&caller, body) => {
                    self.replicas.counters.denied_requests += 1;
                    if header.node == self.replicas.id {
                        self.replicas.replies.send(&caller, Body::Refused(Refusal::Denied));
                    }
                }
                (Body::Probe(_, fetch) | Body::Read { fetch, .. }, _) if header.node != self.replicas.id => {
                    self.replicas.serve(header.node, &caller, *fetch, false);
                }
                _ if header.node != self.replicas.id => {}
                (body, _) => {
                    if !self.handle_request(now, &caller, body) {
                        return false;
                    }
                }
            }
            rest = datagram.rest();
            is_first = false;
        }
        if self.replicas.replies.is_full() {
            return true;
        }
        if !forwarded.is_empty() {
            self.siblings.pass_on(forwarded, &caller.route, header, last_owner, hops);
        }
        if header.node != self.replicas.id {
            // After a restart, a thread's port may be another node's. That says nothing about the one that had it.
            if hops == 0 && header.reply_to == 0 {
                self.replicas.replies.pack(&caller.route, header.node).begin();
            }
        } else if header.number > 0 && last_owner.is_none() {
            self.replicas.replies.owe_receipt(&caller.route, header.number);
        }
        true
    }

    /// The thread to ask about `log`, unless it is this one.
    fn other_owner(&self, log: LogId) -> Option<usize> {
        self.siblings
            .next_hop(log)
            .filter(|_| log != LogId::default() && !self.replicas.storage.logs.contains_key(&log))
    }

    fn handle_request(&mut self, now: Instant, caller: &Caller, body: &Body<'_>) -> bool {
        // That id is for frames about no log, which any thread takes.
        let is_bare = matches!(body, Body::Ping | Body::Beat { .. } | Body::Refresh(_) | Body::Renew(_));
        if caller.stamp.log == LogId::default() && !is_bare {
            return false;
        }
        match *body {
            Body::Append { commit, first, records, .. } => {
                self.replicas.handle_append(now, caller, commit, first, records)
            }
            Body::Fragment { commit, lsn, size, offset, bytes, .. } => {
                self.replicas.handle_fragment(now, caller, commit, lsn, (size, offset), bytes)
            }
            Body::Commit { commit, .. } => self.replicas.handle_commit(now, caller, commit),
            Body::Bind { lease, .. } => {
                let fresh = Nonce(self.archiver.client.rng().word().max(1));
                self.replicas.handle_bind(now, caller, lease, fresh)
            }
            // Mail has the time of the round that takes it, which may have begun before the datagram came.
            Body::Renew(_) if caller.stamp.log != LogId::default() => return false,
            Body::Renew(renewal) => self.replicas.queue_renewal(caller, renewal),
            Body::Open(ref assignment) => self.handle_assignment(now, caller, assignment, None),
            Body::Probe(ref assignment, fetch) => self.handle_assignment(now, caller, assignment, Some(fetch)),
            Body::Read { name, fetch, watch, .. } => self.replicas.handle_read(now, caller, name, fetch, watch),
            Body::Inquire(_) => self.replicas.handle_inquiry(caller),
            Body::Closed(_) => self.archiver.hear_closed(&mut self.replicas, now, caller.stamp),
            Body::Archived { floor, by, .. } => {
                self.archiver.hear_archived(&mut self.replicas, now, caller.stamp, floor, by)
            }
            Body::Beat { from, region, position } => {
                let position = self.replicas.peers.hear_position(from, region, position);
                self.replicas.replies.send(caller, Body::Recalled { region, position });
            }
            Body::Flushing(_) => self.replicas.schedule.hear_flushing(now, caller.stamp.log),
            Body::Ping => self.send_load(caller),
            Body::Refresh(revision) => {
                self.wants_refresh |= revision > self.replicas.policy.registry.revision;
                self.send_load(caller);
            }
            _ => return false,
        }
        true
    }

    fn handle_assignment(&mut self, now: Instant, caller: &Caller, assignment: &Assignment, probe: Option<Fetch>) {
        if let Some(request) = self.replicas.handle_assignment(now, caller, assignment, probe) {
            self.archiver.ask_to_join(&mut self.replicas, now, request);
        }
    }

    fn send_load(&mut self, caller: &Caller) {
        let mut load = self.load();
        // It may be another tenant's.
        load.throttled_log.take_if(|_| !caller.route.is_operator());
        self.replicas.replies.send(caller, Body::Load(load));
    }

    /// Passes records on unchanged, ahead of our own disk write. The peer checks them, and answers the writer itself.
    fn relay(&mut self, now: Instant, from: &Route, session: SessionId, header: Header, frames: &[u8]) {
        let contacts = self.archiver.client.contacts();
        let outbox = self.replicas.replies.ready();
        let Some(mut address) = self.replicas.peers.address(header.node, contacts) else { return };
        if header.reply_to != 0 {
            address.set_port(header.reply_to);
        }
        let place = (header.node, header.reply_to);
        if !contacts.has_session(now, place) {
            if !self.cold_relays.has_room(from.key(), 1) {
                return;
            }
            self.cold_relays.take(from.key(), 1);
        }
        let Some(own_session) = contacts.dial_now(now, place, address, outbox) else { return };
        let mut packer = outbox.pack(address, header, own_session);
        if Body::RELAY_SIZE + frames.len() <= packer.room() {
            packer.push(&Frame::bare(from.voucher(session)));
            packer.push_encoded(frames);
        }
    }
}

fn first_log(mut datagram: Datagram<'_>) -> LogId {
    datagram.next().and_then(Result::ok).map_or(LogId::default(), |frame| frame.stamp.log)
}
