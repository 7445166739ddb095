//! Taking a datagram of requests apart. Each frame is handled here, or passed to the thread that has its log.

use super::Worker;
use super::crew::Parcels;
use super::replies::{Caller, Route};
use crate::format::record::Stamp;
use crate::secure::Rights;
use crate::wire::{Body, Datagram, Frame, Header, Refusal};
use crate::{Instant, LogId, Nonce, SessionId};

impl Worker {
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
        let (mut parcels, mut rest, mut is_first) = (Parcels::default(), datagram.rest(), true);
        // The thread that gets the last frame gives the receipt, so that the sender keeps to that thread's pace.
        let mut last_owner = None;
        while !self.replies.is_full() {
            let frame = datagram.next();
            let Some(Ok(Frame { task, stamp, ref body })) = frame else {
                if frame.is_some() {
                    return false;
                }
                break;
            };
            (caller.task, caller.stamp, caller.nonce) = (task, stamp, body.nonce().unwrap_or_default());
            let is_relay = is_first && header.node == self.id && matches!(body, Body::Relay { .. });
            // Only the thread that has a log knows where its other members are.
            let log = if is_relay { first_log(datagram) } else { stamp.log };
            last_owner = self.other_owner(log);
            match (body, last_owner) {
                (_, Some(owner)) if is_relay => {
                    parcels.add(owner, rest);
                    break;
                }
                (_, Some(owner)) => parcels.add(owner, &rest[..rest.len() - datagram.rest().len()]),
                (Body::Origin(address), _) if is_first && caller.route.session.is_none() => {
                    caller.route.address = *address
                }
                (&Body::Voucher { session, key }, _) if is_first && caller.route.has_rights(Rights::Node) => {
                    // From here on, the frames have the writer's rights and not the peer's.
                    let Some((address, session)) = self.listener.vouched_for(now, session, key) else { return true };
                    caller.route = Route::new(address, &header, Some(session));
                }
                (&Body::Relay { to, number, port, session }, _)
                    if is_relay && caller.route.has_rights(Rights::Write) =>
                {
                    let header = Header { node: to, number, reply_to: port, ..header };
                    self.relay(now, &caller.route, session, header, datagram.rest())
                }
                // No refusal, which would make the log's own clients give up although the other members may do.
                (body, _) if self.is_misnamed(stamp.log, body) => self.counters.junk_datagrams += 1,
                (body, _) if !self.permits(&caller, body) => {
                    self.counters.denied_requests += 1;
                    if header.node == self.id {
                        self.replies.send(&caller, Body::Refused(Refusal::Denied));
                    }
                }
                (Body::Probe(_, fetch) | Body::Read { fetch, .. }, _) if header.node != self.id => {
                    self.serve(header.node, &caller, *fetch, false);
                }
                _ if header.node != self.id => {}
                (body, _) => {
                    if !self.handle_request(now, &caller, body) {
                        return false;
                    }
                }
            }
            (rest, is_first) = (datagram.rest(), false);
        }
        if self.replies.is_full() {
            return true;
        }
        if !parcels.is_empty() {
            self.crew.pass_on(parcels, &caller.route, header, last_owner, hops);
        }
        if header.node != self.id {
            // After a restart, a thread's port may be another node's. That says nothing about the one that had it.
            if hops == 0 && header.reply_to == 0 {
                self.replies.pack(&caller.route, header.node).begin();
            }
        } else if header.number > 0 && last_owner.is_none() {
            self.replies.owe_receipt(&caller.route, header.number);
        }
        true
    }

    /// The thread to ask about `log`, unless it is this one.
    fn other_owner(&self, log: LogId) -> Option<usize> {
        self.crew.next_hop(log).filter(|_| log != LogId::default() && !self.storage.logs.contains_key(&log))
    }

    fn handle_request(&mut self, now: Instant, caller: &Caller, body: &Body<'_>) -> bool {
        // That id is for frames about no log, which any thread takes.
        if caller.stamp.log == LogId::default() && !matches!(body, Body::Ping | Body::Beat { .. } | Body::Refresh(_)) {
            return false;
        }
        match *body {
            Body::Append { commit, first, records, .. } => self.handle_append(now, caller, commit, first, records),
            Body::Fragment { commit, lsn, size, offset, bytes, .. } => {
                self.handle_fragment(now, caller, commit, lsn, (size, offset), bytes)
            }
            Body::Commit { commit, .. } => self.handle_commit(now, caller, commit),
            Body::Open(ref assignment) => self.handle_assignment(now, caller, assignment, None),
            Body::Probe(ref assignment, fetch) => self.handle_assignment(now, caller, assignment, Some(fetch)),
            Body::Read { name, fetch, watch, .. } => self.handle_read(now, caller, name, fetch, watch),
            Body::Inquire(_) => self.handle_inquiry(caller),
            Body::Closed(_) => self.hear_closed(now, caller.stamp),
            Body::Archived { floor, by, .. } => self.hear_archived(now, caller.stamp, floor, by),
            Body::Beat { from, region, position } => {
                let position = self.peers.hear_position(from, region, position);
                self.replies.send(caller, Body::Recalled { region, position });
            }
            Body::Flushing(_) => self.archivist.hear_flushing(now, caller.stamp.log),
            Body::Ping => self.send_load(caller),
            Body::Refresh(revision) => {
                self.wants_refresh |= revision > self.policy.registry.revision;
                self.send_load(caller);
            }
            _ => return false,
        }
        true
    }

    fn send_load(&mut self, caller: &Caller) {
        let mut load = self.load();
        // It may be another tenant's.
        load.throttled_log.take_if(|_| !caller.route.is_operator());
        self.replies.send(caller, Body::Load(load));
    }

    /// Passes records on unchanged, ahead of our own disk write. The peer checks them, and answers the writer itself.
    fn relay(&mut self, now: Instant, from: &Route, session: SessionId, header: Header, frames: &[u8]) {
        let (contacts, outbox) = (self.client.contacts(), self.replies.ready());
        let Some(mut address) = self.peers.address(header.node, contacts) else { return };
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
