//! Reading some of one object's records: all of the object at once, or its index and then the blocks that are wanted.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Poll, ready};

use bytes::Bytes;

use crate::format::segment::{self, Batch, Header};
use crate::runtime::{Call, Context, Work};
use crate::store::{Request, Response};
use crate::{Error, ErrorKind, LogId, Lsn, Result};

/// It holds the index of a segment of 32 MiB.
const INDEX_SIZE_GUESS: u64 = 4 << 10;

/// How many blocks are inflated ahead of the reader, and how much they may take.
const BLOCKS_AHEAD_MAX: usize = 16;
const AHEAD_SIZE_MAX: u64 = 4 << 20;

#[derive(Clone, Debug)]
pub(crate) struct Object {
    pub key: String,
    pub lsns: Range<Lsn>,
    /// `None` for a tail, which has not been listed.
    pub size: Option<u64>,
}

/// An object that has failed to give the records up to `through`.
#[derive(Clone, Debug)]
pub(crate) struct Damage {
    pub key: String,
    pub through: Lsn,
    pub error: Error,
}

/// Reads an object's header, and nothing else.
#[derive(Debug)]
pub(crate) struct ReadIndex {
    length: u64,
    call: Option<Call>,
}

impl ReadIndex {
    /// `None` if the object is better read whole.
    pub fn new(cx: &Context<'_>, object: &Object) -> Option<ReadIndex> {
        (object.size? >= cx.settings.parted_size_min).then_some(ReadIndex { length: INDEX_SIZE_GUESS, call: None })
    }

    /// `None` if the object has gone.
    pub fn poll(&mut self, cx: &mut Context<'_>, log: LogId, object: &Object) -> Poll<Result<Option<Header>>> {
        let size = object.size.unwrap_or_default();
        loop {
            let request = || Request::GetPart { key: object.key.clone(), range: 0..self.length };
            let Response::Object(start) = ready!(cx.store(&mut self.call, request))? else {
                return Poll::Ready(Ok(None));
            };
            match Header::claimed_size(&start).map(|length| length as u64) {
                Some(length) if self.length == INDEX_SIZE_GUESS && (self.length + 1..=size).contains(&length) => {
                    self.length = length
                }
                _ => {
                    return Poll::Ready(
                        segment::check_header(&object.key, &start, size, log, object.lsns.clone()).map(Some),
                    );
                }
            }
        }
    }
}

#[derive(Debug)]
struct Loaded {
    header: Arc<Header>,
    source: Arc<str>,
    /// The blocks that have not been started on, and their bytes.
    blocks: Range<usize>,
    bytes: Bytes,
    inflating: VecDeque<(usize, Work<Result<Vec<Batch>>>)>,
}

impl Loaded {
    fn new(object: &Object, header: Header, blocks: Range<usize>, bytes: Bytes) -> Loaded {
        Loaded {
            header: Arc::new(header),
            source: object.key.as_str().into(),
            blocks,
            bytes,
            inflating: VecDeque::new(),
        }
    }

    fn inflate_ahead(&mut self, cx: &mut Context<'_>) {
        let ahead =
            |loaded: &Loaded| loaded.inflating.iter().map(|it| loaded.header.blocks[it.0].records_size).sum::<u64>();
        while self.inflating.len() < BLOCKS_AHEAD_MAX
            && ahead(self) < AHEAD_SIZE_MAX
            && let Some(index) = self.blocks.next()
        {
            let block = &self.header.blocks[index];
            let stored = self.bytes.split_to(self.bytes.len().min((block.bytes.end - block.bytes.start) as usize));
            let size = if block.is_compressed() { block.records_size as usize } else { 0 };
            let (header, source) = (self.header.clone(), self.source.clone());
            let work = cx.start_work(size, move || header.batches(&header.blocks[index], stored, &source));
            self.inflating.push_back((index, work));
        }
    }
}

/// Where these blocks lie in their object.
fn span(header: &Header, blocks: &Range<usize>) -> Range<u64> {
    let blocks = &header.blocks[blocks.clone()];
    blocks.first().zip(blocks.last()).map_or(0..0, |(first, last)| first.bytes.start..last.bytes.end)
}

#[derive(Debug)]
enum Step {
    Whole(Call),
    Index(ReadIndex),
    Part(Header, Call),
    Loaded(Loaded),
    Missing,
    Failed(Error),
}

