//! Conditional writes that race for one key. Exactly one may take effect.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use btrlog_store::{FailureKind, Request, Response, Version};
use bytes::Bytes;

use crate::probe::{Probe, in_parallel};
use crate::{Check, GateError, GateResult};

const WRITERS: usize = 16;
/// A round that takes longer than this overlaps with the next, so that slow losers do not add up.
const ROUND_TIME_ALONE: Duration = Duration::from_millis(100);
/// Their writes must all fit in the store's lane, or they would not race.
const ROUNDS_AT_ONCE_MAX: usize = 12;
const ROUNDS_AT_ONCE_IN_DIRECTORY_MAX: usize = 3;
/// Documents are made this many at a time, so that few have to wait out a limit on writes to one key.
const BATCH_SIZE: usize = 128;
const RETRY_DELAY: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RaceKind {
    Create,
    Swap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Answer {
    Won,
    Lost,
    /// An error or no answer: the write may have landed, or may still.
    Unknown,
}

#[derive(Debug)]
struct Attempt {
    body: Bytes,
    answer: Answer,
    time: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum RoundResult {
    OneWinner,
    /// Nothing has landed yet, and no answer says otherwise.
    Undecided,
    Violation(&'static str),
}

/// `found` is what a read showed afterwards, if the key had changed.
fn judge(kind: RaceKind, attempts: &[Attempt], found: Option<&Bytes>) -> RoundResult {
    let count = |answer| attempts.iter().filter(|attempt| attempt.answer == answer).count();
    let author = found.map(|found| attempts.iter().find(|attempt| attempt.body == found).map(|attempt| attempt.answer));
    match (count(Answer::Won), author) {
        (2.., _) => RoundResult::Violation("several writers were told that they had won"),
        (_, Some(None)) => RoundResult::Violation("the key held bytes that no writer had sent"),
        (_, Some(Some(Answer::Lost))) => RoundResult::Violation("the key held the bytes of a writer that was refused"),
        (1, Some(Some(Answer::Won))) | (0, Some(_)) => RoundResult::OneWinner,
        (1, _) => RoundResult::Violation("the key did not hold the winner's bytes"),
        (0, None) if count(Answer::Unknown) == 0 => RoundResult::Violation("every writer was refused"),
        // A log takes a refused create as proof that the key exists.
        (0, None) if kind == RaceKind::Create && count(Answer::Lost) > 0 => {
            RoundResult::Violation("a writer was told that the key existed, and it did not")
        }
        (0, None) => RoundResult::Undecided,
    }
}

#[derive(Debug, Default)]
struct Tally {
    clean: usize,
    violated: usize,
    first_violation: Option<&'static str>,
    unknown: usize,
}

#[derive(Debug)]
pub(crate) struct Races<'a> {
    probe: &'a Probe,
    check: &'a Check,
    winners: Vec<Duration>,
    losers: Vec<Duration>,
}

impl<'a> Races<'a> {
    pub fn new(probe: &'a Probe, check: &'a Check) -> Races<'a> {
        Races { probe, check, winners: Vec::new(), losers: Vec::new() }
    }

    pub fn run(&mut self, kind: RaceKind, progress: &mut dyn FnMut(usize, usize)) -> GateResult {
        let probe = self.probe;
        let Check { rounds, race_time, .. } = self.check;
        let began = Instant::now();
        let has_time = || began.elapsed() < *race_time;
        let mut tally = Tally::default();
        for first in (0..*rounds).step_by(BATCH_SIZE).take_while(|_| has_time()) {
            let batch = in_parallel(BATCH_SIZE.min(rounds - first), |index| Round::new(probe, kind, first + index))?;
            overlap(probe, &batch, &has_time, |result, attempts| {
                self.count(&mut tally, result, &attempts);
                progress(tally.clean + tally.violated, *rounds);
            })?;
        }
        let Tally { clean, violated, first_violation, unknown } = tally;
        if let Some(violation) = first_violation {
            let played = clean + violated;
            return Err(GateError::Violation(format!("{violated} of {played} rounds went wrong: {violation}")));
        }
        let unknown = if unknown > 0 { format!("; {unknown} writes got no definite answer") } else { String::new() };
        let evidence = format!("{clean} of {rounds} rounds of {WRITERS} writers had exactly one winner{unknown}");
        match clean == *rounds {
            true => Ok(evidence),
            false => Err(GateError::OutOfTime(format!("{evidence}; the rest need a --race-time above {race_time:?}"))),
        }
    }

    fn count(&mut self, tally: &mut Tally, result: RoundResult, attempts: &[Attempt]) {
        match result {
            RoundResult::OneWinner => tally.clean += 1,
            RoundResult::Undecided => {}
            RoundResult::Violation(violation) => {
                tally.violated += 1;
                tally.first_violation.get_or_insert(violation);
            }
        }
        for attempt in attempts {
            match attempt.answer {
                Answer::Won => self.winners.push(attempt.time),
                Answer::Lost => self.losers.push(attempt.time),
                Answer::Unknown => tally.unknown += 1,
            }
        }
    }

    pub fn latencies(&mut self) -> String {
        let describe = |who: &str, times: &mut [Duration]| {
            times.sort_unstable();
            match times.get(times.len() / 2).zip(times.last()) {
                Some((median, longest)) => format!("{who} waited {median:.1?} at the median and {longest:.1?} at most"),
                None => format!("no {who} were told so"),
            }
        };
        format!("{}; {}", describe("winners", &mut self.winners), describe("losers", &mut self.losers))
    }
}

/// Plays the rounds one after the other, or several at once if they are slow.
fn overlap(
    probe: &Probe,
    rounds: &[Round],
    has_time: &(impl Fn() -> bool + Sync),
    mut count: impl FnMut(RoundResult, Vec<Attempt>),
) -> GateResult<()> {
    let running_max = if probe.store.is_directory() { ROUNDS_AT_ONCE_IN_DIRECTORY_MAX } else { ROUNDS_AT_ONCE_MAX };
    thread::scope(|scope| {
        let (report, results) = mpsc::sync_channel(running_max);
        let mut running = 0;
        for round in rounds.iter().take_while(|_| has_time()) {
            let report = report.clone();
            scope.spawn(move || _ = report.send(round.play(probe, has_time)));
            running += 1;
            let ended =
                if running < running_max { results.recv_timeout(ROUND_TIME_ALONE).ok() } else { results.recv().ok() };
            for result in ended.into_iter().chain(results.try_iter()) {
                running -= 1;
                result.map(|(result, attempts)| count(result, attempts))?;
            }
        }
        drop(report);
        results.iter().try_for_each(|result| result.map(|(result, attempts)| count(result, attempts)))
    })
}

#[derive(Debug)]
struct Round {
    kind: RaceKind,
    key: String,
    /// The version that swaps race to replace. Its content is the key.
    base: Option<Version>,
}

impl Round {
    fn new(probe: &Probe, kind: RaceKind, number: usize) -> GateResult<Round> {
        let key = format!("{}-race/{number}", if kind == RaceKind::Swap { "swap" } else { "create" });
        let base = (kind == RaceKind::Swap).then(|| probe.replace(&key, None, &key)).transpose()?;
        Ok(Round { kind, key, base })
    }

    /// No write is sent twice, because its second answer would say nothing about the first. If the store puts off
    /// every writer, new ones try.
    fn play(&self, probe: &Probe, has_time: &impl Fn() -> bool) -> GateResult<(RoundResult, Vec<Attempt>)> {
        let mut attempts = Vec::new();
        loop {
            probe.check_stop()?;
            let bodies = (attempts.len()..).take(WRITERS).map(|writer| Bytes::from(format!("{} {writer}", self.key)));
            let sent: Vec<_> = bodies.map(|body| (probe.send(self.write(body.clone())), body)).collect();
            let began = Instant::now();
            for (receiver, body) in sent {
                let (answer, time) = match probe.receive(&receiver, began)? {
                    Some((Ok(Response::Exists | Response::Conflict), time)) => (Answer::Lost, time),
                    Some((Ok(_), time)) => (Answer::Won, time),
                    Some((Err(failure), _)) if failure.kind != FailureKind::Transient => return Err(failure.into()),
                    _ => (Answer::Unknown, began.elapsed()),
                };
                attempts.push(Attempt { body, answer, time });
            }
            let found = match self.kind {
                RaceKind::Create => probe.get(&self.key)?,
                RaceKind::Swap => probe.load(&self.key)?.map(|(body, _)| body).filter(|body| *body != self.key),
            };
            let result = judge(self.kind, &attempts, found.as_ref());
            if result != RoundResult::Undecided || !has_time() {
                return Ok((result, attempts));
            }
            thread::sleep(RETRY_DELAY);
        }
    }

    fn write(&self, body: Bytes) -> Request {
        match self.kind {
            RaceKind::Create => Request::Create { key: self.key.clone(), body: vec![body] },
            RaceKind::Swap => Request::Swap { key: self.key.clone(), expected: self.base.clone(), body },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A writer is a letter: `w` won, `l` lost, `u` unknown. The key holds the bytes of the one at `found`.
    fn rule(kind: RaceKind, writers: &str, found: Option<usize>) -> RoundResult {
        let body = |index: usize| Bytes::from(index.to_string());
        let attempt = |(index, letter)| {
            let answer = [Answer::Won, Answer::Lost, Answer::Unknown]["wlu".find::<char>(letter).unwrap()];
            Attempt { body: body(index), answer, time: Duration::ZERO }
        };
        judge(kind, &writers.char_indices().map(attempt).collect::<Vec<_>>(), found.map(body).as_ref())
    }

    #[test]
    fn an_unknown_outcome_is_neither_a_win_nor_a_loss() {
        for kind in [RaceKind::Create, RaceKind::Swap] {
            for (writers, found) in [("wll", 0), ("wlu", 0), ("ull", 0), ("uuu", 2)] {
                assert_eq!(rule(kind, writers, Some(found)), RoundResult::OneWinner, "{writers}");
            }
            assert_eq!(rule(kind, "uuu", None), RoundResult::Undecided);
        }
        assert_eq!(rule(RaceKind::Swap, "ull", None), RoundResult::Undecided);
    }

    #[test]
    fn answers_must_agree_with_the_key() {
        let cases = [("wwl", Some(0)), ("wll", Some(1)), ("wlu", Some(2)), ("ull", Some(1)), ("wll", Some(9))];
        for (writers, found) in cases.into_iter().chain([("wll", None), ("lll", None)]) {
            for kind in [RaceKind::Create, RaceKind::Swap] {
                assert!(matches!(rule(kind, writers, found), RoundResult::Violation(_)), "{writers} {found:?}");
            }
        }
        assert!(matches!(rule(RaceKind::Create, "ull", None), RoundResult::Violation(_)));
    }
}
