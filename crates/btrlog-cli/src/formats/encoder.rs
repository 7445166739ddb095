//! Printing records.

use std::time::SystemTime;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use btrlog::{ErrorKind, Lsn, Record};
use btrlog_check::inspect::Salvaged;

use super::Format;
use crate::failure::{Failure, Result};
use crate::lines::starts_with_bom;
use crate::times;

/// A record from a log or from a file. Only JSON lines ask for more than its data.
pub trait Printable {
    fn lsn(&self) -> Lsn;
    fn data(&self) -> &[u8];
    fn time(&self) -> Option<SystemTime>;
    fn epoch(&self) -> u64;
    fn headers(&self) -> impl Iterator<Item = (&[u8], &[u8])>;
    fn ends_batch(&self) -> bool;
}

impl Printable for Record {
    fn lsn(&self) -> Lsn {
        self.lsn()
    }

    fn data(&self) -> &[u8] {
        self.data()
    }

    fn time(&self) -> Option<SystemTime> {
        self.time()
    }

    fn epoch(&self) -> u64 {
        self.epoch()
    }

    fn headers(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.headers()
    }

    fn ends_batch(&self) -> bool {
        self.ends_batch()
    }
}

impl Printable for Salvaged<'_> {
    fn lsn(&self) -> Lsn {
        self.lsn.0
    }

    fn data(&self) -> &[u8] {
        self.record.content().data
    }

    fn time(&self) -> Option<SystemTime> {
        btrlog_store::to_system_time(self.record.content().time)
    }

    fn epoch(&self) -> u64 {
        self.epoch.0
    }

    fn headers(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.record.content().headers()
    }

    fn ends_batch(&self) -> bool {
        !self.record.marks().has_next
    }
}

/// Encodes records for stdout, and refuses one whose line `append` would read as something else.
#[derive(Debug)]
pub struct Encoder {
    format: Format,
    is_first: bool,
    times: times::Printer,
}

impl Encoder {
    pub fn new(format: Format) -> Encoder {
        Encoder { format, is_first: true, times: times::Printer::default() }
    }

    #[inline]
    pub fn encode(&mut self, record: &impl Printable, out: &mut Vec<u8>) -> Result<()> {
        let (data, is_first) = (record.data(), std::mem::take(&mut self.is_first));
        let refuse = |problem| {
            let lsn = record.lsn();
            let message =
                format!("stopped before record {lsn}, which {problem}, so a line cannot carry it: use --format jsonl");
            Err(Failure::new(ErrorKind::Invalid, message))
        };
        match self.format {
            Format::Lines if data.contains(&b'\n') => return refuse("has a newline"),
            Format::Lines if data.ends_with(b"\r") => return refuse("ends in a carriage return"),
            Format::Lines if is_first && starts_with_bom(data) => return refuse("starts with a byte order mark"),
            Format::Lines => {
                out.extend_from_slice(data);
                out.push(b'\n');
            }
            Format::Jsonl => self.put_json(record, out),
            Format::Raw => out.extend_from_slice(data),
        }
        Ok(())
    }

    fn put_json(&mut self, record: &impl Printable, out: &mut Vec<u8>) {
        out.extend_from_slice(br#"{"lsn":"#);
        put_value(record.lsn(), out);
        out.extend_from_slice(br#","data":"#);
        put_base64(record.data(), out);
        match record.time() {
            Some(time) => {
                out.extend_from_slice(br#","time":""#);
                out.extend_from_slice(self.times.show(time));
                out.extend_from_slice(br#"","epoch":"#);
            }
            None => out.extend_from_slice(br#","time":null,"epoch":"#),
        }
        put_value(record.epoch(), out);
        let mut has_headers = false;
        for (name, value) in record.headers() {
            out.extend_from_slice(if std::mem::replace(&mut has_headers, true) { b"," } else { br#","headers":["# });
            put_text_or_base64(br#"{"name"#, name, out);
            put_text_or_base64(br#","value"#, value, out);
            out.push(b'}');
        }
        if has_headers {
            out.push(b']');
        }
        out.extend_from_slice(if record.ends_batch() { b"}\n" } else { b",\"ends_batch\":false}\n" });
    }
}

fn put_value(value: impl serde::Serialize, out: &mut Vec<u8>) {
    serde_json::to_writer(out, &value).expect("memory takes any number or text");
}

fn put_base64(bytes: &[u8], out: &mut Vec<u8>) {
    let start = out.len() + 1;
    out.resize(start + bytes.len().div_ceil(3) * 4 + 1, b'"');
    STANDARD.encode_slice(bytes, &mut out[start..]).expect("there is room between the quotes");
}

/// `field` stops short of the quote that ends its name.
fn put_text_or_base64(field: &[u8], bytes: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(field);
    match str::from_utf8(bytes) {
        Ok(text) => {
            out.extend_from_slice(b"\":");
            put_value(text, out);
        }
        Err(_) => {
            out.extend_from_slice(b"_base64\":");
            put_base64(bytes, out);
        }
    }
}
