//! Where a recoverer ends an epoch, given its own store's segments and the answers of sealed members.

use btrlog_proto::format::manifest::OpenEpoch;
use btrlog_proto::quorum::{Verdict, verdict};
use btrlog_proto::rules::Rule;

use crate::image::{Image, Opening};
use crate::properties::Sight;
use crate::records::{NODES, Records, lsn, small};

#[derive(Clone, Copy, Debug)]
pub(super) struct Recovered {
    pub end: u8,
    pub segments: Records,
    pub tail: Records,
}

/// An error of [`Sight::Nothing`] means that it waits for more answers.
pub(super) fn recover(open: &OpenEpoch, stored: Records, sealed: [Option<Image>; NODES]) -> Result<Recovered, Sight> {
    let replicas = sealed.into_iter().flatten().map(|image| (image, image.replica()));
    let voters: Vec<_> = replicas.filter(|(_, it)| it.check_caller(open.epoch, open.nonce).is_ok()).collect();
    let mut next = Opening::of(open).first;
    let mut fetched = Records::default();
    loop {
        let answers: Vec<_> = voters.iter().map(|(_, replica)| replica.holdings(lsn(next), true)).collect();
        match (
            verdict(answers.iter(), lsn(next), open.read_quorum()),
            voters.iter().find_map(|it| it.0.records.get(next)),
        ) {
            _ if stored.get(next).is_some() => {}
            (Verdict::Archived(floor), _) if !Rule::RecoveryChecksFloor.holds() => {
                next = small(floor.0);
                fetched = Records::default();
            }
            (Verdict::Archived(_) | Verdict::Held, Some(value)) => fetched.set(next, value),
            (Verdict::Archived(_) | Verdict::Held, None) => return Err(Sight::RefusedForHole),
            (Verdict::Undecided, _) => return Err(Sight::Nothing),
            (Verdict::Absent, _) => break,
        }
        next += 1;
    }
    let commit = voters.iter().map(|(image, _)| image.commit).chain(stored.iter().map(|(at, _)| at)).fold(0, u8::max);
    if commit >= next {
        return Err(Sight::RefusedForHole);
    }
    Ok(Recovered { end: next - 1, segments: fetched.filter(|at| at <= commit), tail: fetched.filter(|at| at > commit) })
}
