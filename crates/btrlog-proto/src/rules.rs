//! Names for the safety rules, so that tests can switch one off and see the simulator's checker catch it.
//!
//! The switches exist only with the `sabotage` feature *and* debug assertions. Otherwise every rule is the constant
//! `true`, and the code behind a broken one is not compiled in.

macro_rules! rules {
    ($($(#[$doc:meta])* $rule:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Rule {
            $($(#[$doc])* $rule,)*
        }

        impl Rule {
            pub const ALL: &[Rule] = &[$(Rule::$rule,)*];
        }
    };
}

rules! {
    /// A node acknowledges only what its disk has synced.
    AckAfterSync,
    /// A record commits when a full write quorum has it.
    WriteQuorum,
    /// A record commits only after all before it.
    CommitInOrder,
    /// An epoch ends only where a full read quorum lacks a record.
    ReadQuorum,

    /// A probe seals the epoch.
    ProbeSeals,
    /// A seal survives a restart.
    SealIsJournaled,
    /// A probe is answered only when its seal is synced.
    ProbeAfterSync,
    /// A record that was evicted to the store is not absent.
    EvictedIsNotAbsent,

    /// A node that has lost its disk or its memory takes a new identity.
    NewIdentity,
    /// A bad block that a later one vouches for is damage, not a tear.
    DamageIsNotTear,
    /// What a node saved from an earlier identity is never a vote.
    RetiredIdHasNoVote,
    /// A new epoch drops the records of the old one.
    OneEpochAtATime,
    /// Only committed records go into segments.
    ArchiveOnlyCommitted,
    /// The floor rises only over records that are all in the store.
    FloorHasNoGap,
    /// Readers get only committed records.
    ReadOnlyCommitted,
    /// A conflict is never taken for our own swap having landed.
    ConflictIsNotSuccess,
    /// A writer checks that it still owns the log each time that it reads the manifest.
    OwnerIsChecked,
    /// An epoch's records are in the store before the swap that closes it.
    UploadBeforeSwap,
    /// Records that are still needed are copied before their journal blocks are reused.
    ReclaimCopies,
    /// A thread keeps a log's journal blocks until the thread that it went to has synced its own.
    OldCopyOutlivesMove,
    /// A log's state follows its records into another thread's region, so that half a move counts as none.
    StateEndsMove,
    /// After a restart, a log belongs to the region that it moved to last.
    LatestMoveWins,
    /// A tail is left alone while a swap that names it may still land.
    SweepSparesOpenTail,
    /// No trim passes a hold.
    TrimObeysHolds,

    /// A slot commits only after all before it.
    SlotsCommitInOrder,
    /// A slot that is taken counts as ours only once it has been read back.
    TakenSlotIsChecked,
    /// A `bucket` epoch ends at a seal, not merely at an empty slot.
    TakeoverSeals,
    /// Records after an empty slot are not part of the log.
    WalkStopsAtGap,
    /// A seal is never removed.
    SealIsKept,
    /// After a lost swap, the slots are walked again.
    LostSwapWalksAgain,
    /// Slots are removed only once the manifest's floor has passed them.
    FloorBeforeDelete,
    /// A follower leaves an epoch on the manifest's word, not a seal's.
    SealNeedsManifest,

    /// A bid that got no answer is settled before its records are bid again.
    BidIsSettled,
    /// Links leave the manifest only once segments hold their records.
    FoldBeforeDrop,
    /// A blob that no link names is removed only after a swap has condemned it.
    BlobIsCondemnedFirst,
    /// No bid names a condemned blob.
    CondemnedBlobIsNotNamed,
    /// A request counts for an epoch only with that epoch's nonce.
    NonceIsChecked,
    /// A node joins an epoch only once its own store shows it open.
    JoinNeedsOwnStore,
    /// A node drops an epoch only once its own store shows it closed.
    CloseNeedsOwnStore,
    /// A node drops records that a peer has archived only once its own store shows them.
    PeerFloorIsChecked,
    /// A writer takes records for archived only once its own store shows them.
    WriterChecksFloor,
    /// Recovery passes over records only if its own store shows them.
    RecoveryChecksFloor,
    /// An object past the manifest's end means that the manifest is old.
    EndIsListed,
    /// A node that knows an epoch which a closed manifest lacks means that the manifest is old.
    NodesAreAsked,
    /// Records more than a window beyond an empty slot mean that it was lost.
    GapIsNotEnd,
    /// No log is created over objects that have lost their manifest.
    CreateSparesObjects,
    /// An object that exists counts as ours only once it has been read back.
    TakenKeyIsChecked,
    /// A segment is removed for another that has its records only once that one has been checked.
    ReplacementIsChecked,
    /// A node that has forgotten a log joins no epoch by a store from before that.
    ForgettingIsCounted,
    /// A log is forgotten only once every region of the journal has erased it.
    ForgettingErasesCopies,
    /// A disk with fewer starts than the registry has is from a snapshot.
    StartsAreCounted,
    /// A journal that is shorter than peers have seen it is from a snapshot.
    PeersRecallPosition,
    /// A node that could not check its disk against the registry casts no vote.
    UncheckedNodeHasNoVote,
    /// A scan goes on to the last record that may have been acknowledged before it began.
    ScanIsWhole,
    /// A swap that is refused may have landed all the same, if a proxy has sent it twice.
    RefusedBidIsSettled,

    /// A commit point falls on the end of a batch.
    CommitEndsBatch,
    /// Recovery ends an epoch before a batch that it has found only a part of.
    EpochEndsBatch,
    /// A slot or a link has whole batches.
    SlotEndsBatch,
    /// A node that has a hole in a batch uploads none of that batch.
    FlushEndsBatch,
    /// A scan goes on to the end of a batch.
    ScanEndsBatch,
    /// A trim stops at the start of a batch.
    TrimEndsBatch,
    /// A writer's trim lands only while the log is its own.
    FencedWriterCannotTrim,
    /// A record's time is no earlier than that of the last writer's records.
    TimeIsInherited,

    /// A writer is handed out only once its predecessor's lease is over.
    LeaseIsWaitedOut,
    /// What a writer has not waited out yet, the next one must.
    GraceIsInherited,
    /// A lease counts from when its renewal was sent, not from the answer.
    LeaseCountsFromSend,
    /// Its holder stops early, since clocks drift.
    LeaseHasMargin,
    /// A lease holds only while a write quorum grants it.
    LeaseNeedsQuorum,
    /// A node tells a client that renews which of its epochs it has sealed.
    SealEndsLease,
    /// A node's grant counts only for the epochs that it remembers to be bound to the lease.
    GrantNeedsBond,
    /// A node that has restarted takes every writer for just heard.
    RestartedNodeWaits,
    /// A writer stops using its lease before it leaves an epoch.
    LeaseEndsWithEpoch,
    /// A client takes note of what rivals have written into its lease's document.
    RevocationIsHeeded,
    /// A standby takes over only from the epoch that it has found silent.
    TakeoverIsConditional,
    /// A writer is silent only if a read quorum has not heard it.
    SilenceNeedsQuorum,
    /// A writer gets time to come back from an outage that the standby has shared.
    OutageIsNotSilence,
}

#[cfg(all(feature = "sabotage", debug_assertions))]
thread_local! {
    static OFF: std::cell::Cell<Option<Rule>> = const { std::cell::Cell::new(None) };
}

/// Switches one rule off for this thread, and all others on.
#[cfg(all(feature = "sabotage", debug_assertions))]
pub fn switch_off(rule: Option<Rule>) {
    OFF.set(rule);
}

/// Refuses, so that a test of the switches cannot pass in a build that has none.
#[cfg(all(feature = "sabotage", not(debug_assertions)))]
pub fn switch_off(rule: Option<Rule>) {
    assert!(rule.is_none(), "rules can only be switched off in a build with debug assertions");
}

impl Rule {
    #[inline]
    pub fn holds(self) -> bool {
        #[cfg(all(feature = "sabotage", debug_assertions))]
        return OFF.get() != Some(self);
        #[cfg(not(all(feature = "sabotage", debug_assertions)))]
        true
    }
}
