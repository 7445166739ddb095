//! Iterating over a range from both ends.

mod chunk;

use std::fmt;
use std::iter::FusedIterator;
use std::sync::Arc;

use chunk::{Chunk, Row};

use crate::Result;
use crate::keys::{Keyspace, Scope};
use crate::span::{self, End, Span};
use crate::tree::View;
use crate::workspace::Workspace;

/// A key and its value. It shares a page's worth of memory with its neighbours, so copy what is kept for long.
#[derive(Clone)]
pub struct Entry {
    bytes: Arc<Vec<u8>>,
    /// Where the key starts, where the value does, and where that ends. As whole words, they stay in registers.
    bounds: (usize, usize, usize),
}

impl Entry {
    #[inline]
    fn new(bytes: Arc<Vec<u8>>, row: Row) -> Entry {
        let value_at = row.at as usize + usize::from(row.key_size);
        Entry { bytes, bounds: (row.at as usize, value_at, value_at + row.value_size as usize) }
    }

    /// The key.
    #[inline]
    pub fn key(&self) -> &[u8] {
        &self.bytes[self.bounds.0..self.bounds.1]
    }

    /// The value.
    #[inline]
    pub fn value(&self) -> &[u8] {
        &self.bytes[self.bounds.1..self.bounds.2]
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Entry(\"{}\", \"{}\")", self.key().escape_ascii(), self.value().escape_ascii())
    }
}

/// The entries of a range in one view, in key order, or in reverse after [`rev`](Iterator::rev). It holds no lock,
/// and ends after an error.
#[must_use = "it reads nothing until it is iterated over"]
pub struct Range<'a> {
    /// If this is an error, it is the next item. It is `None` after that, and after the last entry.
    view: Option<Result<Arc<View<'a>>>>,
    /// The keys between the two chunks.
    rest: Span,
    /// The chunk that each end is reading, indexed by [`End`].
    chunks: [Option<Chunk>; 2],
    tracker: Option<ReadTracker<'a>>,
    /// How many bytes of each stored key are left out, since they name the table.
    hidden: usize,
    reads_large_values: bool,
}

/// Tells a write transaction what was read. It claims the whole range at first, in case it is never dropped.
struct ReadTracker<'a> {
    workspace: &'a Workspace,
    index: usize,
    /// As the range's.
    hidden: usize,
    /// The innermost entry from each end.
    last: [Option<Entry>; 2],
    is_finished: bool,
}

impl Drop for ReadTracker<'_> {
    fn drop(&mut self) {
        if self.is_finished {
            return;
        }
        let spans = &mut self.workspace.reads.lock().spans;
        let Span { space, start, end } = std::mem::replace(&mut spans[self.index], Span::EMPTY);
        let [front, back] =
            self.last.each_ref().map(|last| Some([&start[..self.hidden], last.as_ref()?.key()].concat()));
        if let Some(front) = front {
            spans[self.index] = Span { space, start, end: Some(span::after(&front)) };
        }
        spans.extend(back.map(|start| Span { space, start, end }));
    }
}

