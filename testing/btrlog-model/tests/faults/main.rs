//! Each mode keeps its promises under each fault that has a witness, and breaks one once a rule is switched off.
//!
//! The tests named `limit_…` and `unwitnessed_…` demand a counterexample with every rule on, to pin down where the
//! promises end. `docs/understanding/safety.md` lists them as remaining risks.

/// Defines a configuration, and a test that explores it to the last state.
macro_rules! configurations {
    ($world:ident; $($test:ident, $name:ident = $bounds:expr => $promises:expr, $sights:expr;)*) => {
        $(
            const $name: Bounds = $bounds;

            #[test]
            fn $test() {
                crate::explore(stringify!($test), $world::new($name), &$promises, &$sights);
            }
        )*

        pub const SIGHTS: &[&[btrlog_model::Sight]] = &[$(&$sights),*];
    };
}

macro_rules! counterexamples {
    ($world:ident; $($test:ident: $bounds:expr $(, $off:ident)? => $broken:expr;)*) => {
        $(
            // The rules have switches only in a build with debug assertions.
            #[cfg_attr(not(debug_assertions), ignore)]
            #[test]
            fn $test() {
                let off = None$(.or(Some(btrlog_proto::rules::Rule::$off)))?;
                crate::refute(stringify!($test), $world::new($bounds), off, &$broken);
            }
        )*

        pub const BROKEN: &[&[btrlog_model::Promise]] = &[$(&$broken),*];
    };
}

mod bucket;
mod chain;
mod quorum;

use std::io::Write;
use std::time::Instant;

use btrlog_model::{Check, Promise, Sight, World};
use btrlog_proto::rules::{Rule, switch_off};
use stateright::{Checker, Model};

/// Not `println!`, which the test harness hides when a test passes.
fn report(line: String) {
    std::io::stdout().write_all(format!("{line}\n").as_bytes()).unwrap();
}

fn explore(name: &str, world: impl World, promises: &[Promise], sights: &[Sight]) {
    let began_at = Instant::now();
    let check = Check { world, promises: promises.into(), sights: sights.into(), before_step: || {} };
    // With no cap on depth, states or time, the checker stops early only if every promise is broken.
    let checker = check.checker().threads(1).spawn_bfs().join();
    report(format!("{name}: {} unique states in {:.1?}", checker.unique_state_count(), began_at.elapsed()));
    assert!(checker.is_done());
    promises.iter().for_each(|promise| checker.assert_no_discovery(promise.name()));
    sights.iter().for_each(|sight| _ = checker.assert_any_discovery(sight.name()));
}

/// `--show-output` shows the counterexamples.
fn refute(name: &str, world: impl World, off: Option<Rule>, broken: &[Promise]) {
    let check = Check { world, promises: broken.into(), sights: Vec::new(), before_step: move || switch_off(off) };
    let checker = check.checker().threads(1).spawn_bfs().join();
    let describe = |promise: &Promise| {
        let steps = checker.assert_any_discovery(promise.name()).into_actions();
        println!("{promise:?}: {steps:?}");
        format!("{promise:?} in {} steps", steps.len())
    };
    let found: Vec<_> = broken.iter().map(describe).collect();
    report(format!("{name}: breaks {} ({} unique states)", found.join(", "), checker.unique_state_count()));
}

#[test]
fn every_sight_is_asked_for() {
    let asked = [quorum::SIGHTS, bucket::SIGHTS, chain::SIGHTS].concat().concat();
    Sight::ALL.iter().for_each(|sight| assert!(*sight == Sight::Nothing || asked.contains(sight), "{sight:?}"));
}

#[test]
fn every_promise_can_break() {
    let broken = [quorum::BROKEN, bucket::BROKEN, chain::BROKEN].concat().concat();
    Promise::ALL.iter().for_each(|promise| assert!(broken.contains(promise), "{promise:?}"));
}
