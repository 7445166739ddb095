//! A timeline's history file, which says where it left each of its ancestors.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Position;

/// Empty for timeline 1.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct History(Vec<Fork>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Fork {
    timeline: u32,
    at: Position,
    reason: String,
}

/// The part of a timeline that a descendant shares.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    pub timeline: u32,
    pub range: Range<Position>,
}

impl History {
    /// From the oldest ancestor to `timeline`, whose history this is, and which has no end.
    ///
    /// A recovery that stops early names ancestors that it never reached, so a later fork may lie before an earlier
    /// one. The later one counts, and those ancestors have no span.
    pub fn lineage(&self, timeline: u32) -> Vec<Span> {
        let mut spans = Vec::new();
        let mut child = timeline;
        let mut end = Position::MAX;
        for fork in self.0.iter().rev() {
            if fork.at < end {
                spans.push(Span { timeline: child, range: fork.at..end });
                end = fork.at;
            }
            child = fork.timeline;
        }
        spans.push(Span { timeline: child, range: Position(0)..end });
        spans.reverse();
        spans
    }

    pub fn of_ancestor(&self, timeline: u32) -> History {
        History(self.0.iter().filter(|fork| fork.timeline < timeline).cloned().collect())
    }

    pub fn fits(&self, timeline: u32) -> bool {
        timeline > self.0.last().map_or(0, |fork| fork.timeline)
    }
}

impl TryFrom<String> for History {
    type Error = &'static str;

    fn try_from(text: String) -> Result<History, Self::Error> {
        let parse = |line: &str| {
            let mut fields = line.splitn(3, ['\t', ' ']);
            let timeline = fields.next()?.parse().ok()?;
            let at = fields.next()?.parse().ok()?;
            (at < Position::MAX).then(|| Fork { timeline, at, reason: fields.next().unwrap_or_default().into() })
        };
        let lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        let forks: Option<Vec<_>> = lines.map(parse).collect();
        let in_order = |forks: &Vec<Fork>| forks.is_sorted_by(|parent, child| parent.timeline < child.timeline);
        forks.filter(in_order).map(History).ok_or("a timeline's history is malformed")
    }
}

impl From<History> for String {
    fn from(history: History) -> String {
        history.0.iter().map(|Fork { timeline, at, reason }| format!("{timeline}\t{at}\t{reason}\n")).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lineage(text: &str, timeline: u32) -> Vec<(u32, u64)> {
        let spans = History::try_from(text.to_owned()).unwrap().lineage(timeline);
        assert!(spans.windows(2).all(|pair| pair[0].range.end == pair[1].range.start));
        spans.iter().map(|span| (span.timeline, span.range.start.0)).collect()
    }

    #[test]
    fn a_later_fork_overrides_an_earlier_one() {
        assert_eq!(lineage("", 1), [(1, 0)]);
        assert_eq!(lineage("1\t0/10\tno target\n\n# note\n3\t0/20\tx y\n", 5), [(1, 0), (3, 0x10), (5, 0x20)]);
        assert_eq!(lineage("1\t0/30\ta\n2\t0/40\tb\n3\t0/20\tc\n", 4), [(1, 0), (4, 0x20)]);
        assert_eq!(lineage("1\t0/30\ta\n2\t0/30\tb\n", 3), [(1, 0), (3, 0x30)]);
        for text in ["1", "x\t0/1", "1\tFFFFFFFE/FFFFFFFF", "2\t0/1\ta\n2\t0/2\tb"] {
            assert!(History::try_from(text.to_owned()).is_err(), "{text}");
        }
    }
}
