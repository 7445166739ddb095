//! Putting records in order with bounded memory. Reclaiming space moves a journal's old records behind newer ones.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use btrlog_proto::{Lsn, RangeSet};

/// About what the map spends on an entry.
const OVERHEAD: usize = 96;

/// Records that come too early wait. If too many do, the latest are dropped, and must be offered again.
pub(super) struct InOrder<'a> {
    expected: &'a RangeSet<Lsn>,
    next: Lsn,
    waiting: BTreeMap<Lsn, Vec<u8>>,
    size: usize,
    size_max: usize,
}

impl InOrder<'_> {
    pub fn new(expected: &RangeSet<Lsn>, size_max: usize) -> InOrder<'_> {
        InOrder { expected, next: Lsn(0), waiting: BTreeMap::new(), size: 0, size_max }
    }

    /// The first record that has not been passed on.
    pub fn due(&self) -> Option<Lsn> {
        self.expected.from(self.next).first().map(|range| range.start.max(self.next))
    }

    pub fn offer(
        &mut self,
        lsn: Lsn,
        data: &[u8],
        pass_on: &mut impl FnMut(Lsn, &[u8]) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        if self.due() == Some(lsn) {
            self.next = lsn + 1;
            pass_on(lsn, data)?;
            while let Some((lsn, data)) = self.due().and_then(|due| self.waiting.remove_entry(&due)) {
                self.next = lsn + 1;
                self.size = self.size - data.len() - OVERHEAD;
                pass_on(lsn, &data)?;
            }
        } else if lsn >= self.next && self.expected.contains(lsn) && !self.waiting.contains_key(&lsn) {
            self.size += data.len() + OVERHEAD;
            self.waiting.insert(lsn, data.to_vec());
            while self.size > self.size_max
                && let Some((_, data)) = self.waiting.pop_last()
            {
                self.size -= data.len() + OVERHEAD;
            }
        }
        ControlFlow::Continue(())
    }
}

#[cfg(test)]
mod tests {
    use btrlog_proto::Rng;

    use super::*;

    #[test]
    fn any_order_comes_out_sorted_within_the_bound() {
        for seed in 0..50 {
            let (mut rng, mut expected) = (Rng::from_seed(seed), RangeSet::default());
            [Lsn(5)..Lsn(40), Lsn(50)..Lsn(60)].into_iter().for_each(|range| expected.insert(range));
            let mut offers: Vec<u64> = (1..70).chain(20..30).collect();
            offers.sort_by_cached_key(|_| rng.word());
            let size_max = rng.below(10) as usize * OVERHEAD;
            let (mut order, mut seen) = (InOrder::new(&expected, size_max), Vec::new());
            while let Some(due) = order.due() {
                for &lsn in &offers {
                    let _ = order.offer(Lsn(lsn), &[lsn as u8], &mut |lsn, data| {
                        seen.push((lsn.0, data[0]));
                        ControlFlow::Continue(())
                    });
                    assert!(order.waiting.len() * OVERHEAD <= size_max, "seed {seed}");
                }
                assert_ne!(order.due(), Some(due), "seed {seed}");
            }
            assert!(seen.into_iter().eq((5..40).chain(50..60).map(|lsn| (lsn, lsn as u8))), "seed {seed}");
        }
    }
}
