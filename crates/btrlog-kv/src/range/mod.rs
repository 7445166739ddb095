//! Iterating over a range from both ends.

mod chunk;

use std::fmt;
use std::iter::FusedIterator;
use std::sync::Arc;

use chunk::{Chunk, End, Row};

use crate::Result;
use crate::page::LeafValue;
use crate::span::{self, Span};
use crate::tree::View;
use crate::workspace::Workspace;

/// A key and its value. It shares a page's worth of memory with its neighbours, so copy what is kept for long.
#[derive(Clone)]
pub struct Entry {
    bytes: Arc<Vec<u8>>,
    row: Row,
}

impl Entry {
    /// The key.
    #[inline]
    pub fn key(&self) -> &[u8] {
        self.row.key(&self.bytes)
    }

    /// The value.
    #[inline]
    pub fn value(&self) -> &[u8] {
        self.row.value(&self.bytes)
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
}

/// Tells a write transaction what was read. It claims the whole range at first, in case it is never dropped.
struct ReadTracker<'a> {
    workspace: &'a Workspace,
    index: usize,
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
        let Span { start, end } = std::mem::replace(&mut spans[self.index], Span::EMPTY);
        if let Some(front) = &self.last[End::Front as usize] {
            spans[self.index] = Span { start, end: Some(span::after(front.key())) };
        }
        spans.extend(self.last[End::Back as usize].as_ref().map(|back| Span { start: back.key().to_vec(), end }));
    }
}

impl<'a> Range<'a> {
    pub(crate) fn new(mut view: Result<Arc<View<'a>>>, span: Span, workspace: Option<&'a Workspace>) -> Range<'a> {
        let tracker = workspace.and_then(|workspace| {
            let index = workspace.reads.lock().add_span(span.clone()).map_err(|error| view = Err(error)).ok()?;
            Some(ReadTracker { workspace, index, last: [None, None], is_finished: false })
        });
        Range { view: Some(view), rest: span, chunks: [None, None], tracker }
    }

    #[inline]
    fn step(&mut self, end: End) -> Option<Result<Entry>> {
        match self.pop(end, end) {
            Some(entry) if !entry.row.is_large && self.tracker.is_none() => Some(Ok(entry)),
            popped => self.step_slowly(end, popped),
        }
    }

    /// Takes an entry from one end of one of the chunks.
    #[inline]
    fn pop(&mut self, chunk: End, end: End) -> Option<Entry> {
        let chunk = self.chunks[chunk as usize].as_mut()?;
        let row = if end == End::Front { chunk.rows.pop_front() } else { chunk.rows.pop_back() }?;
        Some(Entry { bytes: chunk.bytes.clone(), row })
    }

    fn step_slowly(&mut self, end: End, popped: Option<Entry>) -> Option<Result<Entry>> {
        let item = self.view.take()?.and_then(|view| {
            let entry = self.complete(&view, end, popped)?;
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

    fn complete(&mut self, view: &View<'_>, end: End, mut popped: Option<Entry>) -> Result<Option<Entry>> {
        while popped.is_none() && !self.rest.is_empty() {
            let workspace = self.tracker.as_ref().map(|tracker| tracker.workspace);
            self.chunks[end as usize] = Some(Chunk::fetch(view, workspace, &mut self.rest, end)?);
            popped = self.pop(end, end);
        }
        // Once nothing is left between the chunks, this end goes on in the other end's.
        match popped.or_else(|| self.pop(if end == End::Front { End::Back } else { End::Front }, end)) {
            Some(entry) if entry.row.is_large => {
                let mut bytes = entry.key().to_vec();
                view.read_large(entry.value(), &mut bytes)?;
                let row = Row::new(0, entry.key(), LeafValue::plain(&bytes[entry.key().len()..]));
                Ok(Some(Entry { bytes: Arc::new(bytes), row }))
            }
            entry => Ok(entry),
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
