//! Puts a pair's events to the checker, `todc-utils`. Only the sequential model here is ours.

use std::collections::{HashMap, HashSet};

use btrlog_linearizable::{Action, Answer, Request, Values};
use todc_utils::specifications::Specification;
use todc_utils::{History, WGLChecker};

const NEVER: u64 = u64::MAX;

#[derive(Clone, Debug)]
pub struct Event {
    pub called: u64,
    pub returned: u64,
    pub server: usize,
    pub request: Request,
    pub answer: Answer,
}

impl Event {
    /// The value that it asked to have written.
    pub fn value(&self) -> Option<u64> {
        match self.request.action {
            Action::Put { value, .. } | Action::Swap { value, .. } => Some(value),
            _ => None,
        }
    }

    pub fn is_commit(&self) -> bool {
        self.value().is_some() && self.answer == Answer::Done
    }

    fn values_read(&self) -> impl Iterator<Item = u64> {
        let values = if let Answer::Saw(values) | Answer::Lagging(values) = self.answer { values } else { [None; 2] };
        values.into_iter().flatten()
    }
}

/// What becomes of reads on a replica that has waited for nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lagging {
    AreLeftOut,
    /// As if the primary had answered them. This is wrong on purpose, and the checker should say so.
    Count,
}

/// Reads and then writes, in one moment.
#[derive(Clone, Debug, Default)]
struct Step {
    read: Values,
    written: Values,
}

struct Pair;

impl Specification for Pair {
    type State = [u64; 2];
    type Operation = Step;

    fn init() -> [u64; 2] {
        [0; 2]
    }

    fn apply(step: &Step, state: &[u64; 2]) -> (bool, [u64; 2]) {
        let is_valid = [0, 1].iter().all(|&key| step.read[key].is_none_or(|value| value == state[key]));
        (is_valid, [0, 1].map(|key| step.written[key].unwrap_or(state[key])))
    }
}

/// `events` are those of one pair.
pub fn is_linearizable(events: &[Event], lagging: Lagging) -> bool {
    let seen: HashSet<_> = events.iter().flat_map(Event::values_read).collect();
    // A write of unknown outcome may take effect at any later time, so it never returns. If nobody has seen its value,
    // it is left out: to have had no effect is open to it, and each one that stayed would double the search.
    let end_of_write = |event: &Event| match event.answer {
        Answer::Done => Some((event.value()?, event.returned)),
        Answer::Unknown => Some((event.value().filter(|value| seen.contains(value))?, NEVER)),
        _ => None,
    };
    let writes: HashMap<_, _> = events.iter().filter_map(end_of_write).collect();
    // Not even a replica that lags may show a write that was refused.
    if seen.iter().any(|value| *value != 0 && !writes.contains_key(value)) {
        return false;
    }

    let mut moments = Vec::new();
    for (id, event) in events.iter().enumerate() {
        let only = |key, value| [0, 1].map(|index| (index == key).then_some(value));
        let (step, returned) = match (event.request.action, &event.answer, end_of_write(event)) {
            (Action::Put { key, value }, _, Some((_, end))) => {
                (Step { read: [None; 2], written: only(key, value) }, end)
            }
            (Action::Swap { key, expected, value }, _, Some((_, end))) => {
                (Step { read: only(key, expected), written: [Some(value); 2] }, end)
            }
            // A replica may show a commit before the primary does, so this read lasts until that commit has returned.
            (Action::GetAt { .. }, &Answer::Saw(read), _) => {
                let ends = event.values_read().filter_map(|value| writes.get(&value).copied());
                (Step { read, ..Step::default() }, ends.fold(event.returned, u64::max))
            }
            (_, &Answer::Saw(read), _) => (Step { read, ..Step::default() }, event.returned),
            (_, &Answer::Lagging(read), _) if lagging == Lagging::Count => {
                (Step { read, ..Step::default() }, event.returned)
            }
            _ => continue,
        };
        moments.push((event.called, (id, todc_utils::Action::Call(step.clone()))));
        moments.push((returned, (id, todc_utils::Action::Response(step))));
    }
    moments.sort_by_key(|(tick, _)| *tick);
    let actions: Vec<_> = moments.into_iter().map(|(_, action)| action).collect();
    actions.is_empty() || WGLChecker::<Pair>::is_linearizable(History::from_actions(actions))
}

#[test]
fn each_kind_of_wrong_history_is_rejected_and_its_right_twin_is_not() {
    use Answer::{Done, Refused, Saw, Unknown};
    let put = |value| Action::Put { key: 0, value };
    let swap = |value| Action::Swap { key: 0, expected: 0, value };
    let (get, get_at) = (Action::GetBoth, Action::GetAt { position: 1 });
    let saw = |first, second| Saw([Some(first), Some(second)]);
    // In each, one answer comes before the next call. The last is given right, and then wrong.
    let cases = [
        ("a stale read", vec![(put(1), Done), (put(2), Done)], get, saw(2, 0), saw(1, 0)),
        ("a replica that has not waited", vec![(put(1), Done)], get_at, saw(1, 0), saw(0, 0)),
        ("a refused write", vec![(put(1), Refused)], get, saw(0, 0), Answer::Lagging([Some(1), None])),
        ("a write that comes and goes", vec![(put(1), Unknown), (get, saw(1, 0))], get, saw(1, 0), saw(0, 0)),
        ("half a transaction", vec![(swap(1), Unknown), (get, saw(0, 0))], get, saw(1, 1), saw(1, 0)),
        ("two winners", vec![(swap(1), Done)], swap(2), Saw([Some(1), None]), Done),
    ];
    for (name, before, action, right, wrong) in cases {
        for (answer, is_right) in [(right, true), (wrong, false)] {
            let events = (0..).zip(before.iter().cloned().chain([(action, answer)])).map(|(at, (action, answer))| {
                Event { called: 2 * at, returned: 2 * at + 1, server: 0, request: Request { pair: 0, action }, answer }
            });
            assert_eq!(is_linearizable(&events.collect::<Vec<_>>(), Lagging::AreLeftOut), is_right, "{name}");
        }
    }
}
