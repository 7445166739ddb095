//! What a writer may commit, by the shipped [`commit_point`].

use std::collections::BTreeSet;

use btrlog_proto::quorum::commit_point;
use btrlog_proto::{Lsn, RangeSet};

use crate::records::{Batch, LSNS_MAX, NODES, Records, lsn, small};

/// Every commit point that follows from some of the acknowledgements having arrived. `sent` has a bit for each LSN.
pub(crate) fn commit_points(commit: u8, sent: [u8; NODES], write_quorum: usize, batch: Batch) -> BTreeSet<u8> {
    let tail = Records::ALL.encode_with(1, batch);
    let batch_end = |after, last| tail.last_batch_end(after, last);
    let [a, b, c] = sent.map(|sent| (0..=sent).filter(|part| part & !sent == 0).map(range_set).collect::<Vec<_>>());
    let mut points = BTreeSet::new();
    for (a, b) in a.iter().flat_map(|a| b.iter().map(move |b| (a, b))) {
        points.extend(
            c.iter().map(|c| small(commit_point(lsn(commit), [a, b, c].into_iter(), write_quorum, batch_end).0)),
        );
    }
    points.remove(&commit);
    points
}

fn range_set(bits: u8) -> RangeSet<Lsn> {
    let mut set = RangeSet::default();
    (1..=LSNS_MAX as u8).filter(|at| bits & (1 << at) != 0).for_each(|at| set.insert(lsn(at)..lsn(at + 1)));
    set
}
