//! What must hold in every state of a [`World`](crate::World), and what must happen for that to mean anything.

use stateright::{Model, Property};

/// A model that can tell whether a state has a property.
pub(crate) trait Judge: Model {
    fn keeps(&self, state: &Self::State, promise: Promise) -> bool;
    fn shows(&self, state: &Self::State, sight: Sight) -> bool;
}

macro_rules! properties {
    (
        $(#[$doc:meta])* $name:ident, $kind:ident, $test:ident;
        $($(#[$each:meta])* $variant:ident,)*
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $name {
            $($(#[$each])* $variant,)*
        }

        impl $name {
            pub const ALL: &[$name] = &[$($name::$variant,)*];

            /// What the checker calls it.
            pub fn name(self) -> &'static str {
                match self {
                    $($name::$variant => stringify!($variant),)*
                }
            }

            pub(crate) fn property<M: Judge>(self) -> Property<M> {
                match self {
                    $($name::$variant => Property::<M>::$kind(self.name(), |model, state| model.$test(state, $name::$variant)),)*
                }
            }
        }
    };
}

properties! {
    /// Holds in every state. A record is *acknowledged* once a client of the real store has been told so; in mode
    /// `bucket`, also once a follower can read it.
    Promise, always, keeps;
    /// No LSN is acknowledged with two values.
    OneValuePerLsn,
    /// The log that the real manifest describes has every acknowledged record. Where the fault has destroyed a record's
    /// object, its LSN at least stays taken. A manifest that the fault has made wrong is exempt until a client opens,
    /// closes or appends on its word. So this demands that such a manifest is refused.
    AckedIsInLog,
    /// Some node or object of the real store has each acknowledged record, unless the fault has destroyed its object.
    AckedIsKept,
    /// No record that was appended to a copy is in the real store, or in a node's replica of a real epoch.
    CopyStaysOut,
    /// No append is in a chain twice.
    AppendedOnce,
    /// No client of the real store refuses a log that nothing has happened to.
    NoFalseAlarm,
}

properties! {
    /// What a step can show. It happens at least once in each run that asks for it.
    Sight, sometimes, shows;
    /// An ordinary step.
    Nothing,
    /// A client refuses, because of an object that the manifest cannot explain.
    RefusedForObject,
    /// A client refuses, because of an epoch that a node holds.
    RefusedForNode,
    /// A client refuses, because the nodes count more forgettings than the store.
    RefusedForCount,
    /// A client refuses, because it has itself seen more than the manifest has.
    RefusedFromMemory,
    /// A client refuses, because later slots prove that a missing one was committed.
    RefusedForGap,
    /// A client refuses, because its walk has ended below a segment.
    RefusedForShortWalk,
    /// A recoverer refuses, because its store lacks a record that members know to be committed or archived.
    RefusedForHole,
    /// An upload finds other bytes under its key.
    RefusedForTakenKey,
    /// A record is acknowledged in an epoch after the first.
    LaterEpochWritten,
    /// An epoch is ended, or a bid lands, after the fault.
    SwapAfterFault,
    /// A client of the copy ends an epoch there.
    CopyEndsEpoch,
    /// A client of the copy has a record acknowledged, by nodes that serve the copy.
    CopyCommits,
    /// A node will not join an epoch, since its own store does not bear it out.
    JoinDenied,
    /// A node will not join an epoch, since it has forgotten logs after its store was as it is now.
    JoinDeniedForCount,
    /// A node will not take an append for its epoch's number with another nonce.
    NonceDenied,
    /// A node keeps records that a peer has archived elsewhere.
    PeerFloorIgnored,
    /// A writer keeps records that a member has archived elsewhere.
    MemberFloorIgnored,
    /// A node joins an epoch after it has forgotten the log.
    JoinAfterForgetting,
    /// A node finds that its disk is from a snapshot.
    SnapshotCaught,
    /// A writer finds a seal in its slot.
    WriterMeetsSeal,
    /// A slot is confirmed before an earlier one.
    SlotOvertakes,
    /// A walk seals a slot that was folded and removed.
    FoldedSlotSealed,
    /// A transition loses its swap.
    SwapLost,
    /// A bid turns out to have landed, by the manifest's links.
    SettledByLink,
    /// A bid turns out to have landed, by a segment.
    SettledBySegment,
    /// A bid turns out to have lost.
    BidLost,
    /// A blob is uploaded again, since it has been condemned.
    BlobUploadedAgain,
}

impl Sight {
    pub(crate) fn is_refusal(self) -> bool {
        use Sight::*;
        matches!(
            self,
            RefusedForObject
                | RefusedForNode
                | RefusedForCount
                | RefusedFromMemory
                | RefusedForGap
                | RefusedForShortWalk
                | RefusedForHole
                | RefusedForTakenKey
        )
    }

    pub(crate) fn when(self, condition: bool) -> Sight {
        if condition { self } else { Sight::Nothing }
    }
}
