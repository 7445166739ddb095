//! Where the batches of `append` come from.

use std::io::{self, BufReader, Read};
use std::sync::mpsc;

use btrlog::BATCH_SIZE_MAX;
use btrlog::blocking::Log;
use btrlog::internal::LogExt;
use btrlog_proto::limits::CHAIN_BATCH_SIZE_MAX;

use crate::failure::{Failure, Result};
use crate::formats::{Batches, Decoder, Format};
use crate::input_progress::InputProgress;
use crate::{signals, stop_signal};

const BUFFER_SIZE: usize = 64 << 10;

pub struct Input {
    name: String,
    format: Format,
    batch_size_max: usize,
    /// All of stdin, if it has been read ahead.
    whole: Option<Batches>,
}

impl Input {
    pub fn new(log: &Log, format: Format) -> Input {
        let batch_size_max = if log.is_chain() { CHAIN_BATCH_SIZE_MAX } else { BATCH_SIZE_MAX };
        Input { name: log.name().into(), format, batch_size_max, whole: None }
    }

    fn decoder<R: Read>(&self, stdin: R) -> Decoder<BufReader<R>> {
        Decoder::new(BufReader::with_capacity(BUFFER_SIZE, stdin), self.format, self.batch_size_max)
    }

    /// Reads all of stdin as one batch. A signal ends the process, which has nothing to close yet.
    pub fn read_whole(&mut self) -> Result<()> {
        let (report, outcome) = mpsc::channel();
        let (for_signal, decoder) = (report.clone(), self.decoder(io::stdin()));
        signals::on_stop(move || _ = for_signal.send(None))?;
        std::thread::spawn(move || _ = report.send(Some(decoder.into_one_batch())));
        let outcome = outcome.recv().ok().flatten();
        // It counts even at the end of the input, which the same signal may have caused.
        if let Some(signal) = stop_signal::received() {
            signals::end_by(signal);
        }
        self.whole = Some(outcome.expect("only a signal comes without an outcome").map_err(|failure| {
            Failure { message: format!("{}; nothing was appended", failure.message), ..failure }.about_log(&self.name)
        })?);
        Ok(())
    }

    /// Hands each batch to `append`, until the input ends or is stopped.
    pub fn feed(
        self,
        stdin: impl Read,
        progress: &InputProgress,
        mut append: impl FnMut(&Batches) -> Result<()>,
    ) -> Result<()> {
        if let Some(whole) = &self.whole {
            self.admit(progress, Ok(Some(whole).filter(|whole| whole.count() > 0)))?.map_or(Ok(()), append)?;
            return self.admit(progress, Ok(None)).map(drop);
        }
        let (mut decoder, mut memory) = (self.decoder(stdin), Batches::default());
        while let Some(batch) = self.admit(progress, decoder.next_batch(&mut memory))? {
            append(batch)?;
        }
        Ok(())
    }

    #[inline]
    fn admit<'a>(&self, progress: &InputProgress, next: Result<Option<&'a Batches>>) -> Result<Option<&'a Batches>> {
        progress.admit_several(next, |batch| batch.count()).map_err(|failure| failure.about_log(&self.name))
    }
}
