//! Reading a record from a line of JSON.
//!
//! Lines may come from programs that have a `time` or `headers` of their own. A field of another shape than ours is
//! ignored like any unknown one, with a warning.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::io::BufRead;

use btrlog_proto::Time;
use btrlog_proto::format::content::{Content, check_batch, put_header};
use serde::Deserialize;

use crate::failure::Result;
use crate::lines::Lines;
use crate::{output, times};

const EXPECTED: &str = r#"write {"data":"<base64>"} on each line"#;
const FOREIGN_TIME: &str =
    "has a `time` that is not like \"2026-03-01T14:30:00Z\", so it is ignored, and such records get the present time";
const FOREIGN_HEADERS: &str = r#"has `headers` that are not like [{"name":"a","value":"b"}], so they are ignored"#;
const FOREIGN_MARK: &str = "has an `ends_batch` that is neither true nor false, so it is ignored";
const FALLING_TIME: &str = "has an earlier time than a line before it, where none counts as the present; a log's time \
                            never falls, so such records get the later one";

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// `T`, `H` and `E` are what is expected of the optional fields.
#[derive(Deserialize)]
struct Line<'a, T = Any, H = Any, E = Any> {
    #[serde(borrow)]
    data: Cow<'a, str>,
    time: Option<T>,
    headers: Option<H>,
    ends_batch: Option<E>,
}

type Any = serde::de::IgnoredAny;

#[derive(Deserialize)]
struct HeaderFields {
    name: Option<String>,
    name_base64: Option<String>,
    value: Option<String>,
    value_base64: Option<String>,
}

/// Its name and its value.
#[derive(Deserialize)]
#[serde(try_from = "HeaderFields")]
struct Header([Part; 2]);

enum Part {
    Text(String),
    Base64(String),
}

impl TryFrom<HeaderFields> for Header {
    type Error = &'static str;

    fn try_from(fields: HeaderFields) -> Result<Header, &'static str> {
        let part = |text: Option<String>, base64: Option<String>| {
            text.map(Part::Text).xor(base64.map(Part::Base64)).ok_or("a header has one name and one value")
        };
        Ok(Header([part(fields.name, fields.name_base64)?, part(fields.value, fields.value_base64)?]))
    }
}

#[derive(Debug, Default)]
pub(super) struct JsonReader {
    data: Vec<u8>,
    headers: Vec<u8>,
    /// The latest time that a line has given.
    latest: Time,
    has_untimed: bool,
    /// Each is given once.
    warnings: BTreeSet<&'static str>,
}

impl JsonReader {
    /// Returns the record on the current line, and whether it ends its batch.
    pub fn read(&mut self, lines: &Lines<impl BufRead>) -> Result<(Content<'_>, bool)> {
        let line = lines.json("a record", EXPECTED).or_else(|_| self.parse_foreign(lines))?;
        lines.base64(&line.data, "data", EXPECTED, &mut self.data)?;
        self.headers.clear();
        for Header(parts) in line.headers.into_iter().flatten() {
            let [name, value] = parts.map(|part| match part {
                Part::Text(text) => Ok(text.into_bytes()),
                Part::Base64(text) => {
                    let (mut bytes, advice) = (Vec::new(), "give text as `name` and `value`");
                    lines.base64(&text, "a header", advice, &mut bytes).map(|()| bytes)
                }
            });
            put_header(&mut self.headers, &name?, &value?);
        }
        let time = self.time(lines, line.time)?;
        Ok((Content { time, headers: &self.headers, data: &self.data }, line.ends_batch.unwrap_or(true)))
    }

    /// Takes each optional field by itself.
    fn parse_foreign<'a>(&mut self, lines: &'a Lines<impl BufRead>) -> Result<Line<'a, Text<'a>, Vec<Header>, bool>> {
        let Line { data, .. } = lines.json::<Line<'_>>("a record", EXPECTED)?;
        let time = serde_json::from_slice::<Line<'_, Text<'_>>>(lines.text());
        let headers = serde_json::from_slice::<Line<'_, Any, Vec<Header>>>(lines.text());
        let mark = serde_json::from_slice::<Line<'_, Any, Any, bool>>(lines.text());
        Ok(Line {
            data,
            time: time.map_or_else(|_| self.warn(lines, FOREIGN_TIME), |line| line.time),
            headers: headers.map_or_else(|_| self.warn(lines, FOREIGN_HEADERS), |line| line.headers),
            ends_batch: mark.map_or_else(|_| self.warn(lines, FOREIGN_MARK), |line| line.ends_batch),
        })
    }

    fn time(&mut self, lines: &Lines<impl BufRead>, text: Option<Text<'_>>) -> Result<Time> {
        let Some(time) = text.and_then(|it| times::parse_rfc_3339(&it.0).or_else(|| self.warn(lines, FOREIGN_TIME)))
        else {
            self.has_untimed = true;
            return Ok(Time::NONE);
        };
        if time < self.latest || self.has_untimed && time < btrlog_store::clock() {
            self.warn::<()>(lines, FALLING_TIME);
        }
        if time > self.latest {
            // The client would refuse it too, but could not name the line.
            check_batch([Content { time, ..Content::default() }].into_iter(), btrlog_store::clock(), usize::MAX)
                .map_err(|error| lines.invalid(format!("is refused: {}", error.message)))?;
            self.latest = time;
        }
        Ok(time)
    }

    /// Returns what an ignored field counts as.
    fn warn<T>(&mut self, lines: &Lines<impl BufRead>, warning: &'static str) -> Option<T> {
        if self.warnings.insert(warning) {
            output::warn(lines.invalid(warning).message);
        }
        None
    }
}
