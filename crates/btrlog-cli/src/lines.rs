//! Reading stdin as people write it: with a BOM, CRLF or no last newline, and perhaps without end.

use std::io::{BufRead, Read};

use base64::Engine;
use base64::engine::general_purpose::PAD;
use base64::engine::{DecodePaddingMode, GeneralPurpose};
use btrlog::ErrorKind;
use serde::Deserialize;

use crate::failure::{Failure, Result};
use encoding_rs::{Encoding, UTF_8};

const BOM_SIZE_MAX: usize = 3;
const PADDING_OPTIONAL: GeneralPurpose =
    GeneralPurpose::new(&base64::alphabet::STANDARD, PAD.with_decode_padding_mode(DecodePaddingMode::Indifferent));

/// Splits input into numbered lines of a bounded size.
#[derive(Debug)]
pub struct Lines<R> {
    input: R,
    number: u64,
    text: Vec<u8>,
    has_newline: bool,
    /// What to say about a line that is too long. It completes "line 7 ...".
    too_large: &'static str,
}

impl<R: BufRead> Lines<R> {
    pub fn new(input: R, too_large: &'static str) -> Lines<R> {
        Lines { input, number: 0, text: Vec::new(), has_newline: false, too_large }
    }

    /// Returns false at the end of the input.
    pub fn advance(&mut self, size_max: usize) -> Result<bool> {
        self.text.clear();
        self.number += 1;
        let limit = (BOM_SIZE_MAX + size_max + b"\r\n".len()) as u64;
        self.input.by_ref().take(limit).read_until(b'\n', &mut self.text).map_err(unreadable)?;
        if self.number == 1
            && let Some((encoding, size)) = Encoding::for_bom(&self.text)
        {
            // Lines are bytes and are never converted, so UTF-16 would commit records that nobody meant.
            if encoding != UTF_8 {
                let advice = "convert it with `iconv -f UTF-16 -t UTF-8`, or for any bytes use --format jsonl";
                return Err(self.invalid(format!("starts like UTF-16: {advice}")));
            }
            self.text.drain(..size);
        }
        if self.text.is_empty() {
            return Ok(false);
        }
        self.has_newline = self.text.pop_if(|last| *last == b'\n').is_some();
        if self.has_newline {
            self.text.pop_if(|last| *last == b'\r');
        }
        if self.text.len() > size_max { Err(self.invalid(self.too_large)) } else { Ok(true) }
    }

    /// Reads all of the input in one piece. Returns false if it has been taken already.
    pub fn take_all(&mut self, size_max: usize) -> Result<bool> {
        if std::mem::replace(&mut self.number, 1) > 0 {
            return Ok(false);
        }
        if self.input.by_ref().take(size_max as u64 + 1).read_to_end(&mut self.text).map_err(unreadable)? > size_max {
            return Err(Failure::new(ErrorKind::Invalid, format!("the input {}", self.too_large)));
        }
        Ok(true)
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    /// The current line comes without its ending, and the first also without its BOM.
    pub fn text(&self) -> &[u8] {
        &self.text
    }

    /// Whether the input seems to end its lines with `\r` alone, and so has been read as one line.
    pub fn has_only_carriage_returns(&self) -> bool {
        self.number == 1 && !self.has_newline && self.text.contains(&b'\r')
    }

    pub fn invalid(&self, problem: impl std::fmt::Display) -> Failure {
        Failure::new(ErrorKind::Invalid, format!("line {} of the input {problem}", self.number))
    }

    /// Parses the line as an object.
    pub fn json<'a, T: Deserialize<'a>>(&'a self, what: &str, advice: &str) -> Result<T> {
        // The parser would take an array for the fields in order.
        if !self.text.trim_ascii_start().starts_with(b"{") {
            return Err(self.invalid(format!("is not a JSON object; {advice}")));
        }
        serde_json::from_slice(&self.text).map_err(|error| {
            // The parser sees one line at a time, so its own line number would mislead.
            let cause = error.to_string().replace(" at line 1 column ", " at column ");
            self.invalid(format!("is not {what}: {cause:.200}; {advice}"))
        })
    }

    /// Decodes one of the line's fields into `out`.
    pub fn base64(&self, field: &str, what: &str, advice: &str, out: &mut Vec<u8>) -> Result<()> {
        out.clear();
        let decoded = PADDING_OPTIONAL.decode_vec(field, out);
        decoded.map_err(|error| self.invalid(format!("has {what} that is not base64 ({error}); {advice}")))
    }
}

/// Such bytes would not read back as they are if they began the input.
pub fn starts_with_bom(bytes: &[u8]) -> bool {
    Encoding::for_bom(bytes).is_some()
}

fn unreadable(error: std::io::Error) -> Failure {
    Failure::new(ErrorKind::Invalid, format!("stdin cannot be read: {error}; give it a file or a pipe"))
}
