//! Reading btrlog's files offline. Nothing here writes or takes a lock, and memory does not grow with the records.

mod document;
mod in_order;
mod journal;
mod layout;
mod salvage;
mod segment;
mod source;

use std::ops::{ControlFlow, Range};
use std::path::Path;

use btrlog_proto::format::lease::LeaseDocument;
use btrlog_proto::format::manifest::Manifest;
use btrlog_proto::format::record::{Record, Stamp};
use btrlog_proto::format::registry::Registry;
use btrlog_proto::format::segment::Header;
use btrlog_proto::format::{newer, slot};
use btrlog_proto::node::{Identity, Resize};
use btrlog_proto::{Epoch, Error, ErrorKind, Lsn, Result};
pub use journal::{Journal, Region};
pub use segment::Segment;
use source::Source;

/// The files of a node's directory.
const IDENTITY: &str = "identity";
const JOURNAL: &str = "journal";
const RESIZE_NOTE: &str =
    "a resize is not finished, so only journal.resize counts; keep it, and the node's next start finishes the resize";
/// Further problems are only counted.
const PROBLEMS_MAX: usize = 100;

#[derive(Debug)]
pub struct Inspection {
    pub subject: Subject,
    pub remarks: Remarks,
}

/// A part is `None` if it is absent, or too damaged to say anything about.
#[derive(Debug)]
pub enum Subject {
    Node(Option<Identity>, Option<Journal>),
    Journal(Option<Journal>),
    /// A run of records, with what its path makes it: `segment`, `tail` or `slot`. Their bytes do not differ.
    Segment(&'static str, Option<Segment>),
    /// A seal, with the number of its slot.
    Seal(Option<(Stamp, u64)>),
    Manifest(Option<Manifest>),
    Registry(Option<Registry>),
    Identity(Option<Identity>),
    Lease(Option<LeaseDocument>),
}

#[derive(Debug, Default)]
pub struct Remarks {
    /// The damage that was found.
    pub problems: Vec<String>,
    pub problem_count: u64,
    /// What is worth knowing and has lost nothing.
    pub notes: Vec<String>,
}

impl Remarks {
    fn problem(&mut self, text: impl Into<String>) {
        self.problem_count += 1;
        if self.problems.len() < PROBLEMS_MAX {
            self.problems.push(text.into());
        }
    }

    fn note(&mut self, text: impl Into<String>) {
        self.notes.push(text.into());
    }
}

/// An intact record.
#[derive(Clone, Copy, Debug)]
pub struct Salvaged<'a> {
    pub lsn: Lsn,
    pub epoch: Epoch,
    pub record: Record<'a>,
    /// Only a journal tells. `Some(false)` means that its node had not heard of a commit, not that there was none.
    pub is_known_committed: Option<bool>,
}

