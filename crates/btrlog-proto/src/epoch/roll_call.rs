//! Asking nodes whether they are there.

use std::time::Duration;

use crate::format::manifest::Member;
use crate::format::record::Stamp;
use crate::net::denied;
use crate::runtime::{Context, Reply};
use crate::wire::{Body, NodeLoad, Refusal};
use crate::{Backoff, Instant, Nonce, Result};

const RETRY_FIRST: Duration = Duration::from_millis(10);
const RETRY_LONGEST: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(crate) struct RollCall {
    nodes: Vec<(Member, Option<NodeLoad>)>,
    /// Only nodes that have read this revision of the registry count as having answered.
    revision: u64,
    /// If set, only nodes that have read a registry with this mark count, whatever its revision.
    mark: Option<Nonce>,
    /// A node has said that the key may not ask that.
    is_denied: bool,
    /// A node has answered with another mark.
    pub has_other_mark: bool,
    ask_at: Instant,
    backoff: Backoff,
}

impl RollCall {
    pub fn new(members: impl IntoIterator<Item = Member>) -> RollCall {
        let nodes = members.into_iter().map(|member| (member, None)).collect();
        RollCall {
            nodes,
            revision: 0,
            mark: None,
            is_denied: false,
            has_other_mark: false,
            ask_at: Instant(0),
            backoff: Backoff::default(),
        }
    }

    pub fn awaiting(self, revision: u64) -> RollCall {
        RollCall { revision, ..self }
    }

    pub fn awaiting_mark(self, mark: Nonce) -> RollCall {
        RollCall { mark: Some(mark), ..self }
    }

    /// Fails if any node is there, but has turned us away.
    pub fn check_all_heard(&self, cx: &Context<'_>) -> Result<()> {
        let rejection =
            self.nodes.iter().find_map(|(member, _)| cx.contacts.rejection(cx.now, member.id, Duration::ZERO));
        rejection.or(self.is_denied.then(denied)).map_or(Ok(()), Err)
    }

    /// Fails if most nodes have turned us away for as long as `patience`.
    pub fn check_welcome(&self, cx: &Context<'_>, patience: Duration) -> Result<()> {
        cx.contacts.check_welcome(cx.now, self.nodes.iter().map(|(member, _)| member), patience)
    }

    pub fn answers(&self) -> impl Iterator<Item = (&Member, Option<NodeLoad>)> {
        self.nodes.iter().map(|(member, load)| (member, *load))
    }

    /// Keeps asking those that have not answered. Returns whether all have.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> bool {
        let reply = cx.take_reply(Stamp::default());
        self.is_denied |= matches!(reply, Some(Reply { body: Body::Refused(Refusal::Denied), .. }));
        if let Some(Reply { node, is_genuine: true, body: Body::Load(load), .. }) = reply
            && load.revision >= self.revision
            && let Some((_, answer)) = self.nodes.iter_mut().find(|(member, _)| member.id == node)
        {
            match self.mark {
                Some(mark) if mark != load.mark => self.has_other_mark = true,
                _ => *answer = Some(load),
            }
        }
        let is_complete = self.nodes.iter().all(|(_, load)| load.is_some());
        if !is_complete && cx.sleep_until(self.ask_at).is_ready() {
            for (member, _) in self.nodes.iter().filter(|(_, load)| load.is_none()) {
                // A node's revision may be higher than that of a store which has gone back.
                let revision = if self.mark.is_some() { u64::MAX } else { self.revision };
                cx.send(member, Stamp::default(), if revision > 0 { Body::Refresh(revision) } else { Body::Ping });
            }
            self.ask_at = cx.now + self.backoff.next(RETRY_FIRST, RETRY_LONGEST, cx.rng);
            cx.wake_at(self.ask_at);
        }
        is_complete
    }
}
