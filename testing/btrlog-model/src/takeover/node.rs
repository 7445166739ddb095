//! A node: hands each request to the shipped `Replica`, and remembers the replies that are on their way.

use std::collections::BTreeSet;

use btrlog_proto::Nonce;
use btrlog_proto::format::record::{self, Run};
use btrlog_proto::node::Novelty;
use btrlog_proto::wire::Refusal;

use super::bounds::{CLIENTS_MAX, Flaw};
use crate::image::{Image, Opening};
use crate::records::{Records, lsn, stamp};
use btrlog_proto::format::content::Content;

/// A store that never goes back gives no number out twice, so the nodes need not tell nonces apart.
const NONCE: u8 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Request {
    Open {
        first: u8,
    },
    Append {
        at: u8,
        writer: u8,
    },
    Watermark(u8),
    Probe {
        first: u8,
    },
    /// The store has every record up to here.
    Archived(u8),
    /// A look at the store shows the epoch closed.
    Closed {
        end: u8,
    },
}

/// Which replies can still make a difference to somebody.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Audience {
    /// For each writer, the epoch that it replicates (or 0) and its commit point.
    pub writers: [(u8, u8); CLIENTS_MAX],
    /// A bit for each epoch that is being recovered, or may yet be.
    pub recoveries: u8,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Node {
    pub image: Option<Image>,
    /// Epochs up to this one name an identity that the node has lost.
    pub wiped_in: u8,
    /// For each writer, a bit for each LSN that has been acknowledged to it.
    pub acks: [u8; CLIENTS_MAX],
    /// The replica at each time that it answered a probe.
    pub answers: BTreeSet<Image>,
    /// It has been sent two records for one LSN of one epoch.
    pub is_contradicted: bool,
}

impl Node {
    /// `None` if the request is refused.
    pub fn handle(&self, epoch: u8, request: Request, audience: Audience, flaw: Option<Flaw>) -> Option<Node> {
        if epoch <= self.wiped_in {
            return None;
        }
        let mut next = self.clone();
        let stamp = stamp(epoch);
        let mut replica = match (request, self.image.map(Image::replica)) {
            (Request::Open { first } | Request::Probe { first }, known) => known
                .filter(|known| known.check(stamp.epoch) != Err(Refusal::Unknown))
                .unwrap_or_else(|| Image::new(Opening { epoch, nonce: NONCE, first }).replica()),
            (_, known) => known?,
        };
        match (request, replica.check(stamp.epoch)) {
            (Request::Append { .. } | Request::Watermark(_), _) => {
                replica.check_writable(stamp.epoch, Nonce(NONCE.into())).ok()?
            }
            (_, standing) => standing.ok()?,
        }
        match request {
            Request::Open { .. } => {}
            Request::Append { at, writer } => {
                let mut bytes = Vec::new();
                record::encode(stamp, lsn(at), Content::of(&[writer]), Default::default(), &mut bytes);
                match replica.novelty(Run::verify(stamp, lsn(at), &bytes).expect("an intact record")) {
                    Novelty::New(run) => replica.records.insert(&mut Default::default(), run),
                    Novelty::Duplicate => {}
                    Novelty::Contradiction(_) => (next.is_contradicted, replica.state.sealed) = (true, true),
                }
                if !replica.state.sealed && audience.writers[usize::from(writer)].0 == epoch {
                    next.acks[usize::from(writer)] |= Records::decode(&replica.records).bits();
                }
            }
            Request::Watermark(commit) => _ = replica.raise_commit(lsn(commit)),
            Request::Probe { .. } => replica.state.sealed |= flaw != Some(Flaw::ProbeDoesNotSeal),
            Request::Archived(floor) => _ = replica.raise_floor(&mut Default::default(), lsn(floor)),
            Request::Closed { end } => replica.close(Some(lsn(end))),
        }
        let image = Image::of(&replica);
        // A probe may come again at any time and its answer may be lost, so answering every change adds no behaviour.
        if matches!(request, Request::Probe { .. }) || (image.sealed && replica.check(stamp.epoch).is_ok()) {
            next.answers.insert(image);
        }
        next.image = Some(image);
        Some(next.heard_by(audience))
    }

    /// What it has sent is still on its way.
    pub fn wipe(&self, last_epoch: u8, flaw: Option<Flaw>) -> Node {
        let wiped_in = if flaw == Some(Flaw::WipeKeepsIdentity) { 0 } else { last_epoch };
        Node { image: None, wiped_in, ..self.clone() }
    }

    /// Forgets the replies that nobody would act on, so that they do not tell equal states apart.
    pub fn heard_by(mut self, audience: Audience) -> Node {
        for (acks, (epoch, commit)) in self.acks.iter_mut().zip(audience.writers) {
            *acks &= if epoch == 0 { 0 } else { u8::MAX << (commit + 1) };
        }
        self.answers.retain(|answer| audience.recoveries & (1 << answer.epoch) != 0);
        self
    }
}