/// Takes records in the order of their LSNs, until it breaks.
pub type Sink<'a> = &'a mut dyn FnMut(Salvaged<'_>) -> ControlFlow<()>;

/// Damage is in the result. An error means that `path` is missing, unreadable, not btrlog's or of a newer format.
pub fn inspect(path: &Path) -> Result<Inspection> {
    let mut remarks = Remarks::default();
    let subject = if let Some(body) = document::current_body(path, &mut remarks)? {
        file(&body, &mut remarks)?
    } else if path.is_dir() {
        node(path, &mut remarks)?
    } else {
        file(path, &mut remarks)?
    };
    Ok(Inspection { subject, remarks })
}

impl Inspection {
    /// `log` is a name or an id, and chooses among a journal's logs. Returns what whoever uses the records must know.
    pub fn records(&self, log: Option<&str>, sink: Sink<'_>) -> Result<Vec<String>> {
        let invalid = |message: &str| Err(ErrorKind::Invalid.because(message));
        match &self.subject {
            Subject::Node(_, Some(journal)) | Subject::Journal(Some(journal)) => salvage::records(journal, log, sink),
            Subject::Segment(..) | Subject::Manifest(_) if log.is_some() => {
                invalid("it belongs to one log, and only a journal has several; drop --log")
            }
            Subject::Segment(kind, Some(segment)) => segment.records(kind, sink),
            Subject::Manifest(Some(manifest)) if manifest.is_chain() => document::inline_records(manifest, sink),
            // The damage says why there are none.
            _ if self.remarks.problem_count > 0 => Ok(Vec::new()),
            _ => invalid("it holds no records; drop --records, or give a journal, a segment, a tail or a slot"),
        }
    }
}

fn node(directory: &Path, remarks: &mut Remarks) -> Result<Subject> {
    let is_there = |path: &Path| path.try_exists().map_err(source::unreadable);
    let identity_path = directory.join(IDENTITY);
    let default_path = directory.join(JOURNAL);
    let identity = if is_there(&identity_path)? {
        document::read::<Identity>(&Source::open(&identity_path)?, "the identity file", remarks)?
    } else if is_there(&default_path)? && Source::open(&default_path).is_ok_and(|it| journal::is_recognised(&it)) {
        remarks.problem("the identity file is missing, so a node would start here under a new id");
        None
    } else {
        return Err(ErrorKind::Invalid.because(
            "it is a directory, but not a node's; give a node's --dir, or one file such as a segment of a store",
        ));
    };
    let info = identity.as_ref().and_then(|identity| identity.journal.as_ref());
    let mut path = info.and_then(|info| info.path.as_ref()).map_or(default_path, Into::into);
    let copy = info.and_then(|info| info.resize).map(|resize| resize.copy());
    if copy.is_some() {
        remarks.note(RESIZE_NOTE);
        path = directory.join(Resize::COPY_NAME);
    }
    let info = copy.as_ref().or(info);
    let journal = if identity.is_some() && info.is_none() {
        remarks.note("the node is memory-only: it has no journal");
        None
    } else if info.is_some_and(|info| !info.is_formatted) {
        remarks.note("the journal is not formatted yet, and holds nothing");
        None
    } else if is_there(&path)? {
        journal::read(Source::open(&path)?, info, remarks)?
    } else {
        remarks.problem(format!("the journal {} is missing", path.display()));
        None
    };
    Ok(Subject::Node(identity, journal))
}

fn file(path: &Path, remarks: &mut Remarks) -> Result<Subject> {
    let source = Source::open(path)?;
    let start = source.start();
    if let Some(subject) = document::recognise(&source, remarks)? {
        return Ok(subject);
    }
    if slot::is_recognised_seal(start) {
        newer::check_object(&source.name(), start)?;
        let seal = slot::parse_seal(start);
        if seal.is_none() {
            remarks.problem("the seal is damaged: its size or its checksum is wrong");
        }
        return Ok(Subject::Seal(seal));
    }
    if Header::is_recognised(start) {
        return Ok(Subject::Segment(segment::kind(path), Segment::read(source, remarks)?));
    }
    // The identity beside a journal knows its shape, and which damage is old.
    let beside = Source::open(&path.with_file_name(IDENTITY))
        .and_then(|it| document::read::<Identity>(&it, "the identity file", &mut Remarks::default()));
    let mut info = beside.ok().flatten().and_then(|identity| identity.journal);
    if let Some(resize) = info.as_ref().and_then(|info| info.resize) {
        remarks.note(RESIZE_NOTE);
        info = path.ends_with(Resize::COPY_NAME).then(|| resize.copy());
    }
    let info = info.filter(|info| {
        let is_default = info.path.is_none() && path.ends_with(JOURNAL);
        info.is_formatted && btrlog_proto::journal::owner(start).map_or(is_default, |nonce| nonce == info.nonce)
    });
    if info.is_some() || journal::is_recognised(&source) {
        return Ok(Subject::Journal(journal::read(source, info.as_ref(), remarks)?));
    }
    Err(foreign(&source))
}

fn foreign(source: &Source) -> Error {
    let what = if source.size == 0 { "it is empty" } else { "it is not a file that btrlog can recognise" };
    ErrorKind::Invalid.because(format!(
        "{what}; give a node's directory, a journal, a segment, a tail, a slot, a seal, a manifest or the registry"
    ))
}

/// `3..7` with both ends inclusive, as everywhere in btrlog's output.
pub fn show_lsns(lsns: &Range<Lsn>) -> String {
    format!("{}..{}", lsns.start, lsns.end - 1)
}

/// Shows the first few ranges, and counts the rest.
pub fn show_ranges(ranges: &[Range<Lsn>]) -> String {
    const SHOWN_MAX: usize = 8;
    let shown = ranges.iter().take(SHOWN_MAX).map(show_lsns).collect::<Vec<_>>().join(", ");
    match ranges.len().saturating_sub(SHOWN_MAX) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
