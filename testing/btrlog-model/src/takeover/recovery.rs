//! Every ending that a recoverer can reach from the answers that have been sent.
//!
//! An answer can arrive at any later time, and a recoverer changes nothing between its probes and its uploads. So its
//! whole walk can be one step, provided that each verdict is tried with each choice of answers.

use std::collections::BTreeSet;

use btrlog_proto::format::manifest::OpenEpoch;
use btrlog_proto::quorum::{Verdict, recovered_end, verdict};
use btrlog_proto::wire::Holdings;

use super::node::Node;
use crate::image::Image;
use crate::records::{Batch, NODES, Records, lsn, small};

/// How far a recoverer has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Walk {
    pub end: u8,
    /// The highest watermark heard.
    pub commit: u8,
    /// Fetched since the last floor.
    pub records: Records,
    pub has_skipped: bool,
}

pub(crate) fn endings(open: &OpenEpoch, nodes: [&Node; NODES], batch: Batch) -> BTreeSet<Walk> {
    let epoch = small(open.epoch.0);
    let first = small(open.first.0);
    let sent = nodes.map(|node| node.answers.iter().filter(|it| it.epoch == epoch).copied().collect::<Vec<_>>());
    let start = Walk { end: first - 1, commit: first - 1, records: Records::default(), has_skipped: false };
    let mut pending = vec![start];
    let mut seen = BTreeSet::new();
    let mut endings = BTreeSet::new();
    while let Some(walk) = pending.pop() {
        if !seen.insert(walk) {
            continue;
        }
        // An answer may leave its watermark behind and be replaced by another before the next verdict.
        pending.extend(sent.iter().flatten().map(|it| Walk { commit: walk.commit.max(it.commit), ..walk }));
        let next = walk.end + 1;
        let [a, b, c] = sent.each_ref().map(|images| latest_answers(images, first, next));
        let pairs = a.iter().flat_map(|a| b.iter().map(move |b| (a, b)));
        for heard in pairs.flat_map(|(a, b)| c.iter().map(move |c| [a, b, c])) {
            let heard = heard.into_iter().flatten();
            let commit = heard.clone().map(|(holdings, _)| small(holdings.commit.0)).fold(walk.commit, u8::max);
            let walk = Walk { commit, ..walk };
            match verdict(heard.clone().map(|(holdings, _)| holdings), lsn(next), open.read_quorum()) {
                Verdict::Archived(floor) => {
                    pending.push(Walk { end: small(floor.0), records: Records::default(), has_skipped: true, commit });
                }
                Verdict::Held => {
                    let holders = heard.filter(|(holdings, _)| holdings.holds(lsn(next)));
                    for writer in holders.filter_map(|(_, records)| records.get(next)) {
                        let mut records = walk.records;
                        records.set(next, writer);
                        pending.push(Walk { end: next, records, ..walk });
                    }
                }
                Verdict::Absent => {
                    let end = small(recovered_end(&walk.records.encode_with(epoch, batch), lsn(walk.end)).0);
                    endings.insert(Walk { end, records: walk.records.filter(|at| at <= end), ..walk });
                }
                Verdict::Undecided => {}
            }
        }
    }
    endings
}

/// What may have arrived last from one member: nothing, or any of its answers to this question or an earlier one.
fn latest_answers(images: &[Image], first: u8, next: u8) -> Vec<Option<(Holdings, Records)>> {
    let mut answers = vec![None];
    for image in images {
        let replica = image.replica();
        answers.extend((first..=next).map(|from| Some((replica.holdings(lsn(from), true), image.records))));
    }
    answers
}
