//! `kv scan`.

use btrlog_kv::{Db, Range};

use super::bounds::{Bounds, KeyBounds};
use super::entries::{Format, fits_a_line, quoted};
use super::invalid;
use super::open::{Database, Purpose};
use crate::failure::Result;
use crate::options::Global;
use crate::output::{self, counted};

const OUTPUT_BUFFER_SIZE: usize = 64 << 10;

#[derive(Debug, clap::Args)]
pub struct Scan {
    #[command(flatten)]
    bounds: Bounds,
    /// Start at the highest key
    #[arg(long)]
    reverse: bool,
    /// Stop after this many entries
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    limit: Option<usize>,
    /// Print the keys alone, and read no large value
    #[arg(long)]
    keys: bool,
    /// Print every table, as jsonl with a field `table`, which import reads back
    #[arg(long)]
    all_tables: bool,
    /// Print the unnamed table alone, though there are others
    #[arg(long, conflicts_with = "all_tables")]
    unnamed: bool,
    /// How entries are printed [default: lines, or jsonl with --json or --all-tables]
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<Format>,
}

impl Scan {
    pub fn run(self, global: &Global, database: &Database, table: Option<&str>) -> Result<()> {
        let format = match self.format {
            Some(Format::Lines) if global.json => {
                return Err(invalid("--json means --format jsonl: drop --json or --format"));
            }
            Some(Format::Lines) if self.all_tables => {
                return Err(invalid("a key<TAB>value line cannot name its table: drop --format or --all-tables"));
            }
            _ if global.json || self.all_tables => Format::Jsonl,
            chosen => chosen.unwrap_or(Format::Lines),
        };
        if table.is_some() && (self.all_tables || self.unnamed) {
            return Err(invalid("--table, --all-tables and --unnamed exclude each other: keep one"));
        }
        let bounds = self.bounds.checked()?;
        let left = self.limit.unwrap_or(usize::MAX);
        let mut printer =
            Printer { format, left, buffer: Vec::new(), is_read: true, left_out: 0, first_left_out: None };
        database.with(global, Purpose::Read, |db| {
            let printed = self.print_tables(db, table, &bounds, &mut printer);
            let finished = printer.finish();
            match printed.and_then(|tables_left_out| finished.map(|is_read| (tables_left_out, is_read)))? {
                (count @ 1.., true) => Err(invalid(format!(
                    "left out {}: add --all-tables to print them too, or --unnamed if that was meant",
                    counted(count as u64, "named table")
                ))),
                _ => Ok(()),
            }
        })
    }

    /// Returns how many tables it has left out of what looks like an export of the whole database.
    fn print_tables(&self, db: &Db, table: Option<&str>, bounds: &KeyBounds, printer: &mut Printer) -> Result<usize> {
        let view = db.begin_read()?;
        let is_export = table.is_none() && !self.unnamed && self.bounds.is_all() && self.limit.is_none();
        let names = if self.all_tables || is_export { view.tables()? } else { Vec::new() };
        let mut tables = vec![table];
        if self.all_tables {
            tables.extend(names.iter().map(|name| Some(&name[..])));
        }
        if self.reverse {
            tables.reverse();
        }
        for table in tables {
            let range = match table {
                Some(name) => view.table(name)?.range(bounds.clone()),
                None => view.range(bounds.clone()),
            };
            self.print_range(range, table.filter(|_| self.all_tables), printer)?;
        }
        Ok(if self.all_tables { 0 } else { names.len() })
    }

    fn print_range(&self, range: Range<'_>, label: Option<&str>, printer: &mut Printer) -> Result<()> {
        if self.keys {
            self.walk(range.keys(), printer, |printer, key| printer.print(label, &key, None))
        } else {
            self.walk(range, printer, |printer, entry| printer.print(label, entry.key(), Some(entry.value())))
        }
    }

    fn walk<T>(
        &self,
        mut items: impl DoubleEndedIterator<Item = btrlog_kv::Result<T>>,
        printer: &mut Printer,
        print: impl Fn(&mut Printer, T) -> Result<()>,
    ) -> Result<()> {
        while printer.left > 0
            && printer.is_read
            && let Some(item) = if self.reverse { items.next_back() } else { items.next() }
        {
            print(printer, item?)?;
        }
        Ok(())
    }
}

/// Leaves out what `import` would not read back, and then fails.
struct Printer {
    format: Format,
    /// How many more entries are wanted.
    left: usize,
    buffer: Vec<u8>,
    /// Stdout still has a reader.
    is_read: bool,
    left_out: u64,
    first_left_out: Option<String>,
}

impl Printer {
    fn print(&mut self, table: Option<&str>, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        self.left -= 1;
        if self.format == Format::Lines && !value.map_or(!key.contains(&b'\n'), |value| fits_a_line(key, value)) {
            self.left_out += 1;
            self.first_left_out.get_or_insert_with(|| quoted(key));
            return Ok(());
        }
        self.format.encode(table, key, value, &mut self.buffer);
        if self.buffer.len() >= OUTPUT_BUFFER_SIZE { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        let written = self.is_read.then(|| output::write(&self.buffer));
        self.buffer.clear();
        self.is_read = written.transpose()? == Some(true);
        Ok(())
    }

    /// Returns whether all has been read.
    fn finish(&mut self) -> Result<bool> {
        self.flush()?;
        match &self.first_left_out {
            Some(key) if self.is_read => Err(invalid(format!(
                "left out {}, starting with {key}, since a key<TAB>value line cannot carry it exactly: use --format jsonl",
                counted(self.left_out, "key")
            ))),
            _ => Ok(self.is_read),
        }
    }
}
