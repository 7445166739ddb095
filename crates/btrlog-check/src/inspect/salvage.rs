//! One log's records out of a journal.

use std::ops::ControlFlow;

use btrlog_proto::format::record::{Record, Stamp};
use btrlog_proto::journal::{Entry, Holding};
use btrlog_proto::{ErrorKind, LogId, Lsn, Result};

use super::in_order::InOrder;
use super::{Journal, Salvaged, Sink, show_ranges};

/// With more records out of order than this, the region is read again.
const WAITING_SIZE_MAX: usize = 64 << 20;

pub(super) fn records(journal: &Journal, log: Option<&str>, sink: Sink<'_>) -> Result<Vec<String>> {
    let Some((id, holding)) = choose(journal, log)? else { return Ok(vec!["the journal holds no records".into()]) };
    let wanted = Stamp { log: id, epoch: holding.epoch };
    let mut order = InOrder::new(&holding.held, WAITING_SIZE_MAX);
    let mut pass_on = |lsn, encoded: &[u8]| {
        let record = Record::parse(encoded).expect("only whole records are offered");
        sink(Salvaged { lsn, epoch: holding.epoch, record, is_known_committed: Some(lsn <= holding.commit) })
    };
    while let Some(due) = order.due() {
        let pass = journal.regions[holding.region].recover(&journal.source, |entry| match entry {
            Entry::Records { stamp, run, .. } if stamp == wanted => {
                run.records().try_for_each(|(lsn, record)| order.offer(lsn, record.encoded(), &mut pass_on))
            }
            _ => ControlFlow::Continue(()),
        })?;
        if pass.is_none() {
            break;
        }
        if order.due() == Some(due) {
            let message = format!("record {due} has left the journal as it was read; stop its node first");
            return Err(ErrorKind::Conflict.because(message));
        }
    }
    Ok(warnings(holding))
}

/// A name may stand for several logs, since a journal remembers deleted ones.
fn choose<'a>(journal: &'a Journal, log: Option<&str>) -> Result<Option<(LogId, &'a Holding)>> {
    let name = |holding: &'a Holding| holding.state.as_ref().map(|state| state.assignment.name.as_str());
    let logs = journal.logs.iter().map(|(id, holding)| (*id, holding));
    let named: Vec<_> =
        logs.filter(|(id, it)| log.is_none_or(|log| name(it) == Some(log) || log.parse() == Ok(*id))).collect();
    let holding: Vec<_> = named.iter().filter(|(_, it)| !it.held.ranges().is_empty()).collect();
    match (&holding[..], log) {
        ([one], _) => Ok(Some(**one)),
        ([], None) => Ok(None),
        ([], Some(log)) => named.first().copied().map(Some).ok_or_else(|| {
            ErrorKind::NotFound.because(format!("the journal has no log {log:?}; drop --records to see those it has"))
        }),
        (several, _) => {
            let show = |(id, it): &&(LogId, &'a Holding)| match name(it).filter(|_| log.is_none()) {
                Some(name) => format!("{name:?}"),
                None => id.to_string(),
            };
            let count = several.len();
            let some = several.iter().take(5).map(show).collect::<Vec<_>>().join(", ");
            Err(ErrorKind::Invalid.because(format!(
                "{count} logs have records in the journal; choose with --log, for example from {some}"
            )))
        }
    }
}

fn warnings(holding: &Holding) -> Vec<String> {
    let mut warnings = Vec::new();
    let floor = holding.state.as_ref().map(|state| state.floor);
    let Some(last) = holding.held.ranges().last() else {
        return vec!["the journal holds no records of this log: the store has all that it had".into()];
    };
    let first = floor.map_or(holding.held.ranges()[0].start, |floor| floor + 1);
    if floor > Some(Lsn(0)) {
        warnings.push(format!("records before {first} are left out: they are in the store, unless trimmed"));
    }
    let gaps: Vec<_> = holding.held.gaps(first..last.end).collect();
    if !gaps.is_empty() {
        warnings.push(format!("records {} are not in this journal; look in the other members'", show_ranges(&gaps)));
    }
    let mut doubtful = holding.held.clone();
    doubtful.remove_below(holding.commit + 1);
    if !doubtful.ranges().is_empty() {
        warnings.push(format!(
            "records {} are not known to be committed: they may have been acknowledged, or replaced by a later writer",
            show_ranges(doubtful.ranges())
        ));
    }
    warnings
}
