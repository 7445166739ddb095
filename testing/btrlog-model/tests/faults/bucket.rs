//! Mode `bucket`.

use btrlog_model::Promise::{self, *};
use btrlog_model::Sight::*;
use btrlog_model::bucket::Fault::*;
use btrlog_model::bucket::Role::*;
use btrlog_model::bucket::{Bounds, Bucket, Timing};

const ALL: [Promise; 3] = [OneValuePerLsn, AckedIsInLog, NoFalseAlarm];

configurations! {
    Bucket;
    takeover, TAKEOVER = Bounds { roadblocks: true, ..Bounds::new(2, 3, 2, &[Writer, Writer]) }
        => ALL, [WriterMeetsSeal, SlotOvertakes, FoldedSlotSealed, SwapLost, LaterEpochWritten];
    racing_takeovers, RACING_TAKEOVERS = Bounds::new(2, 2, 2, &[Closer, Writer, Fencer])
        => ALL, [SwapLost, LaterEpochWritten];
    lost_slot, LOST_SLOT = Bounds { fault: Some(LostSlot), ..Bounds::new(2, 3, 2, &[Closer, Writer]) }
        => ALL, [RefusedForGap, SwapAfterFault];
    old_manifest, OLD_MANIFEST = Bounds { fault: Some(ManifestBack), ..Bounds::new(2, 3, 2, &[Closer, Writer]) }
        => ALL, [RefusedForObject, RefusedForGap, RefusedForShortWalk, RefusedFromMemory, SwapAfterFault];
    old_manifest_and_three_clients, OLD_MANIFEST_AND_THREE_CLIENTS =
        Bounds { fault: Some(ManifestBack), ..Bounds::new(2, 2, 2, &[Writer, Writer, Fencer]) }
        => ALL, [RefusedForObject, RefusedForShortWalk, SwapAfterFault];

    restore_during_a_transition, STALE_AUDIT =
        Bounds { lsns: 2, timing: Timing::BeforeAudits, ..OLD_MANIFEST }
        => ALL, [RefusedForShortWalk, SwapAfterFault];
}

counterexamples! {
    Bucket;
    without_slots_commit_in_order: TAKEOVER, SlotsCommitInOrder => [AckedIsInLog];
    without_taken_slot_is_checked: TAKEOVER, TakenSlotIsChecked => [AckedIsInLog, OneValuePerLsn];
    without_takeover_seals: TAKEOVER, TakeoverSeals => [AckedIsInLog, OneValuePerLsn];
    without_seal_is_kept: TAKEOVER, SealIsKept => [AckedIsInLog];
    without_lost_swap_walks_again: TAKEOVER, LostSwapWalksAgain => [AckedIsInLog];
    without_floor_before_delete: TAKEOVER, FloorBeforeDelete => [AckedIsInLog];
    without_gap_is_not_end: LOST_SLOT, GapIsNotEnd => [AckedIsInLog];
    without_end_is_listed: OLD_MANIFEST, EndIsListed => [AckedIsInLog];
    when_an_audit_does_not_reread: Bounds { skips_reread: true, ..TAKEOVER } => [NoFalseAlarm];

    when_an_audit_counts_for_an_older_manifest: Bounds { trusts_older_manifest: true, ..STALE_AUDIT } => [AckedIsInLog];

    limit_a_restore_between_audit_and_swap: Bounds { timing: Timing::AnyTime, ..STALE_AUDIT } => [AckedIsInLog];

    unwitnessed_lost_slot: Bounds { needs_witness: false, ..LOST_SLOT } => [AckedIsInLog];
    unwitnessed_epoch: Bounds { needs_witness: false, ..OLD_MANIFEST_AND_THREE_CLIENTS } => [AckedIsInLog];
    unwitnessed_restore: Bounds { fault: Some(StoreBack), ..OLD_MANIFEST } => [AckedIsInLog];
}
