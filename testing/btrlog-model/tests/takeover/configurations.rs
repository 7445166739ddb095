//! The configurations, each explored to the last state. Everything at once would be too large.

use std::time::Instant;

use btrlog_model::takeover::Role::{Janitor, Resumer, Writer};
use btrlog_model::takeover::Sight::*;
use btrlog_model::takeover::{Bounds, Promise, Sight};
use stateright::{Checker, Model};

use crate::{model, report};

fn explore(name: &str, bounds: Bounds) {
    let began_at = Instant::now();
    // With no cap on depth, states or time, the checker stops early only if every promise is broken.
    let checker = model(bounds, None).checker().threads(1).spawn_dfs().join();
    report(format!("{name}: {} unique states in {:.1?}", checker.unique_state_count(), began_at.elapsed()));
    assert!(checker.is_done());
    Promise::ALL.iter().for_each(|promise| checker.assert_no_discovery(promise.name()));
    bounds.sights.iter().for_each(|sight| _ = checker.assert_any_discovery(sight.name()));
}

macro_rules! configurations {
    ($($test:ident, $name:ident = $bounds:expr;)*) => {
        $(
            pub const $name: Bounds = $bounds;

            #[test]
            fn $test() {
                explore(stringify!($test), $name);
            }
        )*

        #[test]
        fn every_sight_is_asked_for() {
            for sight in Sight::ALL {
                assert!([$($name),*].iter().any(|bounds| bounds.sights.contains(sight)), "{sight:?}");
            }
        }
    };
}

configurations! {
    racing_takeovers, RACING_TAKEOVERS = Bounds {
        sights: &[ThirdEpochWritten, MinorityRecovered, MinorityDropped, DifferentEnds],
        ..Bounds::new(3, 2, &[Writer { after: 0 }, Writer { after: 1 }, Writer { after: 1 }])
    };
    racing_from_the_start, RACING_FROM_THE_START = Bounds {
        unheard_swaps: true,
        sights: &[ThirdEpochWritten, DifferentEnds],
        ..Bounds::new(3, 1, &[Writer { after: 0 }; 3])
    };
    racing_with_every_node_event, RACING_WITH_EVERY_NODE_EVENT = Bounds {
        archiving: true,
        closed_notices: true,
        wipes: 1,
        sights: &[ThirdEpochWritten, DifferentEnds, WipedNodeServes, ClosedNoticeHeard],
        ..Bounds::new(3, 1, &[Writer { after: 0 }, Writer { after: 1 }, Writer { after: 1 }])
    };
    takeover_with_archiving, TAKEOVER_WITH_ARCHIVING = Bounds {
        archiving: true,
        sights: &[RecoveryOverFloor, MinorityRecovered, MinorityDropped],
        ..Bounds::new(2, 2, &[Writer { after: 0 }, Writer { after: 1 }])
    };
    takeover_with_wipes, TAKEOVER_WITH_WIPES = Bounds {
        closed_notices: true,
        wipes: 2,
        sights: &[WipedNodeServes, ClosedNoticeHeard],
        ..Bounds::new(2, 2, &[Writer { after: 0 }, Writer { after: 1 }])
    };
    resuming_against_a_takeover, RESUMING_AGAINST_A_TAKEOVER = Bounds {
        sights: &[ThirdEpochWritten, OwnEndBeforeFullCopy, Resent, WriterFenced],
        ..Bounds::new(3, 2, &[Resumer { after: 0 }, Writer { after: 1 }])
    };
    resuming_with_archiving, RESUMING_WITH_ARCHIVING = Bounds {
        archiving: true,
        sights: &[OwnEndBeforeFullCopy, Resent],
        ..Bounds::new(2, 2, &[Resumer { after: 0 }])
    };
    two_resumers, TWO_RESUMERS = Bounds {
        unheard_swaps: true,
        sights: &[ThirdEpochWritten, Resent, WriterFenced],
        ..Bounds::new(3, 1, &[Resumer { after: 0 }, Resumer { after: 1 }])
    };
    janitor_and_resumer, JANITOR_AND_RESUMER = Bounds {
        unheard_swaps: true,
        sights: &[ThirdEpochWritten, ResumedAfterClosing],
        ..Bounds::new(3, 1, &[Resumer { after: 0 }, Janitor])
    };
    janitor_resumer_and_takeover, JANITOR_RESUMER_AND_TAKEOVER = Bounds {
        sights: &[ThirdEpochWritten, ResumedAfterClosing, DifferentEnds, WriterFenced],
        ..Bounds::new(3, 1, &[Resumer { after: 0 }, Writer { after: 1 }, Janitor])
    };
    janitor_over_three_records, JANITOR_OVER_THREE_RECORDS = Bounds {
        sights: &[MinorityRecovered, MinorityDropped],
        ..Bounds::new(1, 3, &[Writer { after: 0 }, Janitor])
    };
    takeover_of_a_batch, TAKEOVER_OF_A_BATCH = Bounds {
        batch: Some(1),
        archiving: true,
        sights: &[PartOfBatchDropped, BatchPiecedTogether, Resent, WriterFenced],
        ..Bounds::new(2, 2, &[Resumer { after: 0 }, Writer { after: 1 }])
    };
    janitor_over_a_record_and_a_batch, JANITOR_OVER_A_RECORD_AND_A_BATCH = Bounds {
        batch: Some(2),
        sights: &[PartOfBatchDropped, BatchPiecedTogether],
        ..Bounds::new(1, 3, &[Writer { after: 0 }, Janitor])
    };
}
