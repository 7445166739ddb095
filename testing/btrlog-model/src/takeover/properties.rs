//! What must hold in every state, and what must be reached for that to mean anything.

use btrlog_proto::format::document::Document;
use btrlog_proto::format::manifest::Standing;
use stateright::Property;

use super::client::{Phase, Prepared};
use super::model::Takeover;
use super::state::State;
use crate::records::{NODES, Records, small, stamp};

macro_rules! properties {
    ($(#[$doc:meta])* $name:ident, $kind:ident: $($(#[$each:meta])* $variant:ident => $test:expr,)*) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name {
            $($(#[$each])* $variant,)*
        }

        impl $name {
            pub const ALL: &[$name] = &[$($name::$variant,)*];

            /// What the checker calls it.
            pub fn name(self) -> &'static str {
                self.property().name
            }

            pub(crate) fn property(self) -> Property<Takeover> {
                match self {
                    $($name::$variant => Property::$kind(stringify!($variant), |_, state| $test(state)),)*
                }
            }
        }
    };
}

properties! {
    /// Holds in every state of every run.
    Promise, always:
    /// All that was ever acknowledged, readable or archived at one LSN is the same.
    OneValuePerLsn => one_value_per_lsn,
    /// No writer commits beyond the recorded end of its epoch, before or after that end is recorded.
    AckedIsWithinEnd => acked_is_within_end,
    /// Once an epoch is closed, the store alone has every record that its writer committed.
    AckedIsStored => acked_is_stored,
    /// Each epoch begins where the last ended, and the store has all below an end or a floor.
    NoGap => no_gap,
    /// What can be read from a node or a segment was committed by its writer, and is within its epoch.
    OnlyCommittedIsShown => only_committed_is_shown,
    /// No commit point and no end of an epoch lies within a batch.
    BatchIsWhole => batch_is_whole,
    /// Nothing happens that the shipped code reports as corruption: a watermark beyond a recovered end, two records
    /// for one LSN on a node, an epoch that begins below its writer's commit point, an inconsistent manifest, a
    /// manifest that a node takes for another history's.
    NoAlarm => no_alarm,
}

properties! {
    /// Is reached in some state of each run that asks for it.
    Sight, sometimes:
    /// A record is committed in the third epoch.
    ThirdEpochWritten => third_epoch_written,
    /// An epoch is closed with a record that only one member ever had.
    MinorityRecovered => minority_recovered,
    /// An epoch is closed just before a record that only one member ever had.
    MinorityDropped => minority_dropped,
    /// An epoch is closed before a batch whose first record every member has.
    PartOfBatchDropped => part_of_batch_dropped,
    /// An epoch is closed with a batch that no member has whole.
    BatchPiecedTogether => batch_pieced_together,
    /// Two recoverers of one epoch are ready to swap in different ends.
    DifferentEnds => different_ends,
    /// A recoverer skips to a floor, and finds a record beyond it.
    RecoveryOverFloor => recovery_over_floor,
    /// A writer ends its epoch before a record that every member has, which no recovery would do.
    OwnEndBeforeFullCopy => own_end_before_full_copy,
    /// A writer commits a record that was cut off from its last epoch, while a member still has the old copy.
    Resent => resent,
    /// One client closes an epoch, and its writer goes on to commit in the next.
    ResumedAfterClosing => resumed_after_closing,
    /// A writer finds that another has the log.
    WriterFenced => writer_fenced,
    /// A wiped node holds a record of a later epoch.
    WipedNodeServes => wiped_node_serves,
    /// A node has heard that its epoch is closed.
    ClosedNoticeHeard => closed_notice_heard,
}

/// Each closed epoch with its end.
fn closed(state: &State) -> impl Iterator<Item = (u8, u8)> {
    state.manifest.closed.iter().map(|closed| (small(closed.epoch.0), small(closed.ending.end.0)))
}

fn one_value_per_lsn(state: &State) -> bool {
    state.shown.iter().all(|values| values.count_ones() <= 1)
}

fn acked_is_within_end(state: &State) -> bool {
    closed(state).all(|(epoch, end)| state.writers(epoch).all(|(_, commit)| commit <= end))
}

fn acked_is_stored(state: &State) -> bool {
    closed(state).all(|(epoch, _)| {
        let first = state.first(epoch);
        state.writers(epoch).all(|(writer, commit)| (first..=commit).all(|at| state.stored(epoch, at) == Some(writer)))
    })
}

fn no_gap(state: &State) -> bool {
    let is_stored = |epoch, last| (state.first(epoch)..=last).all(|at| state.stored(epoch, at).is_some());
    let follows = |epoch| Some(state.first(epoch) - 1) == if epoch == 1 { Some(0) } else { state.end(epoch - 1) };
    state.epochs().all(follows)
        && closed(state).all(|(epoch, end)| is_stored(epoch, end))
        && state.images().all(|image| is_stored(image.epoch, image.floor))
}

fn only_committed_is_shown(state: &State) -> bool {
    let is_committed = |epoch, records: Records| {
        records.iter().all(|(at, writer)| {
            Some(at) <= state.clients[usize::from(writer)].commits[epoch]
                && state.end(epoch).is_none_or(|end| at <= end)
        })
    };
    state.epochs().all(|epoch| is_committed(epoch, state.segments[epoch]))
        && state.images().all(|image| is_committed(image.epoch, state.readable(image)))
}

fn batch_is_whole(state: &State) -> bool {
    let commits = state.epochs().flat_map(|epoch| state.writers(epoch));
    commits.chain(closed(state)).all(|(_, last)| !state.batch.is_split_after(last))
}

fn no_alarm(state: &State) -> bool {
    !state.has_alarm
        && state.nodes.iter().all(|node| !node.is_contradicted)
        && state.manifest.is_consistent()
        && state.images().all(|image| state.standing(image.epoch, image.commit) != Standing::Foreign)
}

/// The writers that have committed a record in `epoch`, which need not have been opened.
fn committers(state: &State, epoch: u8) -> impl Iterator<Item = u8> {
    let writers = (epoch <= state.last_epoch()).then(|| state.writers(epoch)).into_iter().flatten();
    writers.filter(move |&(_, commit)| commit >= state.first(epoch)).map(|(writer, _)| writer)
}

/// How many members have ever had a record, if every one of them can still tell.
fn copies(state: &State, epoch: u8, at: u8) -> Option<usize> {
    let witnesses = || state.images().filter(|image| image.epoch == epoch && !image.closed && image.floor < at);
    (witnesses().count() == NODES).then(|| witnesses().filter(|image| image.records.get(at).is_some()).count())
}

/// The endings that were found by probing, each with its epoch.
fn recovered(state: &State) -> impl Iterator<Item = (u8, Prepared)> {
    state.clients.iter().filter_map(|client| match client.phase {
        Phase::Loaded(loaded, Some(prepared)) if small(loaded.epoch.0) != client.epoch => {
            Some((small(loaded.epoch.0), prepared))
        }
        _ => None,
    })
}

fn third_epoch_written(state: &State) -> bool {
    committers(state, 3).next().is_some()
}

fn minority_recovered(state: &State) -> bool {
    closed(state).any(|(epoch, end)| copies(state, epoch, end) == Some(1))
}

fn minority_dropped(state: &State) -> bool {
    closed(state).any(|(epoch, end)| copies(state, epoch, end + 1) == Some(1))
}

fn part_of_batch_dropped(state: &State) -> bool {
    closed(state)
        .any(|(epoch, end)| state.batch.is_split_after(end + 1) && copies(state, epoch, end + 1) == Some(NODES))
}

fn batch_pieced_together(state: &State) -> bool {
    let has_both = |first| state.images().any(|image| image.records.reach(first - 1) > first);
    closed(state).any(|(epoch, end)| {
        state.batch.0.is_some_and(|first| end == first + 1 && copies(state, epoch, first).is_some() && !has_both(first))
    })
}

fn different_ends(state: &State) -> bool {
    recovered(state).any(|(epoch, one)| recovered(state).any(|(of, other)| of == epoch && one.end != other.end))
}

fn recovery_over_floor(state: &State) -> bool {
    recovered(state).any(|(_, prepared)| prepared.has_skipped && prepared.tail != Records::default())
}

/// Whether the writer of `epoch` has committed a record in the next.
fn has_resumed(state: &State, epoch: u8) -> bool {
    committers(state, epoch + 1).any(|writer| state.clients[usize::from(writer)].commits[epoch].is_some())
}

fn own_end_before_full_copy(state: &State) -> bool {
    closed(state).any(|(epoch, end)| copies(state, epoch, end + 1) == Some(NODES))
}

fn resent(state: &State) -> bool {
    let is_left = |epoch, at| state.images().any(|image| image.epoch == epoch && image.records.get(at).is_some());
    closed(state).any(|(epoch, end)| is_left(epoch, end + 1) && has_resumed(state, epoch))
}

fn resumed_after_closing(state: &State) -> bool {
    closed(state).any(|(epoch, _)| {
        let closer = state.manifest.closed_epoch(stamp(epoch).epoch).map(|closed| small(closed.operation.0));
        state.writers(epoch).all(|(writer, _)| Some(writer) != closer) && has_resumed(state, epoch)
    })
}

fn writer_fenced(state: &State) -> bool {
    state.clients.iter().any(|client| client.phase == Phase::Fenced)
}

fn wiped_node_serves(state: &State) -> bool {
    state.nodes.iter().any(|node| node.wiped_in > 0 && node.image.is_some_and(|it| it.records != Records::default()))
}

fn closed_notice_heard(state: &State) -> bool {
    state.images().any(|image| image.closed)
}
