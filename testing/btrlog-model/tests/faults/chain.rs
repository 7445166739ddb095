//! Mode `chain`.

use btrlog_model::Promise::{self, *};
use btrlog_model::Sight::*;
use btrlog_model::chain::Fault::*;
use btrlog_model::chain::{Bounds, Chain, Survivors};

const ALL: [Promise; 4] = [OneValuePerLsn, AckedIsInLog, AppendedOnce, NoFalseAlarm];
const WITH_BLOBS: [Promise; 5] = [OneValuePerLsn, AckedIsInLog, AckedIsKept, AppendedOnce, NoFalseAlarm];

configurations! {
    Chain;
    three_appenders, THREE_APPENDERS = Bounds::new(&[1, 1, 1]) => ALL, [SettledByLink, SettledBySegment, BidLost];
    blobs, BLOBS = Bounds { blobs: true, tidying: true, ..Bounds::new(&[2, 1]) }
        => WITH_BLOBS, [BlobUploadedAgain, SettledBySegment, BidLost];
    old_manifest, OLD_MANIFEST = Bounds { fault: Some(ManifestBack(Survivors::Informed)), ..Bounds::new(&[2, 1]) }
        => ALL, [RefusedForObject, RefusedFromMemory];
    old_manifest_with_blobs, OLD_MANIFEST_WITH_BLOBS = Bounds { blobs: true, folding: false, ..OLD_MANIFEST }
        => WITH_BLOBS, [RefusedForObject, RefusedFromMemory];
    lost_manifest, LOST_MANIFEST = Bounds { fault: Some(LostManifest), ..Bounds::new(&[1, 1]) }
        => ALL, [RefusedForObject];
    taken_key, TAKEN_KEY = Bounds { fault: Some(TakenKey), ..Bounds::new(&[1, 1]) }
        => ALL, [RefusedForTakenKey, SwapAfterFault];

    old_manifest_and_tidying, TIDYING = Bounds { tidying: true, ..OLD_MANIFEST_WITH_BLOBS }
        => WITH_BLOBS, [RefusedForObject, BlobUploadedAgain];
}

counterexamples! {
    Chain;
    without_bid_is_settled: THREE_APPENDERS, BidIsSettled => [AppendedOnce];
    without_refused_bid_is_settled: THREE_APPENDERS, RefusedBidIsSettled => [AppendedOnce];
    without_fold_before_drop: THREE_APPENDERS, FoldBeforeDrop => [AckedIsInLog];
    without_blob_is_condemned_first: BLOBS, BlobIsCondemnedFirst => [AckedIsKept];
    without_condemned_blob_is_not_named: BLOBS, CondemnedBlobIsNotNamed => [AckedIsKept];
    without_end_is_listed: OLD_MANIFEST, EndIsListed => [AckedIsInLog, OneValuePerLsn];
    without_create_spares_objects: LOST_MANIFEST, CreateSparesObjects => [OneValuePerLsn];
    without_taken_key_is_checked: TAKEN_KEY, TakenKeyIsChecked => [AckedIsInLog];

    limit_a_running_appender_does_not_audit: Bounds { fault: Some(ManifestBack(Survivors::All)), ..OLD_MANIFEST }
        => [OneValuePerLsn];
    when_tidying_does_not_audit: Bounds { tidying_audits: false, ..TIDYING } => [AckedIsKept, OneValuePerLsn];

    unwitnessed_restore: Bounds { needs_witness: false, ..OLD_MANIFEST } => [OneValuePerLsn];
    unwitnessed_lost_manifest: Bounds { needs_witness: false, ..LOST_MANIFEST } => [OneValuePerLsn];
}
