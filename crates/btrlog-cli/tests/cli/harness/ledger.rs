//! A test's own account of what was sent and acknowledged, against which a log is judged.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

/// It stands for a record, so that a long run fits in memory. No two records that are sent are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Content {
    pub size: usize,
    digest: u64,
}

impl Content {
    pub fn of(record: impl AsRef<[u8]>) -> Content {
        let mut hasher = DefaultHasher::new();
        record.as_ref().hash(&mut hasher);
        Content { size: record.as_ref().len(), digest: hasher.finish() }
    }
}

/// An LSN and its record.
pub type Entry = (u64, Content);

#[derive(Default)]
pub struct Ledger {
    pub sent: HashSet<Content>,
    pub acked: Vec<Entry>,
}

impl Ledger {
    /// `log` is the whole log after its last writer, and `followed` is what a follower saw on the way.
    pub fn check(&self, log: &[Entry], followed: &[Entry]) -> Result<(), String> {
        let mut promised = HashMap::new();
        for (lsn, content) in &self.acked {
            if let Some(other) = promised.insert(lsn, content).filter(|other| *other != content) {
                return Err(format!("LSN {lsn} was acknowledged twice: {other:?} and {content:?}"));
            }
        }
        let mut seen = HashSet::new();
        for (expected, (lsn, content)) in (1..).zip(log) {
            if *lsn != expected {
                return Err(format!("a gap: LSN {lsn} stands in place of {expected}"));
            } else if let Some(acked) = promised.remove(lsn).filter(|acked| *acked != content) {
                return Err(format!("LSN {lsn} was altered from {acked:?} to {content:?}"));
            } else if !self.sent.contains(content) {
                return Err(format!("nobody sent LSN {lsn}: {content:?}"));
            } else if !seen.insert(content) {
                return Err(format!("LSN {lsn} repeats an earlier record: {content:?}"));
            }
        }
        if let Some(lsn) = promised.keys().min() {
            return Err(format!("LSN {lsn} was acknowledged and is lost: the log ends at {}", log.len()));
        }
        match followed.iter().enumerate().find(|(index, entry)| log.get(*index) != Some(entry)) {
            Some((_, (lsn, content))) => Err(format!("the follower strayed at LSN {lsn}: {content:?}")),
            None => Ok(()),
        }
    }
}

#[test]
fn the_check_rejects_each_kind_of_wrong_log() {
    // In "1a 2b", record "a" has LSN 1.
    let entries = |text: &str| -> Vec<Entry> {
        text.split_whitespace().map(|entry| (entry[..1].parse().unwrap(), Content::of(&entry[1..]))).collect()
    };
    let check = |acked, log, followed| {
        let ledger = Ledger { sent: ["a", "b", "c"].map(Content::of).into(), acked: entries(acked) };
        ledger.check(&entries(log), &entries(followed))
    };
    assert_eq!(check("1a 2b", "1a 2b", "1a 2b"), Ok(()));
    assert_eq!(check("1a 3b", "1a 2c 3b", "1a"), Ok(()));
    for (acked, log, followed, complaint) in [
        ("1a 2b", "1a", "", "LSN 2 was acknowledged and is lost"),
        ("1a 2b", "1a 2c", "", "LSN 2 was altered"),
        ("1a 1b", "1b", "", "LSN 1 was acknowledged twice"),
        ("1a", "1a 3c", "", "a gap"),
        ("1a", "1a 2x", "", "nobody sent LSN 2"),
        ("1a", "1a 2a", "", "LSN 2 repeats"),
        ("1a", "1a 2b", "1a 2c", "strayed at LSN 2"),
        ("1a", "1a 2b", "2b", "strayed at LSN 2"),
        ("1a", "1a", "1a 2b", "strayed at LSN 2"),
    ] {
        let verdict = check(acked, log, followed).unwrap_err();
        assert!(verdict.contains(complaint), "{verdict}");
    }
}
