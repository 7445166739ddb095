//! How records look on stdin and stdout.

mod batches;
mod decoder;
mod encoder;
mod json_line;
#[cfg(test)]
mod tests;

pub use batches::Batches;
use btrlog::ErrorKind;
pub use decoder::Decoder;
pub use encoder::Encoder;

use crate::failure::{Failure, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// One record a line, so no record can have a newline
    Lines,
    /// {"data":"<base64>"} a line, with time, headers and ends_batch; `read` adds lsn and epoch
    Jsonl,
    /// Bytes with no separator: all of stdin is one record
    Raw,
}

impl Format {
    /// Chooses the format of a command that prints records, which `--json` also does.
    pub fn for_output(chosen: Option<Format>, json: bool) -> Result<Format> {
        match (chosen, json) {
            (None | Some(Format::Jsonl), true) => Ok(Format::Jsonl),
            (Some(_), true) => {
                Err(Failure::new(ErrorKind::Invalid, "--json means --format jsonl: drop --json or --format"))
            }
            (chosen, false) => Ok(chosen.unwrap_or(Format::Lines)),
        }
    }
}
