//! The decision at the heart of recovery: does the log reach this LSN?

use crate::rules::Rule;
use crate::wire::Holdings;
use crate::{Lsn, RecordBuffer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The store has everything up to this LSN.
    Archived(Lsn),
    /// A member has it. It may have been acknowledged, so it stays.
    Held,
    /// It never reached a write quorum and never will, so the epoch ends before it.
    Absent,
    /// Silence is not a vote.
    Undecided,
}

impl Holdings {
    pub fn holds(&self, lsn: Lsn) -> bool {
        self.held.contains(&lsn)
    }

    /// A record at or below the floor has been evicted, which is the opposite of missing.
    pub fn lacks(&self, lsn: Lsn) -> bool {
        (lsn > self.floor || !Rule::EvictedIsNotAbsent.holds())
            && ((self.from..self.held.start).contains(&lsn) || lsn == self.held.end)
    }
}

/// Where an epoch ends whose record after `reach` is absent. `fetched` has its records from the end of some batch on, up
/// to `reach`. A batch that lacks its last record has never committed.
pub fn recovered_end(fetched: &RecordBuffer, reach: Lsn) -> Lsn {
    let first = fetched.first().filter(|_| Rule::EpochEndsBatch.holds());
    first.map_or(reach, |first| fetched.last_batch_end(first - 1, reach))
}

/// `answers` holds at most one answer from each member.
///
/// An acknowledged record is on a write quorum, which shares a member with any read quorum. That member stored the
/// record before it was sealed, so it reports the record or a floor above it.
pub fn verdict<'a>(answers: impl Iterator<Item = &'a Holdings> + Clone, lsn: Lsn, read_quorum: usize) -> Verdict {
    let read_quorum = if Rule::ReadQuorum.holds() { read_quorum } else { 1 };

    let floor = answers.clone().map(|answer| answer.floor).max().filter(|_| Rule::EvictedIsNotAbsent.holds());
    if let Some(floor) = floor.filter(|&floor| floor >= lsn) {
        Verdict::Archived(floor)
    } else if answers.clone().any(|answer| answer.holds(lsn)) {
        Verdict::Held
    } else if answers.filter(|answer| answer.is_final && answer.lacks(lsn)).count() >= read_quorum {
        Verdict::Absent
    } else {
        Verdict::Undecided
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(floor: u64, held: Option<(u64, u64)>, is_final: bool) -> Holdings {
        let held = held.map_or(Lsn::MAX..Lsn::MAX, |(start, end)| Lsn(start)..Lsn(end));
        let (floor, silence) = (Lsn(floor), Default::default());
        Holdings { from: Lsn(3), floor, commit: floor, held, last: Lsn(9), is_sure: true, is_final, silence }
    }

    #[test]
    fn decision_table_for_lsn_5_with_a_read_quorum_of_2() {
        let (empty, unsealed) = (answer(0, None, true), answer(0, None, false));
        let table = [
            ("nobody answered", vec![], Verdict::Undecided),
            ("one vote", vec![empty.clone()], Verdict::Undecided),
            ("two votes", vec![empty.clone(), answer(0, Some((3, 5)), true)], Verdict::Absent),
            ("a hole is a vote", vec![empty.clone(), answer(0, Some((6, 9)), true)], Verdict::Absent),
            ("an answer that stops short", vec![empty.clone(), answer(0, Some((3, 4)), true)], Verdict::Undecided),
            ("a node that may have forgotten", vec![empty.clone(), unsealed], Verdict::Undecided),
            ("one copy", vec![empty.clone(), empty.clone(), answer(0, Some((5, 6)), false)], Verdict::Held),
            ("evicted", vec![empty, answer(7, None, true)], Verdict::Archived(Lsn(7))),
        ];
        for (case, answers, expected) in table {
            assert_eq!(verdict(answers.iter(), Lsn(5), 2), expected, "{case}");
        }
    }
}