#[derive(Debug)]
pub(super) enum Piece {
    Batches(Vec<Batch>),
    Damaged(Damage),
    Missing,
    End,
}

#[derive(Debug)]
pub(super) struct Download {
    pub object: Object,
    log: LogId,
    wanted: Range<Lsn>,
    /// The bytes that share the path with it, and its own.
    size_ahead: u64,
    step: Step,
}

impl Download {
    pub fn start(cx: &mut Context<'_>, log: LogId, object: Object, wanted: Range<Lsn>, size_ahead: u64) -> Download {
        let count = |lsns: &Range<Lsn>| lsns.end.0 - lsns.start.0;
        let step = match ReadIndex::new(cx, &object).filter(|_| count(&wanted) <= count(&object.lsns) / 2) {
            Some(index) => Step::Index(index),
            None => Step::Whole(cx.issue(Request::get(object.key.clone())).awaiting(size_ahead)),
        };
        let mut download = Download { object, log, wanted, size_ahead, step };
        download.load(cx);
        download
    }

    /// Goes on with its requests. A failure waits until the reader gets to this object.
    pub fn load(&mut self, cx: &mut Context<'_>) {
        while let Poll::Ready(step) = self.next_step(cx) {
            self.step = step.unwrap_or_else(Step::Failed);
        }
    }

    fn next_step(&mut self, cx: &mut Context<'_>) -> Poll<Result<Step>> {
        let object = &self.object;
        Poll::Ready(Ok(match &mut self.step {
            Step::Whole(call) => match ready!(cx.poll_call(call))? {
                Response::Object(bytes) => {
                    let header =
                        segment::check_header(&object.key, &bytes, bytes.len() as u64, self.log, object.lsns.clone())?;
                    let blocks = header.blocks_with(&self.wanted);
                    let Range { start, end } = span(&header, &blocks);
                    Step::Loaded(Loaded::new(object, header, blocks, bytes.slice(start as usize..end as usize)))
                }
                _ => Step::Missing,
            },
            Step::Index(index) => match ready!(index.poll(cx, self.log, object)) {
                // A proxy may serve no ranges. Any other refusal comes again.
                Err(error) if error.kind == ErrorKind::Other => {
                    Step::Whole(cx.issue(Request::get(object.key.clone())).awaiting(self.size_ahead))
                }
                Err(error) => return Poll::Ready(Err(error)),
                Ok(Some(header)) => {
                    let range = span(&header, &header.blocks_with(&self.wanted));
                    Step::Part(
                        header,
                        cx.issue(Request::GetPart { key: object.key.clone(), range }).awaiting(self.size_ahead),
                    )
                }
                Ok(None) => Step::Missing,
            },
            Step::Part(header, call) => match ready!(cx.poll_call(call))? {
                Response::Object(bytes) => {
                    Step::Loaded(Loaded::new(object, header.clone(), header.blocks_with(&self.wanted), bytes))
                }
                _ => Step::Missing,
            },
            Step::Loaded(_) | Step::Missing | Step::Failed(_) => return Poll::Pending,
        }))
    }

    /// The next block's wanted records.
    pub fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece>> {
        let (end, outcome) = match &mut self.step {
            Step::Whole(_) | Step::Index(_) | Step::Part(..) => return Poll::Pending,
            Step::Missing => return Poll::Ready(Ok(Piece::Missing)),
            Step::Failed(error) => (self.object.lsns.end, Err(error.clone())),
            Step::Loaded(loaded) => {
                loaded.inflate_ahead(cx);
                let Some((index, work)) = loaded.inflating.front_mut() else { return Poll::Ready(Ok(Piece::End)) };
                let inflated = (loaded.header.blocks[*index].lsns.end, ready!(cx.poll_work(work))?);
                loaded.inflating.pop_front();
                inflated
            }
        };
        Poll::Ready(match outcome {
            Ok(batches) => {
                Ok(Piece::Batches(batches.into_iter().filter_map(|it| it.clip(self.wanted.clone())).collect()))
            }
            Err(error) if error.kind == ErrorKind::Corrupt => {
                Ok(Piece::Damaged(Damage { key: self.object.key.clone(), through: end - 1, error }))
            }
            Err(error) => Err(error),
        })
    }
}