impl<'a> Range<'a> {
    /// It gives the keys as they are stored.
    pub(crate) fn new(view: Result<Arc<View<'a>>>, span: Span, workspace: Option<&'a Workspace>) -> Range<'a> {
        Range::within(&Scope::UNNAMED, view, span, workspace)
    }

    #[inline]
    pub(crate) fn within(
        scope: &Scope,
        mut view: Result<Arc<View<'a>>>,
        span: Span,
        workspace: Option<&'a Workspace>,
    ) -> Range<'a> {
        let (span, hidden) = (span.within(scope), scope.prefix().len());
        let tracker = workspace.and_then(|workspace| {
            let index = workspace.reads.lock().add_span(span.clone()).map_err(|error| view = Err(error)).ok()?;
            Some(ReadTracker { workspace, index, hidden, last: [None, None], is_finished: false })
        });
        Range { view: Some(view), rest: span, chunks: [None, None], tracker, hidden, reads_large_values: true }
    }

    /// The entries of all tables in order, with their keys as they are stored.
    pub(crate) fn everything(view: View<'a>) -> impl Iterator<Item = Result<(Keyspace, Entry)>> {
        let view = Arc::new(view);
        let entries =
            move |space| Range::new(Ok(view.clone()), Span::all(space), None).map(move |entry| Ok((space, entry?)));
        Keyspace::ALL.into_iter().flat_map(entries)
    }

    /// The keys alone. No value is read that has pages of its own.
    pub fn keys(self) -> Keys<'a> {
        Keys(Range { reads_large_values: false, ..self })
    }

    #[inline]
    fn step(&mut self, end: End) -> Option<Result<Entry>> {
        if self.tracker.is_none()
            && let Some(chunk) = &mut self.chunks[end as usize]
            && let Some(row) = end.take(&mut chunk.rows.iter()).copied().filter(|row| !row.is_large)
        {
            chunk.pop(end);
            return Some(Ok(Entry::new(chunk.bytes.clone(), row)));
        }
        // Taken apart here, so that the entries above need not pass through the memory that this call returns in.
        match self.step_slowly(end)? {
            Ok(Entry { bytes, bounds: (key, value, end) }) => Some(Ok(Entry { bytes, bounds: (key, value, end) })),
            Err(error) => Some(Err(error)),
        }
    }

    /// Takes a row from one end of one of the chunks.
    fn pop(&mut self, chunk: End, end: End) -> Option<(Arc<Vec<u8>>, Row)> {
        let chunk = self.chunks[chunk as usize].as_mut()?;
        chunk.pop(end).map(|row| (chunk.bytes.clone(), row))
    }

    fn step_slowly(&mut self, end: End) -> Option<Result<Entry>> {
        let item = self.view.take()?.and_then(|view| {
            let entry = self.complete(&view, end)?;
            self.view = entry.is_some().then_some(Ok(view));
            Ok(entry)
        });
        if self.view.is_none() {
            self.chunks = [None, None];
        }
        match (&mut self.tracker, &item) {
            (Some(tracker), Ok(Some(entry))) => tracker.last[end as usize] = Some(entry.clone()),
            (Some(tracker), _) => tracker.is_finished = true,
            (None, _) => {}
        }
        item.transpose()
    }

    fn complete(&mut self, view: &View<'_>, end: End) -> Result<Option<Entry>> {
        let mut popped = self.pop(end, end);
        while popped.is_none() && !self.rest.is_empty() {
            let workspace = self.tracker.as_ref().map(|tracker| tracker.workspace);
            let chunk = self.chunks[end as usize].insert(Chunk::fetch(view, workspace, &mut self.rest, end)?);
            if self.hidden > 0 {
                chunk.strip(self.hidden);
            }
            popped = self.pop(end, end);
        }
        // Once nothing is left between the chunks, this end goes on in the other end's.
        match popped.or_else(|| self.pop(if end == End::Front { End::Back } else { End::Front }, end)) {
            Some((leaf, row)) if row.is_large && self.reads_large_values => {
                let mut bytes = row.key(&leaf).to_vec();
                view.read_large(row.value(&leaf), &mut bytes)?;
                let bounds = (0, row.key_size.into(), bytes.len());
                Ok(Some(Entry { bytes: Arc::new(bytes), bounds }))
            }
            popped => Ok(popped.map(|(bytes, row)| Entry::new(bytes, row))),
        }
    }
}

impl Iterator for Range<'_> {
    type Item = Result<Entry>;

    #[inline]
    fn next(&mut self) -> Option<Result<Entry>> {
        self.step(End::Front)
    }

    fn last(mut self) -> Option<Result<Entry>> {
        self.next_back()
    }
}

impl DoubleEndedIterator for Range<'_> {
    #[inline]
    fn next_back(&mut self) -> Option<Result<Entry>> {
        self.step(End::Back)
    }
}

impl FusedIterator for Range<'_> {}

impl fmt::Debug for Range<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Range").field("rest", &self.rest).finish_non_exhaustive()
    }
}

/// The keys of a [`Range`], from [`Range::keys`].
#[derive(Debug)]
#[must_use = "it reads nothing until it is iterated over"]
pub struct Keys<'a>(Range<'a>);

impl Iterator for Keys<'_> {
    type Item = Result<Vec<u8>>;

    fn next(&mut self) -> Option<Result<Vec<u8>>> {
        Some(self.0.next()?.map(|entry| entry.key().to_vec()))
    }

    fn last(mut self) -> Option<Result<Vec<u8>>> {
        self.next_back()
    }
}

impl DoubleEndedIterator for Keys<'_> {
    fn next_back(&mut self) -> Option<Result<Vec<u8>>> {
        Some(self.0.next_back()?.map(|entry| entry.key().to_vec()))
    }
}

impl FusedIterator for Keys<'_> {}
