//! Which records go to a member when it has its turn.

use super::{Feed, Replication};
use crate::epoch::Tail;
use crate::net::{Contacts, Piece, Sender};
use crate::{Instant, NodeId};

impl Replication {
    pub fn handle_loss(&mut self, node: NodeId, piece: Piece, contacts: &mut Contacts) {
        if let Some(index) = self.index(node) {
            self.feeds[index].add_lost(piece.range);
            self.feeds[index].ask_for_turn(self.task, contacts);
        }
    }

    /// Sends to the sender's node, oldest first. Returns whether there is more.
    pub fn fill(&mut self, now: Instant, sender: &mut Sender<'_>, tail: &Tail) -> bool {
        let Some(index) = self.index(sender.node()) else { return false };
        let has_more = self.feeds[index].takes_records()
            && !(self.send_lost(now, index, sender, tail) && self.send_new(now, index, sender, tail));
        if !has_more {
            self.feeds[index].end_turn();
        }
        has_more
    }

    fn send_lost(&mut self, now: Instant, index: usize, sender: &mut Sender<'_>, tail: &Tail) -> bool {
        let feed = &mut self.feeds[index];
        if sender.is_suspect() && feed.cursor.lsn <= tail.commit {
            // If it comes back it is of most use at the head. The others archive what it missed.
            feed.seek(tail.commit + 1);
        }
        while let Some(mut lost) = feed.lost.pop_front() {
            // Never by relay: the relay may be what lost it.
            sender.relay_to(None);
            if !feed.send(now, self.task, &mut lost, sender, tail) {
                feed.lost.push_front(lost);
                return false;
            }
        }
        true
    }

    /// Whichever of two twins has its turn first relays for the other, so a dead relay is simply passed over.
    fn send_new(&mut self, now: Instant, index: usize, sender: &mut Sender<'_>, tail: &Tail) -> bool {
        let mut range = self.feeds[index].cursor..tail.next.min(self.feeds[index].throttle.end()).into();
        if range.start >= range.end {
            return true;
        }
        let twin = self.twins[index].filter(|&twin| {
            let twin = &self.feeds[twin];
            let is_new = self.feeds[index].acked.from(range.start.lsn).is_empty();
            is_new && twin.takes_records() && twin.cursor == range.start && sender.can_relay_to(twin.member.id)
        });
        sender.relay_to(twin.map(|twin| self.feeds[twin].member.id));
        let is_done = self.feeds[index].send(now, self.task, &mut range, sender, tail);
        let Feed { head_sent_at, prompt_at, .. } = self.feeds[index];
        for index in twin.into_iter().chain([index]) {
            let feed = &mut self.feeds[index];
            feed.cursor = range.start;
            feed.head_sent_at = feed.head_sent_at.max(head_sent_at);
            feed.prompt_at = prompt_at;
        }
        is_done
    }
}
