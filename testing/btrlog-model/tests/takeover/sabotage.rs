//! With one thing wrong, a configuration that otherwise passes has a counterexample.

use btrlog_model::takeover::Promise::*;
use btrlog_model::takeover::{Bounds, Flaw, Promise};
use btrlog_proto::rules::Rule;
use stateright::{Checker, HasDiscoveries, Model};

use crate::configurations::*;
use crate::{model, report};

fn refute(name: &str, bounds: Bounds, off: Option<Rule>, broken: &[Promise]) {
    let wanted = HasDiscoveries::AllOf(broken.iter().map(|promise| promise.name()).collect());
    let checker = model(bounds, off).checker().threads(1).finish_when(wanted).spawn_bfs().join();
    let describe = |promise: &Promise| {
        format!("{promise:?} in {} steps", checker.assert_any_discovery(promise.name()).into_actions().len())
    };
    let found: Vec<_> = broken.iter().map(describe).collect();
    report(format!("{name}: breaks {} ({} unique states)", found.join(", "), checker.unique_state_count()));
}

macro_rules! counterexamples {
    ($($test:ident: $bounds:expr, $off:expr => $broken:expr;)*) => {
        $(
            #[test]
            fn $test() {
                refute(stringify!($test), $bounds, $off, &$broken);
            }
        )*

        #[test]
        fn every_promise_can_break() {
            for promise in Promise::ALL {
                assert!($($broken.contains(promise))||*, "{promise:?}");
            }
        }
    };
}

const fn with(flaw: Flaw, bounds: Bounds) -> Bounds {
    Bounds { flaw: Some(flaw), ..bounds }
}

counterexamples! {
    without_write_quorum: RACING_TAKEOVERS, Some(Rule::WriteQuorum)
        => [AckedIsWithinEnd, AckedIsStored, OnlyCommittedIsShown, OneValuePerLsn];
    without_commit_in_order: RACING_TAKEOVERS, Some(Rule::CommitInOrder) => [AckedIsWithinEnd, AckedIsStored];
    without_read_quorum: RACING_TAKEOVERS, Some(Rule::ReadQuorum) => [AckedIsWithinEnd, AckedIsStored];
    // No record is lost: a floor is also a watermark, so recovery refuses to end below it, and reports corruption.
    without_evicted_is_not_absent: TAKEOVER_WITH_ARCHIVING, Some(Rule::EvictedIsNotAbsent) => [NoAlarm];
    without_owner_is_checked: TWO_RESUMERS, Some(Rule::OwnerIsChecked) => [OneValuePerLsn, NoAlarm];
    without_commit_ends_batch: TAKEOVER_OF_A_BATCH, Some(Rule::CommitEndsBatch) => [BatchIsWhole, AckedIsWithinEnd];
    without_epoch_ends_batch: TAKEOVER_OF_A_BATCH, Some(Rule::EpochEndsBatch) => [BatchIsWhole];
    when_a_probe_does_not_seal: with(Flaw::ProbeDoesNotSeal, RACING_TAKEOVERS), None => [AckedIsWithinEnd];
    when_a_wipe_keeps_the_identity: with(Flaw::WipeKeepsIdentity, TAKEOVER_WITH_WIPES), None => [AckedIsStored];
    when_a_floor_skips_holes: with(Flaw::FloorSkipsHoles, TAKEOVER_WITH_ARCHIVING), None => [NoGap];
}
