//! A resize keeps states that real processes show only for a moment: seals, holes, stale copies and erased logs.

use std::borrow::Cow;
use std::collections::BTreeMap;

use btrlog_io::AlignedBuffer;
use btrlog_proto::format::manifest::{Member, OpenEpoch};
use btrlog_proto::format::name::LogName;
use btrlog_proto::journal::{self, Entry, LogState};
use btrlog_proto::node::Replica;
use btrlog_proto::wire::Assignment;
use btrlog_proto::{Epoch, LogId, Lsn, NodeId, Nonce, Pool, RecordBuffer};

use super::*;
use crate::journal::{identify, open};
use btrlog_proto::format::content::Content;

/// Each log's state, and its encoded records.
type Logs = BTreeMap<LogId, (LogState, Vec<(Lsn, Vec<u8>)>)>;

fn random_replica(log: LogId, rng: &mut Rng) -> (Replica, Vec<(Lsn, Vec<u8>)>) {
    let member = Member { id: NodeId(rng.word()), address: ([127, 0, 0, 1], 7).into(), zone: None };
    let (id, epoch, nonce) = (member.id, Epoch(2 + rng.below(9)), Nonce(rng.word()));
    let open = OpenEpoch { epoch, nonce, first: Lsn(1), members: vec![member], write_quorum: 1 };
    let mut replica = Replica::new(log, Assignment { name: LogName::new("a").unwrap(), open }, id);
    let state = &mut replica.state;
    (state.sealed, state.moves) = (rng.below(2) == 0, 1 + rng.below(3) as u32);
    (state.floor, state.commit) = (Lsn(rng.below(10)), Lsn(10 + rng.below(10)));
    let mut records = Vec::new();
    for lsn in (1..30).map(Lsn) {
        if rng.below(5) > 0 {
            let payload = vec![rng.word() as u8; rng.below(9000) as usize];
            replica.records.push(
                &mut Pool::default(),
                replica.state.stamp(),
                lsn,
                Content::of(&payload),
                Default::default(),
            );
            records.push((lsn, replica.records.run(lsn..lsn + 1, 0).unwrap().bytes.to_vec()));
        }
    }
    if rng.below(4) == 0 {
        replica.close(None);
    }
    records.retain(|(lsn, _)| *lsn > replica.state.floor && !replica.state.closed);
    (replica, records)
}

fn entries<'a>(state: LogState, records: &'a RecordBuffer) -> impl Iterator<Item = Entry<'a>> {
    let (stamp, commit) = (state.stamp(), state.commit);
    let runs = (1..30).filter_map(|lsn| records.run(Lsn(lsn)..Lsn(lsn + 1), 0));
    // Only the records tell the latest commit.
    let state = if records.size() > 0 { LogState { commit: state.floor, ..state } } else { state };
    std::iter::once(Entry::State(Cow::Owned(state))).chain(runs.map(move |run| Entry::Records { stamp, commit, run }))
}

fn logs_of(opened: &Opened) -> Logs {
    let mut logs = Logs::new();
    for log in opened.regions.iter().flat_map(|region| region.replay.kept()) {
        let mut buffer = RecordBuffer::default();
        for entry in log.entries() {
            if let Entry::Records { run, .. } = entry {
                buffer.insert(&mut Pool::default(), run);
            }
        }
        let record = |lsn| Some((lsn, buffer.run(lsn..lsn + 1, 0)?.bytes.to_vec()));
        let records = (1..30).map(Lsn).filter_map(record).collect();
        assert!(logs.insert(log.state.log, (log.state, records)).is_none());
    }
    logs
}

#[test]
fn a_resize_keeps_every_state_revives_no_old_one_and_lowers_no_position() {
    const SEED: u64 = 11;
    println!("seed {SEED}");
    let (root, mut rng) = (tempfile::tempdir().unwrap(), Rng::from_seed(SEED));
    let directory = Directory::lock(root.path(), None).unwrap();
    let start = |threads: usize| {
        let mut config = Config::new("unused", root.path(), ([127, 0, 0, 1], 0).into());
        (config.threads, config.journal_size) = (Some(threads), Some(threads as u64 * JOURNAL_SIZES.start()));
        let rng = &mut btrlog_store::new_rng().unwrap();
        let mut identity = identify(&directory, &config, rng).unwrap();
        let mut opened = open(&directory, &config, &mut identity, rng).unwrap();
        if let Some(plan) = plan(&directory, &config, &identity, &opened, rng).unwrap() {
            opened = plan.run(&directory, &mut identity, opened).unwrap();
        }
        assert_eq!((opened.regions.len(), directory.read_identity().unwrap().as_ref()), (threads, Some(&identity)));
        (opened, identity)
    };

    let replicas: Vec<_> = (1..=60).map(|log| random_replica(LogId(log), &mut rng)).collect();
    let (mut expected, mut regions) = (Logs::new(), [Vec::new(), Vec::new()]);
    for (Replica { state, records }, held) in &replicas {
        let home = rng.below(2) as usize;
        regions[home].extend(entries(state.clone(), records));
        let before_its_move = LogState { sealed: false, moves: state.moves - 1, ..state.clone() };
        regions[1 - home].extend(entries(before_its_move, records));
        if rng.below(4) == 0 {
            regions.iter_mut().for_each(|region| region.push(Entry::Erased(state.log)));
        } else {
            expected.insert(state.log, (state.clone(), held.clone()));
        }
    }
    let (opened, mut identity) = start(2);
    let (disk, mut buffer) = (opened.disk.unwrap(), AlignedBuffer::zeroed(1 << 20));
    for (((offset, geometry), entries), position) in
        identity.journal.as_ref().unwrap().regions().zip(regions).zip([0, 1 << 30])
    {
        journal::fill(geometry, position, entries.into_iter(), &mut buffer, |at, bytes| disk.write(offset + at, bytes))
            .unwrap();
    }
    drop(disk);
    (identity.starts, identity.forgettings) = (5, 7);
    directory.write_identity(&identity).unwrap();

    let mut furthest = 1 << 30;
    for threads in [1, 3, 2] {
        let (opened, now) = start(threads);
        assert!(logs_of(&opened) == expected, "with {threads} threads");
        assert_eq!(Identity { journal: None, ..now }, Identity { journal: None, ..identity.clone() });
        assert!(opened.positions().iter().all(|&position| position > furthest));
        furthest = opened.positions().into_iter().max().unwrap();
    }
}
