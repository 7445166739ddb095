use std::sync::Mutex;

use crate::scene::first_seed;
use btrlog_proto::rules::{self, Rule};
use btrlog_sim::{FailureKind, Simulation, Stats, simulate, simulate_failover, simulate_many};

/// Far more than any rule needs, so that no change of timing can move its first unsafe seed out of reach.
const SEARCH_LENGTH: u64 = 100_000;

/// Where the slowest searches have ended. They are tried first, so one that is out of date costs only time.
const HINTS: [(Rule, u64); 10] = [
    (Rule::PeerFloorIsChecked, 2875),
    (Rule::FloorHasNoGap, 2021),
    (Rule::ForgettingIsCounted, 1082),
    (Rule::ForgettingErasesCopies, 814),
    (Rule::RetiredIdHasNoVote, 783),
    (Rule::GapIsNotEnd, 622),
    (Rule::OldCopyOutlivesMove, 561),
    (Rule::SealNeedsManifest, 462),
    (Rule::LeaseCountsFromSend, 615),
    (Rule::RestartedNodeWaits, 242),
];

fn run(simulate: Simulation, count: u64) -> Stats {
    let seeds = first_seed()..first_seed() + count;
    println!("seeds {seeds:?}; replay one with: cargo run -p btrlog-sim --example simulate -- [--failover] SEED");
    let failed = Mutex::new(Vec::new());
    let report = |seed, failure| {
        failed.lock().unwrap().push((seed, failure));
        true
    };
    let stats = simulate_many(simulate, seeds, 2, || {}, report);
    let failed = failed.into_inner().unwrap();
    assert!(failed.is_empty(), "{failed:?}");
    stats
}

/// `.ci/quick` runs this one in place of the next.
#[test]
fn three_hundred_seeds_pass() {
    assert_eq!(run(simulate, 300).seeds, 300);
}

#[test]
fn three_thousand_seeds_pass_and_reach_every_kind_of_fault() {
    let stats = run(simulate, 3000);
    assert!(stats.fields().iter().all(|&(name, count)| count >= 50 || name.starts_with("lease_")), "{stats:?}");
}

#[test]
fn six_hundred_failover_seeds_pass() {
    let stats = run(simulate_failover, 600);
    assert!(stats.fields().iter().all(|&(name, count)| count >= 50 || !name.starts_with("lease_")), "{stats:?}");
}

#[test]
fn a_seed_replays_exactly() {
    for seed in first_seed()..first_seed() + 20 {
        assert_eq!(simulate(seed, false).unwrap(), simulate(seed, false).unwrap(), "seed {seed}");
        assert_eq!(simulate_failover(seed, false).unwrap(), simulate_failover(seed, false).unwrap(), "seed {seed}");
    }
}

#[test]
fn the_checker_catches_each_rule_being_switched_off() {
    let first_of_leases = Rule::ALL.iter().position(|&rule| rule == Rule::LeaseIsWaitedOut).unwrap();
    for (index, &rule) in Rule::ALL.iter().enumerate() {
        let simulate = if index < first_of_leases { simulate } else { simulate_failover };
        rules::switch_off(Some(rule));
        let is_unsafe = |seed: &u64| simulate(*seed, false).is_err_and(|failure| failure.kind == FailureKind::Safety);
        let hints = HINTS.into_iter().filter(|hint| hint.0 == rule).map(|hint| hint.1);
        let mut seeds = hints.chain(first_seed()..first_seed() + SEARCH_LENGTH);
        let seed = seeds.find(is_unsafe).unwrap_or_else(|| panic!("nothing went wrong without {rule:?}"));
        rules::switch_off(None);
        println!("without {rule:?}, seed {seed} is unsafe");
        assert!(simulate(seed, false).is_ok(), "seed {seed} fails with {rule:?} too");
    }
}
