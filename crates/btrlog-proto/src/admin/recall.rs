//! Asking the other nodes how far they have seen this one's journal.

use std::task::Poll;
use std::time::Duration;

use crate::format::manifest::Member;
use crate::format::record::Stamp;
use crate::format::registry::Registry;
use crate::rules::Rule;
use crate::runtime::{Context, Machine, Reply};
use crate::wire::Body;
use crate::{Instant, NodeId, Result};

/// Peers that are down know nothing, since they keep it in memory. So a start does not wait long for them.
const PATIENCE: Duration = Duration::from_millis(200);
const RETRY_INTERVAL: Duration = Duration::from_millis(25);

/// Asks a starting node's peers how far its journal has been. Its result is true if the journal is shorter than it has
/// been, as after the restore of a snapshot that was taken while the node ran.
#[derive(Debug)]
pub struct Recall {
    node: NodeId,
    /// The position of each region, as recovery has found it.
    positions: Vec<u64>,
    /// Each peer, with the regions that it has not answered for.
    unanswered: Vec<(Member, Vec<u16>)>,
    deadline: Option<Instant>,
    ask_at: Instant,
}

impl Recall {
    pub fn new(node: NodeId, positions: Vec<u64>, registry: &Registry) -> Recall {
        let peers = registry.nodes.iter().map(|peer| &peer.member).filter(|peer| peer.id != node);
        let peers = peers.filter(|_| registry.node(node).is_some() && Rule::PeersRecallPosition.holds());
        let unanswered = peers.map(|peer| (peer.clone(), (0..positions.len() as u16).collect())).collect();
        Recall { node, positions, unanswered, deadline: None, ask_at: Instant(0) }
    }
}

impl Machine for Recall {
    type Output = bool;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool>> {
        let deadline = *self.deadline.get_or_insert(cx.now + PATIENCE);
        if let Some(Reply { node, is_genuine: true, body: Body::Recalled { region, position }, .. }) =
            cx.take_reply(Stamp::default())
            && let Some((_, regions)) = self.unanswered.iter_mut().find(|(peer, _)| peer.id == node)
        {
            if self.positions.get(usize::from(region)).is_some_and(|&own| own < position) {
                return Poll::Ready(Ok(true));
            }
            regions.retain(|&other| other != region);
        }
        self.unanswered.retain(|(_, regions)| !regions.is_empty());
        if self.unanswered.is_empty() || cx.sleep_until(deadline).is_ready() {
            return Poll::Ready(Ok(false));
        }
        if cx.sleep_until(self.ask_at).is_ready() {
            for (peer, regions) in &self.unanswered {
                for &region in regions {
                    let position = self.positions[usize::from(region)];
                    cx.send(peer, Stamp::default(), Body::Beat { from: self.node, region, position });
                }
            }
            self.ask_at = cx.now + RETRY_INTERVAL;
            cx.wake_at(self.ask_at);
        }
        Poll::Pending
    }
}
