//! How entries look on stdin and stdout.

use std::borrow::Cow;
use std::io::BufRead;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use btrlog_kv::internal::check_table_name;
use btrlog_kv::{KEY_SIZE_MAX, VALUE_SIZE_MAX};
use serde::Deserialize;
use serde_json::json;

use crate::failure::Result;
use crate::lines::{Lines, starts_with_bom};

const ENTRY_SIZE_MAX: usize = KEY_SIZE_MAX + 1 + VALUE_SIZE_MAX;
const TOO_LARGE: &str = "is over the limit of 64 MiB for a value: split it up";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// key<TAB>value a line
    Lines,
    /// {"key":"<base64>","value":"<base64>"} a line, which carries any bytes
    Jsonl,
}

impl Format {
    /// Only JSON can name the table. Without a value, it is the key alone.
    pub fn encode(self, table: Option<&str>, key: &[u8], value: Option<&[u8]>, out: &mut Vec<u8>) {
        let mut write = |parts: &[&[u8]]| parts.iter().for_each(|part| out.extend_from_slice(part));
        match self {
            Format::Lines => {
                write(&[key]);
                value.into_iter().for_each(|value| write(&[b"\t", value]));
                write(&[b"\n"]);
            }
            Format::Jsonl => {
                write(&[b"{"]);
                table.into_iter().for_each(|name| write(&[br#""table":"#, json!(name).to_string().as_bytes(), b","]));
                write(&[br#""key":""#, base64(key).as_bytes()]);
                value.into_iter().for_each(|value| write(&[br#"","value":""#, base64(value).as_bytes()]));
                write(&[b"\"}\n"]);
            }
        }
    }
}

pub fn base64(bytes: &[u8]) -> String {
    STANDARD.encode(bytes)
}

/// Shows a key of any bytes in a message.
pub fn quoted(key: &[u8]) -> String {
    str::from_utf8(key).map_or_else(|_| format!("\"{}\"", key.escape_ascii()), |text| format!("{text:?}"))
}

/// The problem completes "line 7 ...".
pub fn check_key(key: &[u8]) -> Result<(), String> {
    match key.len() {
        ..=KEY_SIZE_MAX => Ok(()),
        size => Err(format!("has a key of {size} bytes, over the limit of {KEY_SIZE_MAX}: shorten or hash it")),
    }
}

/// Whether its line reads back as the same entry, wherever in the input it stands.
pub fn fits_a_line(key: &[u8], value: &[u8]) -> bool {
    let is_split = key.contains(&b'\t') || key.contains(&b'\n') || value.contains(&b'\n');
    let is_blank = key.trim_ascii().is_empty() && value.trim_ascii().is_empty();
    !(is_split || is_blank || value.ends_with(b"\r") || starts_with_bom(key))
}

#[derive(Debug, PartialEq)]
pub struct Entry {
    pub line_number: u64,
    pub table: Option<String>,
    pub key: Vec<u8>,
    pub value: Vec<u8>,
}

#[derive(Deserialize)]
struct JsonEntry<'a> {
    table: Option<String>,
    #[serde(borrow)]
    key: Cow<'a, str>,
    #[serde(borrow)]
    value: Cow<'a, str>,
}

/// Splits input into entries, and never holds much more than one.
#[derive(Debug)]
pub struct Decoder<R> {
    lines: Lines<R>,
    format: Format,
    /// The table of every entry, if one was chosen.
    table: Option<String>,
}

impl<R: BufRead> Decoder<R> {
    pub fn new(input: R, format: Format, table: Option<String>) -> Decoder<R> {
        Decoder { lines: Lines::new(input, TOO_LARGE), format, table }
    }

    pub fn next_entry(&mut self) -> Result<Option<Entry>> {
        // Base64 takes four thirds, and some JSON writers escape each `/` in it.
        let size_max = if self.format == Format::Jsonl { 3 * ENTRY_SIZE_MAX } else { ENTRY_SIZE_MAX };
        while self.lines.advance(size_max)? {
            let lines = &self.lines;

            if lines.text().trim_ascii().is_empty() {
                continue;
            }
            let entry = if self.format == Format::Jsonl { self.parse_json() } else { self.split() }?;
            check_key(&entry.key).map_err(|problem| lines.invalid(problem))?;
            if entry.value.len() > VALUE_SIZE_MAX {
                return Err(lines.invalid(TOO_LARGE));
            }
            return Ok(Some(entry));
        }
        Ok(None)
    }

    fn entry(&self, table: Option<String>, key: Vec<u8>, value: Vec<u8>) -> Entry {
        Entry { line_number: self.lines.number(), table: table.or_else(|| self.table.clone()), key, value }
    }

    fn split(&self) -> Result<Entry> {
        let lines = &self.lines;
        let text = self.lines.text();
        // Otherwise a whole file with such line ends would become one value.
        if lines.has_only_carriage_returns() {
            return Err(lines.invalid(r"has a carriage return and no newline: convert it with `tr '\r' '\n'`"));
        }
        match text.iter().position(|byte| *byte == b'\t') {
            Some(tab) => Ok(self.entry(None, text[..tab].to_vec(), text[tab + 1..].to_vec())),
            None if text.starts_with(b"{\"") => Err(lines.invalid("has no tab: if it is JSON, add --format jsonl")),
            None => Err(lines.invalid("has no tab: write key<TAB>value on each line")),
        }
    }

    fn parse_json(&self) -> Result<Entry> {
        const EXPECTED: &str = r#"write {"key":"<base64>","value":"<base64>"} on each line"#;
        let entry: JsonEntry<'_> = self.lines.json("an entry", EXPECTED)?;
        let mut key = Vec::new();
        let mut value = Vec::new();
        self.lines.base64(&entry.key, "a key", EXPECTED, &mut key)?;
        self.lines.base64(&entry.value, "a value", EXPECTED, &mut value)?;
        if let Some(name) = &entry.table {
            check_table_name(name).map_err(|error| self.lines.invalid(format!("has a bad table: {error}")))?;
            if self.table.as_ref().is_some_and(|chosen| chosen != name) {
                return Err(self.lines.invalid(format!("is for the table {name:?}: drop --table")));
            }
        }
        Ok(self.entry(entry.table, key, value))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufReader, repeat};

    use super::*;

    #[test]
    fn whatever_is_printed_reads_back() {
        let pieces: [&[u8]; 9] = [b"", b"a", b" ", b"\t", b"\n", b"\r", b"\0", b"\xef\xbb\xbf", b"\xff\xfe"];
        let texts: Vec<_> = pieces.iter().flat_map(|first| pieces.map(|second| [first, second].concat())).collect();
        for (key, value) in texts.iter().flat_map(|key| texts.iter().map(move |value| (key, value))) {
            for format in [Format::Lines, Format::Jsonl] {
                let mut line = Vec::new();
                format.encode(None, key, Some(value), &mut line);
                let read = Decoder::new(&line[..], format, None).next_entry().ok().flatten();
                let is_exact =
                    read == Some(Entry { line_number: 1, table: None, key: key.clone(), value: value.clone() });
                assert_eq!(is_exact, format == Format::Jsonl || fits_a_line(key, value), "{line:?}");
            }
        }
    }

    #[test]
    fn an_endless_line_is_refused() {
        let failure = Decoder::new(BufReader::new(repeat(b'x')), Format::Lines, None).next_entry().unwrap_err();
        assert!(failure.message.starts_with("line 1 of the input is over the limit of 64 MiB"), "{failure:?}");
    }
}
