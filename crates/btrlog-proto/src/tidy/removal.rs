//! Removing garbage, except what a newer btrlog has written, whose key may not say all that it holds, and what may be
//! the last intact copy of its records.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::task::{Poll, ready};

use crate::archive::{Listed, Writes};
use crate::format::{newer, segment};
use crate::limits::OBJECT_SIZE_MAX;
use crate::rules::Rule;
use crate::runtime::{Call, Context, Work};
use crate::store::{Request, Response};
use crate::{Error, LogId, Lsn, Result};

/// Each may be a whole segment.
const READS_MAX: usize = 2;

#[derive(Debug)]
pub(super) struct Garbage {
    pub key: String,
    /// It stays if any of these objects has a newer format.
    pub depends_on: Vec<String>,
    /// The segment among them that has its records too. It stays unless that one is there and intact.
    pub replacement: Option<Listed>,
}

impl Garbage {
    /// Its format is known, or makes no difference.
    pub fn certain(key: String) -> Garbage {
        Garbage { key, depends_on: Vec::new(), replacement: None }
    }

    pub fn unless_newer(key: String) -> Garbage {
        Garbage { depends_on: vec![key.clone()], key, replacement: None }
    }

    /// A segment whose records `outer` has too. It may be the only copy that this version can read.
    pub fn within(key: String, outer: &Listed) -> Garbage {
        Garbage { depends_on: vec![key.clone(), outer.key.clone()], key, replacement: Some(outer.clone()) }
    }
}

#[derive(Debug)]
pub(super) struct Removal {
    log: LogId,
    garbage: Vec<Garbage>,
    /// The objects to read before any is removed. A replacement has its records named.
    unread: BTreeMap<String, Option<Range<Lsn>>>,
    reads: VecDeque<(String, Option<Range<Lsn>>, Call)>,
    /// The check of the replacement that has been read last.
    check: Option<(String, Work<Result<()>>)>,
    /// The objects whose dependants stay, with the reason if that is worth reporting.
    unfit: BTreeMap<String, Option<Error>>,
    deletes: Writes,
    removed: u64,
}

impl Removal {
    pub fn new(log: LogId, garbage: Vec<Garbage>) -> Removal {
        let mut unread: BTreeMap<_, _> =
            garbage.iter().flat_map(|it| &it.depends_on).map(|key| (key.clone(), None)).collect();
        let replacements = garbage.iter().flat_map(|it| &it.replacement).filter(|_| Rule::ReplacementIsChecked.holds());
        unread.extend(replacements.map(|it| (it.key.clone(), Some(it.segment.lsns.clone()))));
        Removal {
            log,
            garbage,
            unread,
            reads: Default::default(),
            check: None,
            unfit: Default::default(),
            deletes: Default::default(),
            removed: Default::default(),
        }
    }

    /// Ready with the number of objects removed, and the reason if any was spared.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(u64, Option<Error>)>> {
        loop {
            while self.reads.len() < READS_MAX
                && let Some((key, lsns)) = self.unread.pop_first()
            {
                self.reads.push_back((key.clone(), lsns, cx.issue(Request::Get { key, size_max: OBJECT_SIZE_MAX })));
            }
            if let Some((key, work)) = &mut self.check {
                self.unfit.extend(ready!(cx.poll_work(work))?.err().map(|error| (key.clone(), Some(error))));
                self.check = None;
            }
            let Some((key, lsns, call)) = self.reads.front_mut() else { break };
            let verdict = match (ready!(cx.poll_call(call))?, lsns) {
                (Response::Object(object), Some(lsns)) => {
                    let (own_key, log, lsns) = (key.clone(), self.log, lsns.clone());
                    let size = segment::work_size(&object);
                    self.check =
                        Some((key.clone(), cx.start_work(size, move || segment::check(&own_key, &object, log, lsns))));
                    Ok(())
                }
                (Response::Object(object), None) => newer::check_object(key, &object).map_err(Some),
                // Somebody else is at work, and the next pass finds what is left.
                (_, Some(_)) => Err(None),
                (_, None) => Ok(()),
            };
            if let Err(reason) = verdict {
                self.unfit.insert(key.clone(), reason);
            }
            self.reads.pop_front();
        }
        for Garbage { key, depends_on, .. } in self.garbage.drain(..) {
            if !depends_on.iter().any(|key| self.unfit.contains_key(key)) {
                self.removed += 1;
                self.deletes.add(Request::Delete { key });
            }
        }
        self.deletes.poll(cx).map_ok(|()| (self.removed, self.unfit.values().flatten().next().cloned()))
    }
}
