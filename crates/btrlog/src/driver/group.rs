//! Which callers' records leave together.
//!
//! Each send costs a packet and a disk write on every node. So a caller holds its records back while others are sure
//! to give cause for a send soon, and never otherwise: a lone caller sends at once.

/// From this many waiting callers on, new records wait for the round trip that is under way. Two callers send as they
/// come, since each would wait only for the other.
const CROWD: usize = 3;

#[derive(Debug, Default)]
pub(super) struct Group {
    /// Callers that wait for a commit.
    waiting: usize,
    /// Whether any waiting caller has records that have not been sent.
    has_held: bool,
    /// Callers that have been woken, and have not run yet. Most will append again at once.
    waking: usize,
    /// Records have left since a log last made progress. Any progress counts, so a log that is stuck holds no other up.
    has_sent: bool,
}

impl Group {
    pub fn begin_waiting(&mut self) {
        self.waiting += 1;
    }

    pub fn hold(&mut self) {
        self.has_held = true;
    }

    pub fn wake(&mut self, callers: usize) {
        self.waiting -= callers;
        self.waking += callers;
    }

    pub fn end_waiting(&mut self, was_woken: bool) {
        match was_woken {
            true => self.waking = self.waking.saturating_sub(1),
            false => self.waiting -= 1,
        }
    }

    pub fn is_waking(&self) -> bool {
        self.waking > 0
    }

    pub fn hear_progress(&mut self) {
        self.has_sent = false;
    }

    pub fn note_send(&mut self, has_records: bool) {
        self.has_held = false;
        self.has_sent |= has_records;
    }

    /// A task that has been woken need never be polled, and must not hold the others up again and again.
    pub fn give_up_on_wakers(&mut self) {
        self.waking = 0;
    }

    /// Whether records are held back, and should stay so.
    pub fn holds(&self) -> bool {
        self.has_held && (self.is_waking() || self.has_sent && self.waiting >= CROWD)
    }

    /// Whether records are held back, and should leave.
    pub fn is_due(&self) -> bool {
        self.has_held && !self.holds()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns whether the caller sends.
    fn sync(group: &mut Group) -> bool {
        group.begin_waiting();
        group.hold();
        let sends = group.is_due();
        if sends {
            group.note_send(true);
        }
        sends
    }

    fn commit(group: &mut Group, callers: usize) {
        group.wake(callers);
        group.hear_progress();
    }

    #[test]
    fn a_lone_caller_sends_at_once_beside_a_stuck_log_too() {
        let mut group = Group::default();
        for stuck in 0..5 {
            (0..stuck).for_each(|_| group.begin_waiting());
            assert!(sync(&mut group));
            commit(&mut group, 1);
            group.end_waiting(true);
        }
    }

    #[test]
    fn a_crowd_comes_to_share_one_send() {
        let mut group = Group::default();
        assert_eq!([(); 4].map(|()| sync(&mut group)), [true, true, false, false]);
        for woken in [2, 4, 4] {
            commit(&mut group, woken);
            for left in (0..woken).rev() {
                group.end_waiting(true);
                assert_eq!(sync(&mut group), left == 0);
            }
        }
    }

    #[test]
    fn records_are_due_once_those_that_they_wait_for_have_gone() {
        let mut group = Group::default();
        (0..3).for_each(|_| _ = sync(&mut group));
        commit(&mut group, 2);
        group.end_waiting(true);
        assert!(group.holds());
        group.end_waiting(true);
        assert!(group.is_due());
    }
}
