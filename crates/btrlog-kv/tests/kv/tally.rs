//! Counts of what a random test has reached.

use std::collections::BTreeMap;

#[derive(Clone, Debug, Default)]
pub struct Tally(BTreeMap<&'static str, u64>);

impl Tally {
    pub fn add(&mut self, what: &'static str, count: u64) {
        *self.0.entry(what).or_default() += count;
    }

    pub fn note(&mut self, what: &'static str, has_happened: bool) {
        self.add(what, has_happened.into());
    }

    pub fn merge(&mut self, other: &Tally) {
        other.0.iter().for_each(|(what, count)| self.add(what, *count));
    }

    pub fn count(&self, what: &str) -> u64 {
        self.0.get(what).copied().unwrap_or(0)
    }

    #[track_caller]
    pub fn require(&self, least: u64, cases: &[&str]) {
        for case in cases {
            assert!(self.0.get(case).is_some_and(|&count| count >= least), "fewer than {least} {case}: {self:#?}");
        }
    }
}
