//! `kv import`. One thread reads stdin, and the main one commits whatever has been read since its last commit.

use std::io::{self, BufReader};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use btrlog_kv::{Db, WriteTransaction};
use serde_json::json;

use super::entries::{Decoder, Entry, Format};
use super::open::{Database, Purpose};
use crate::failure::{Failure, Result};
use crate::input_progress::InputProgress;
use crate::options::Global;
use crate::output::{self, counted};
use crate::signals;

const INPUT_BUFFER_SIZE: usize = 64 << 10;
/// A batch ends with the entry that takes it past this.
const BATCH_SIZE: usize = 4 << 20;
const ENTRY_OVERHEAD: usize = 64;
/// While stdin is idle, it looks this often whether it is still the primary.
const IDLE_TIME_MAX: Duration = Duration::from_millis(100);

#[derive(Debug, clap::Args)]
pub struct Import {
    /// Commit line by line, and print each line's number once it is durable, and nothing else
    #[arg(long)]
    acks: bool,
    /// How stdin is split into entries
    #[arg(long, value_enum, default_value_t = Format::Lines, ignore_case = true)]
    format: Format,
}

#[derive(Default)]
struct Batch {
    entries: Vec<Entry>,
    size: usize,
    /// Why nothing follows.
    end: Option<Result<()>>,
}

/// The next batch, on its way to the main thread.
struct Inbox {
    batch: Mutex<Batch>,
    changed: Condvar,
    input: InputProgress,
}

impl Inbox {
    fn feed(&self, format: Format, table: Option<String>) -> Result<()> {
        let mut decoder = Decoder::new(BufReader::with_capacity(INPUT_BUFFER_SIZE, io::stdin()), format, table);
        loop {
            let Some(entry) = self.input.admit(decoder.next_entry())? else { return Ok(()) };
            let mut batch = self.batch.lock().unwrap();
            if batch.entries.is_empty() {
                self.changed.notify_all();
            }
            batch.size +=
                entry.key.len() + entry.value.len() + entry.table.as_ref().map_or(0, String::len) + ENTRY_OVERHEAD;
            batch.entries.push(entry);
            drop(self.changed.wait_while(batch, |batch| batch.size >= BATCH_SIZE).unwrap());
        }
    }

    fn end(&self, outcome: Result<()>) {
        self.batch.lock().unwrap().end.get_or_insert(outcome);
        self.changed.notify_all();
    }

    /// It is empty if nothing has come for a while.
    fn take(&self) -> Batch {
        let is_empty = |batch: &mut Batch| batch.entries.is_empty() && batch.end.is_none();
        let (mut next, _) =
            self.changed.wait_timeout_while(self.batch.lock().unwrap(), IDLE_TIME_MAX, is_empty).unwrap();
        let batch = std::mem::take(&mut *next);
        drop(next);
        self.changed.notify_all();
        batch
    }
}

#[derive(Default)]
struct Progress {
    count: u64,
    /// The last line that has been committed.
    committed: u64,
    /// The last line that is known to be durable.
    durable: u64,
}

impl Import {
    pub fn run(self, global: &Global, database: &Database, table: Option<&str>) -> Result<()> {
        let inbox = Arc::new(Inbox { batch: Mutex::default(), changed: Condvar::new(), input: InputProgress::new()? });
        let for_signal = inbox.clone();
        let for_input = inbox.clone();
        let for_output = inbox.clone();
        signals::on_stop(move || for_signal.end(Ok(())))?;
        let db = database.open(global, Purpose::Import)?;
        let (format, table) = (self.format, table.map(str::to_owned));
        std::thread::spawn(move || for_input.end(for_input.feed(format, table)));
        if self.acks {
            output::when_closed(move || for_output.end(Ok(())));
        }

        let mut progress = Progress::default();
        let imported = self.follow(&db, &inbox, database.syncs_each_commit(), &mut progress);
        // It fails only if the close does.
        let position = db.position().unwrap_or_default();
        let closed = db.close().inspect(|()| progress.durable = progress.committed);
        let printed = output::settle();
        database.outcome(imported.and(printed), closed).map_err(|failure| progress.explain(failure))?;
        if self.acks {
            return inbox.input.conclude(progress.count);
        }
        let mut text = format!("imported {}", counted(progress.count, "line"));
        if inbox.input.is_stopped() {
            text += &format!(", and was stopped after line {}", progress.durable);
        }
        let json = json!({ "count": progress.count, "last_line": progress.durable });
        global.report(database.with_position(json, position), text)?;
        inbox.input.conclude(progress.count)
    }

    /// Returns at the end of the input, at a signal or a failure, or when the acknowledgements have lost their reader.
    fn follow(&self, db: &Db, inbox: &Inbox, syncs_each_commit: bool, progress: &mut Progress) -> Result<()> {
        loop {
            let Batch { entries, end, .. } = inbox.take();
            for group in entries.chunks(if self.acks { 1 } else { usize::MAX }) {
                db.transact(|transaction| group.iter().try_for_each(|it| put(transaction, it)))?;
                progress.count += group.len() as u64;
                progress.committed = group[group.len() - 1].line_number;
                if self.acks && !syncs_each_commit {
                    db.sync()?;
                }
                if self.acks || syncs_each_commit {
                    progress.durable = progress.committed;
                }
                if self.acks
                    && (!output::acknowledge(progress.durable..progress.durable + 1)? || inbox.input.is_stopped())
                {
                    return Ok(());
                }
            }
            if let Some(outcome) = end {
                return outcome;
            }
            if let Some(error) = db.lost_timeout(Duration::ZERO) {
                return Err(error.into());
            }
        }
    }
}

fn put(transaction: &mut WriteTransaction<'_>, Entry { table, key, value, .. }: &Entry) -> btrlog_kv::Result<()> {
    match table {
        Some(name) => transaction.table(name)?.put(key, value),
        None => transaction.put(key, value),
    }
}

impl Progress {
    /// Says where to resume.
    fn explain(&self, mut failure: Failure) -> Failure {
        failure.message += &match self.durable {
            0 => "; no line is known to be committed".to_owned(),
            line => format!("; everything up to line {line} is committed"),
        };
        if self.count > 0 { failure.after_commits() } else { failure }
    }
}
