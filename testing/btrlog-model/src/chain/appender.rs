//! An appender: it bids for the next LSN, and settles each bid before it makes another.

use btrlog_proto::Nonce;
use btrlog_proto::chain::Fate;
use btrlog_proto::format::link::{Link, Place};
use btrlog_proto::format::manifest::Manifest;
use btrlog_proto::rules::Rule;

use super::state::State;
use super::world::Chain;
use crate::audit::Audit;
use crate::cache::Shared;
use crate::properties::Sight;
use crate::records::{LSNS_MAX, lsn, small};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Bid {
    named: Shared<Manifest>,
    next: Shared<Manifest>,
    /// Otherwise it only drops links.
    has_link: bool,
    /// An attempt got no answer.
    is_doubtful: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum Phase {
    #[default]
    Loading,
    Auditing(Shared<Manifest>),
    Ready,
    Swapping(Bid),
    Settling(Bid),
    Stopped,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Appender {
    pub phase: Phase,
    /// The latest that it has seen.
    pub head: Option<Shared<Manifest>>,
    /// How many of its appends have been acknowledged.
    done: u8,
    /// The revision at which it has uploaded the blob of its next append.
    blob: Option<u8>,
    /// It has put the records below this LSN in segments.
    pub folded: u8,
}

impl Appender {
    pub const STOPPED: Appender = Appender { phase: Phase::Stopped, head: None, done: 0, blob: None, folded: 0 };
}

impl Chain {
    /// The number of its next append, if it has one.
    fn next_id(&self, appender: &Appender, who: usize) -> Option<u8> {
        (appender.done < self.bounds.appends[who])
            .then(|| self.bounds.appends[..who].iter().sum::<u8>() + appender.done)
    }

    pub(super) fn load(&self, state: &mut State, who: usize) -> Option<Sight> {
        let (appender, head) = (&mut state.appenders[who], state.store.manifest?);
        let Some(known) = appender.head else {
            appender.phase = Phase::Auditing(head);
            return Some(Sight::Nothing);
        };
        if head.revision < known.revision || head.end() < known.end() {
            return Some(Sight::RefusedFromMemory);
        }
        appender.head = Some(head);
        let Phase::Settling(bid) = std::mem::replace(&mut appender.phase, Phase::Ready) else {
            return Some(Sight::Nothing);
        };
        if bid.named == head {
            appender.phase = Phase::Swapping(bid);
            return Some(Sight::Nothing);
        }
        let first = small(bid.named.end().0);
        let id = self.next_id(appender, who)?;
        let (has_landed, sight) = match Fate::by_links(&head, lsn(first), Nonce(id.into())) {
            Some(fate) => (fate == Fate::Landed, Sight::SettledByLink),
            None => (state.store.segments.get(first)? == id, Sight::SettledBySegment),
        };
        if !has_landed {
            return Some(Sight::BidLost);
        }
        self.acknowledge(state, who, bid).map(|()| sight)
    }

    pub(super) fn audit(&self, state: &mut State, who: usize) -> Option<Sight> {
        let appender = &mut state.appenders[who];
        let Phase::Auditing(head) = std::mem::take(&mut appender.phase) else { return None };
        let outcome = Audit::new(head, state.store.manifest?, state.store.objects()).run(&self.audits);
        if outcome.is_ok() {
            appender.phase = Phase::Ready;
            appender.head = Some(head);
        }
        Some(outcome.err().unwrap_or(Sight::Nothing))
    }

    /// Uploads a blob if the next append needs one, and otherwise sends a swap.
    pub(super) fn bid(&self, state: &mut State, who: usize) -> Option<Sight> {
        let appender = &mut state.appenders[who];
        let named = appender.head?;
        let id = self.next_id(appender, who);
        let is_condemned =
            |revision: u8| u64::from(revision) < named.blobs_from && Rule::CondemnedBlobIsNotNamed.holds();
        if let Some(id) = id.filter(|_| self.bounds.blobs && appender.blob.is_none_or(is_condemned)) {
            state.store.blobs[usize::from(id)] |= 1 << named.revision;
            return Some(Sight::BlobUploadedAgain.when(appender.blob.replace(small(named.revision)).is_some()));
        }
        let (blob, folded) = (appender.blob, appender.folded);
        let next = self.bids.get((named, id, blob, folded), || {
            let mut next = Manifest { revision: named.revision + 1, ..Manifest::clone(&named) };
            let is_dropping = next.drop_links_below(lsn(folded));
            let place =
                blob.map_or(Place::Inline(Default::default()), |it| Place::Blob { revision: it.into(), size: 0 });
            next.links.extend(id.map(|id| Link {
                id: Nonce(id.into()),
                count: 1,
                time: Default::default(),
                written_at: Default::default(),
                place,
            }));
            ((is_dropping || id.is_some()) && next.end() <= lsn(LSNS_MAX as u8 + 1)).then(|| self.manifests.share(next))
        })?;
        appender.phase = Phase::Swapping(Bid { named, next, has_link: id.is_some(), is_doubtful: false });
        Some(Sight::Nothing)
    }

    /// The swap reaches the store, and the appender hears nothing of it. Returns whether it has landed.
    pub(super) fn deliver(&self, state: &mut State, who: usize) -> bool {
        let (Phase::Swapping(bid) | Phase::Settling(bid)) = state.appenders[who].phase else { return false };
        let has_landed = state.store.manifest == Some(bid.named);
        if has_landed {
            state.store.manifest = Some(bid.next);
            state.ledger.is_suspect &= !bid.has_link;
        }
        has_landed
    }

    /// The swap is answered, perhaps not for the first time that it arrives, or times out.
    pub(super) fn conclude(&self, state: &mut State, who: usize, is_answered: bool) -> Option<Sight> {
        let Phase::Swapping(mut bid) = state.appenders[who].phase else { return None };
        if is_answered && self.deliver(state, who) {
            state.appenders[who].phase = Phase::Ready;
            state.appenders[who].head = Some(bid.next);
            if bid.has_link {
                self.acknowledge(state, who, bid)?;
            }
            return Some(Sight::SwapAfterFault.when(state.ledger.has_struck));
        }
        bid.is_doubtful |= !is_answered;
        let rule = if bid.is_doubtful { Rule::BidIsSettled } else { Rule::RefusedBidIsSettled };
        state.appenders[who].phase = if bid.has_link && rule.holds() { Phase::Settling(bid) } else { Phase::Loading };
        Some(Sight::Nothing)
    }

    fn acknowledge(&self, state: &mut State, who: usize, bid: Bid) -> Option<()> {
        let appender = &mut state.appenders[who];
        state.ledger.acknowledge(small(bid.named.end().0), self.next_id(appender, who)?);
        appender.done += 1;
        appender.blob = None;
        Some(())
    }
}
