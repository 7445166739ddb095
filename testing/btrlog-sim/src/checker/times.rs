//! A record has one time, which is no earlier than that of any record before it. A seek finds the first at a time.

use std::collections::BTreeMap;

use btrlog_proto::{LogId, Lsn, Time};

use super::{Checker, ensure};

/// What a seek for `time` has returned.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Found {
    pub time: Time,
    pub lsn: Lsn,
    /// The last record that had been seen committed when it began.
    pub committed_before: Lsn,
}

#[derive(Debug, Default)]
pub(super) struct Times {
    known: BTreeMap<Lsn, Time>,
    /// They are judged once the times of all records are known.
    seeks: Vec<Found>,
}

impl Times {
    pub fn observe(&mut self, lsn: Lsn, time: Time) {
        if let Some(before) = self.known.insert(lsn, time) {
            return ensure!(before == time, "LSN {lsn} has had two times");
        }
        let earlier = self.known.range(..lsn).next_back().map_or(Time::FIRST, |(_, time)| *time);
        let later = self.known.range(lsn + 1..).next().map_or(time, |(_, time)| *time);
        ensure!(earlier <= time && time <= later, "time falls at LSN {lsn}: {earlier:?}, {time:?}, {later:?}");
    }

    pub fn forget_from(&mut self, lsn: Lsn) {
        self.known.split_off(&lsn);
    }
}

impl Checker {
    /// The time of a record near this one, of those that have been read.
    pub fn time_near(&self, log: LogId, lsn: Lsn) -> Time {
        let known = &self.logs[&log].times.known;
        known.range(lsn..).next().or(known.last_key_value()).map_or(Time::NONE, |(_, time)| *time)
    }

    pub fn found(&mut self, log: LogId, found: Found) {
        self.logs.entry(log).or_default().times.seeks.push(found);
    }

    pub fn check_seeks(&self, log: LogId) {
        let history = &self.logs[&log];
        for &Found { time, lsn, committed_before } in history.times.seeks.iter().filter(|_| !history.was_forced) {
            let time_of = |lsn| history.times.known.get(&lsn).filter(|_| lsn >= history.trim_lsn);
            ensure!(time_of(lsn - 1).is_none_or(|before| *before < time), "a seek went past its record, to LSN {lsn}");
            let is_early = lsn <= committed_before && time_of(lsn).is_some_and(|own| *own < time);
            ensure!(!is_early, "a seek stopped before its record, at LSN {lsn}");
        }
    }
}
