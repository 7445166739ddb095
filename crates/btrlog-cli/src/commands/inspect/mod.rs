//! `inspect`.

mod json;
mod text;

use std::ops::ControlFlow;
use std::path::PathBuf;

use btrlog::ErrorKind;
use btrlog_check::inspect::{self, Inspection, Salvaged, Subject};

use crate::failure::{Failure, Result};
use crate::formats::{Encoder, Format};
use crate::options::Global;
use crate::output::{self, counted};

const OUTPUT_BUFFER_SIZE: usize = 64 << 10;

#[derive(Debug, clap::Args)]
pub struct Inspect {
    /// A node's directory, a journal, a segment, a tail, a slot, a seal, a manifest or the registry
    path: PathBuf,
    /// Print the intact records instead of a description
    #[arg(long)]
    records: bool,
    /// Of a journal, the log with this name or id [default: the only one that has records]
    #[arg(long, value_name = "NAME", requires = "records")]
    log: Option<String>,
    /// Of a journal, leave out the records that are not known to be committed
    #[arg(long, requires = "records")]
    committed_only: bool,
    /// How records are printed [default: lines, or jsonl with --json]
    #[arg(long, value_enum, ignore_case = true, requires = "records")]
    format: Option<Format>,
}

impl Inspect {
    pub fn run(self, global: &Global) -> Result<()> {
        let format = Format::for_output(self.format, global.json)?;
        self.show(global, format).map_err(|failure| failure.about(self.path.display()))
    }

    fn show(&self, global: &Global, format: Format) -> Result<()> {
        let inspection = inspect::inspect(&self.path)?;
        let remarks = &inspection.remarks;
        let shown = match (self.records, global.json) {
            (true, _) => self.print_records(&inspection, format),
            (false, true) => output::line(json::describe(&self.path, &inspection)),
            (false, false) => text::print(&inspection),
        };
        remarks.problems.iter().for_each(|problem| output::note(format!("error: {problem}")));
        shown?;
        if remarks.problem_count == 0 {
            return Ok(());
        }
        let advice = match inspection.subject {
            Subject::Node(..) | Subject::Journal(_) => {
                "a node that starts on it takes a new id; if no other member has its records, save them first with --records"
            }
            Subject::Segment(_, Some(_)) => "restore it from a backup, or save its intact records with --records",
            _ => "restore it from a backup",
        };
        let message = format!("it is damaged ({}); {advice}", counted(remarks.problem_count, "problem"));
        Err(Failure::new(ErrorKind::Corrupt, message))
    }

    fn print_records(&self, inspection: &Inspection, format: Format) -> Result<()> {
        let mut buffer = Vec::new();
        let mut is_read = Ok(true);
        let mut encoder = Encoder::new(format);
        let mut encoded = Ok(());
        let warnings = inspection.records(self.log.as_deref(), &mut |salvaged| {
            let Salvaged { is_known_committed, .. } = salvaged;
            if self.committed_only && is_known_committed == Some(false) {
                return ControlFlow::Break(());
            }
            encoded = encoder.encode(&salvaged, &mut buffer);
            if encoded.is_err() {
                return ControlFlow::Break(());
            }
            if let Some(is_committed) = is_known_committed.filter(|_| format == Format::Jsonl) {
                // This adds one more field, which `append` ignores.
                buffer.truncate(buffer.len() - "}\n".len());
                buffer.extend_from_slice(format!(",\"known_committed\":{is_committed}}}\n").as_bytes());
            }
            if buffer.len() >= OUTPUT_BUFFER_SIZE {
                is_read = output::write(&buffer);
                buffer.clear();
            }
            if matches!(is_read, Ok(true)) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        if is_read? && output::write(&buffer)? {
            encoded?;
            warnings?.iter().for_each(output::warn);
        }
        Ok(())
    }
}

fn kind(subject: &Subject) -> &'static str {
    match subject {
        Subject::Node(..) => "node",
        Subject::Journal(_) => "journal",
        Subject::Segment(kind, _) => kind,
        Subject::Seal(_) => "seal",
        Subject::Manifest(_) => "manifest",
        Subject::Registry(_) => "registry",
        Subject::Identity(_) => "identity",
        Subject::Lease(_) => "lease",
    }
}
