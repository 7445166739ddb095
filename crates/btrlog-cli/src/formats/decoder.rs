//! Splitting input into batches of records.

use std::io::BufRead;

use btrlog::{ErrorKind, RECORD_SIZE_MAX};
use btrlog_proto::format::content::Content;
use btrlog_proto::format::record::OVERHEAD;

use super::json_line::JsonReader;
use super::{Batches, Format};
use crate::failure::{Failure, Result};
use crate::lines::Lines;

const TOO_LARGE: &str = "is over the limit of 8 MiB for a record: split it up";
/// The largest record, even if it is all a header whose every byte is escaped.
const JSON_LINE_SIZE_MAX: usize = 6 * RECORD_SIZE_MAX + 1024;

/// It never holds much more than one batch.
#[derive(Debug)]
pub struct Decoder<R> {
    lines: Lines<R>,
    format: Format,
    batch_size_max: usize,
    json: JsonReader,
    /// The line on which the input has begun a batch that it has not ended.
    open_since: Option<u64>,
}

impl<R: BufRead> Decoder<R> {
    pub fn new(input: R, format: Format, batch_size_max: usize) -> Decoder<R> {
        let lines = Lines::new(input, TOO_LARGE);
        Decoder { lines, format, batch_size_max, json: JsonReader::default(), open_since: None }
    }

    /// Reads the next batch into `batch`. Only JSON lines can have one of several records.
    pub fn next_batch<'a>(&mut self, batch: &'a mut Batches) -> Result<Option<&'a Batches>> {
        batch.clear();
        while self.add_record(batch).map_err(|failure| self.with_open_batch(failure))? {
            if self.open_since.is_none() {
                batch.end_batch();
                return Ok(Some(batch));
            }
        }
        Ok(None)
    }

    /// Reads all of the input as one batch, which may have no record.
    pub fn into_one_batch(mut self) -> Result<Batches> {
        let mut batch = Batches::default();
        while self.add_record(&mut batch)? {}
        batch.end_batch();
        Ok(batch)
    }

    fn with_open_batch(&self, failure: Failure) -> Failure {
        let Some(line) = self.open_since else { return failure };
        Failure {
            message: format!("{}; none of the batch from line {line} on was appended", failure.message),
            ..failure
        }
    }

    /// Returns false at the end of the input.
    #[inline]
    fn add_record(&mut self, batch: &mut Batches) -> Result<bool> {
        if !self.advance()? {
            let problem =
                "the input ends within a batch, since its last line has \"ends_batch\":false: give it the rest";
            return if self.open_since.is_some() { Err(Failure::new(ErrorKind::Invalid, problem)) } else { Ok(false) };
        }
        let (content, ends_batch) = match self.format {
            Format::Jsonl => self.json.read(&self.lines)?,
            Format::Lines | Format::Raw => (Content::of(self.lines.text()), true),
        };
        if content.size() > RECORD_SIZE_MAX {
            return Err(self.lines.invalid(TOO_LARGE));
        }
        if batch.size() + OVERHEAD + content.size() > self.batch_size_max {
            return Err(self.lines.invalid(format!(
                "takes its batch over the limit of {} MiB, where each record counts {OVERHEAD} bytes more: split it up",
                self.batch_size_max >> 20
            )));
        }
        batch.push(content);
        self.open_since = (!ends_batch).then(|| self.open_since.unwrap_or(self.lines.number()));
        Ok(true)
    }

    /// Goes to the text of the next record, and returns false if there is none.
    fn advance(&mut self) -> Result<bool> {
        match self.format {
            Format::Lines => {
                let outcome = self.lines.advance(RECORD_SIZE_MAX);
                // Otherwise a whole file with such line ends would become one record.
                if self.lines.has_only_carriage_returns() {
                    let problem =
                        r"has a carriage return and no newline: convert it with `tr '\r' '\n'`, or use --format raw";
                    return Err(self.lines.invalid(problem));
                }
                outcome
            }
            Format::Jsonl => {
                while self.lines.advance(JSON_LINE_SIZE_MAX)? {
                    if !self.lines.text().trim_ascii_start().is_empty() {
                        return Ok(true);
                    }
                }
                Ok(false)
            }
            Format::Raw => self.lines.take_all(RECORD_SIZE_MAX),
        }
    }
}
