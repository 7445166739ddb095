//! Mode `quorum`.

use btrlog_model::Promise::{self, *};
use btrlog_model::Sight::*;
use btrlog_model::quorum::Fault::{self, LostSegment, ManifestBack, Snapshot, StoreBack};
use btrlog_model::quorum::Role::*;
use btrlog_model::quorum::{Bounds, Flaw, Quorum, Witness};

const ALL: [Promise; 4] = [OneValuePerLsn, AckedIsInLog, AckedIsKept, NoFalseAlarm];
const WITH_COPY: [Promise; 5] = [OneValuePerLsn, AckedIsInLog, AckedIsKept, CopyStaysOut, NoFalseAlarm];

const fn archiving(bounds: Bounds) -> Bounds {
    Bounds { archiving: true, ..bounds }
}

const fn snapshot(witness: Witness) -> Bounds {
    Bounds::new(2, 2, &[Writer, Writer], Snapshot(witness))
}

configurations! {
    Quorum;
    client_on_a_copy, CLIENT_ON_A_COPY =
        archiving(Bounds::new(2, 2, &[Writer, Writer, WriterOnCopy], Fault::Copy { moves: 0 }))
        => WITH_COPY, [CopyEndsEpoch, JoinDenied, NonceDenied, LaterEpochWritten];
    node_on_a_copy, NODE_ON_A_COPY = archiving(Bounds::new(1, 2, &[Writer, Fencer], Fault::Copy { moves: 1 }))
        => ALL, [PeerFloorIgnored, RefusedForHole, SwapAfterFault];
    node_on_a_copy_and_a_resumer, NODE_ON_A_COPY_AND_A_RESUMER =
        archiving(Bounds::new(2, 2, &[Resumer], Fault::Copy { moves: 1 }))
        => ALL, [MemberFloorIgnored, SwapAfterFault];
    client_and_node_on_a_copy, CLIENT_AND_NODE_ON_A_COPY =
        archiving(Bounds::new(2, 1, &[Writer, Writer, WriterOnCopy], Fault::Copy { moves: 1 }))
        => WITH_COPY, [CopyEndsEpoch, SwapAfterFault, LaterEpochWritten];
    // With two nodes on the copy, it may have a record's only copies.
    quorum_on_a_copy, QUORUM_ON_A_COPY = Bounds::new(2, 1, &[Writer, Writer, WriterOnCopy], Fault::Copy { moves: 2 })
        => [OneValuePerLsn, AckedIsInLog, CopyStaysOut], [CopyCommits, RefusedForNode];
    manifest_put_back, MANIFEST_PUT_BACK = Bounds::new(3, 2, &[Writer, Writer, Writer], ManifestBack)
        => ALL, [RefusedForObject, RefusedForNode, SwapAfterFault, LaterEpochWritten];
    store_put_back, STORE_PUT_BACK = archiving(Bounds::new(2, 2, &[Writer, Writer], StoreBack))
        => ALL, [RefusedForNode, RefusedForHole, SwapAfterFault];
    store_put_back_after_forgetting, STORE_PUT_BACK_AFTER_FORGETTING = Bounds {
        forgetting: true,
        ..Bounds::new(2, 1, &[Writer, Fencer, Writer], StoreBack)
    } => ALL, [RefusedForCount, RefusedForNode, JoinDeniedForCount, JoinAfterForgetting];
    // The manifest is acted on, but the nodes take no record for the epoch that it opens.
    unheard_inquiry, UNHEARD_INQUIRY = Bounds { heard: 0, ..Bounds::new(1, 2, &[Writer, Writer], StoreBack) }
        => [OneValuePerLsn, AckedIsKept], [NonceDenied];
    lost_segment, LOST_SEGMENT = archiving(Bounds::new(2, 2, &[Resumer, Writer], LostSegment))
        => ALL, [RefusedForHole, SwapAfterFault];
    snapshot_of_an_earlier_run, SNAPSHOT_OF_AN_EARLIER_RUN = snapshot(Witness::Registry)
        => ALL, [SnapshotCaught, SwapAfterFault];
    snapshot_of_the_last_run, SNAPSHOT_OF_THE_LAST_RUN = snapshot(Witness::Peers)
        => ALL, [SnapshotCaught, SwapAfterFault];
    snapshot_in_an_outage, SNAPSHOT_IN_AN_OUTAGE = Bounds { writers_survive: false, ..snapshot(Witness::LateRegistry) }
        => ALL, [SnapshotCaught, SwapAfterFault];

    own_ending, OWN_ENDING = Bounds::new(2, 2, &[Resumer, Writer], ManifestBack)
        => ALL, [RefusedForNode, RefusedFromMemory, SwapAfterFault];
    manifest_put_back_after_forgetting, FORGOTTEN_EPOCH =
        Bounds { fault: ManifestBack, writers_survive: false, ..STORE_PUT_BACK_AFTER_FORGETTING }
        => ALL, [JoinAfterForgetting, SwapAfterFault];
}

counterexamples! {
    Quorum;
    without_nonce_is_checked: CLIENT_ON_A_COPY, NonceIsChecked => [CopyStaysOut];
    without_nonce_is_checked_after_a_restore: UNHEARD_INQUIRY, NonceIsChecked => [OneValuePerLsn];
    without_join_needs_own_store: CLIENT_ON_A_COPY, JoinNeedsOwnStore => [AckedIsKept];
    without_close_needs_own_store: CLIENT_ON_A_COPY, CloseNeedsOwnStore => [AckedIsKept];
    without_peer_floor_is_checked: NODE_ON_A_COPY, PeerFloorIsChecked => [AckedIsKept];
    without_writer_checks_floor: NODE_ON_A_COPY_AND_A_RESUMER, WriterChecksFloor => [AckedIsInLog];
    without_recovery_checks_floor: NODE_ON_A_COPY, RecoveryChecksFloor => [AckedIsInLog];
    without_nodes_are_asked: STORE_PUT_BACK, NodesAreAsked => [AckedIsInLog];
    without_forgetting_is_counted: STORE_PUT_BACK_AFTER_FORGETTING, ForgettingIsCounted => [AckedIsInLog];
    without_starts_are_counted: SNAPSHOT_OF_AN_EARLIER_RUN, StartsAreCounted => [AckedIsInLog];
    without_peers_recall_position: SNAPSHOT_OF_THE_LAST_RUN, PeersRecallPosition => [AckedIsInLog];
    without_unchecked_node_has_no_vote: SNAPSHOT_IN_AN_OUTAGE, UncheckedNodeHasNoVote => [AckedIsInLog];

    when_an_own_ending_asks_no_node: Bounds { flaw: Some(Flaw::OpenEpochIsTrusted), ..OWN_ENDING } => [AckedIsInLog];
    when_a_node_forgets_unseen:
        Bounds { flaw: Some(Flaw::ForgetsUnseen), ..STORE_PUT_BACK_AFTER_FORGETTING } => [AckedIsInLog];
    when_a_node_forgets_beside_a_tail:
        Bounds { flaw: Some(Flaw::ForgetsBesideTail), ..FORGOTTEN_EPOCH } => [AckedIsInLog];

    limit_an_unchecked_node_forgets_a_seal: snapshot(Witness::LateRegistry) => [AckedIsInLog, OneValuePerLsn];

    unwitnessed_restore: UNHEARD_INQUIRY => [AckedIsInLog];
    unwitnessed_snapshot: snapshot(Witness::Nobody) => [AckedIsInLog];
}
