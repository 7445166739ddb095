//! `bench write-amp`.

use std::path::PathBuf;

use btrlog_bench::kv::write_amp::{Amplification, Report, WriteAmp as Workload};
use btrlog_bench::kv::{Records, ScratchDirectory};
use btrlog_bench::{bars_svg, figure};
use btrlog_kv::Options;
use btrlog_kv::internal::Tuning;
use clap::ValueEnum;
use serde_json::json;

use super::{Plot, with_fields};
use crate::engine_options::EngineOptions;
use crate::failure::Result;
use crate::options::Global;
use crate::output::{self, counted};
use crate::{signals, units};

const CACHE_SIZE_MIN: u64 = 1 << 20;
const DATA_FOR_EACH_CACHED_BYTE: u64 = 100;
const SIMULATED: &str = "simulated: zlib on each 4 KiB block, as a compressing drive does it";

#[derive(Debug, clap::Args)]
#[command(mut_arg("cache_size", |arg| arg.visible_alias("cache")
    .help("The most memory that pages take [default: a hundredth of the data, and at least 1MiB]")))]
pub struct WriteAmp {
    /// Where to make a scratch directory
    #[arg(long, default_value = ".")]
    dir: PathBuf,
    /// How many records to load [default: 100 times the cache]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    records: Option<u64>,
    /// The size of a record, with its key of 8 bytes
    #[arg(long, value_name = "SIZE", default_value = "128", allow_hyphen_values = true)]
    #[arg(value_parser = units::parse_size::<usize>)]
    record_size: usize,
    /// How many overwrites to count [default: a quarter of the warm-up's; with the sparse layout, 5 for each page]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    writes: Option<u64>,
    /// How many threads share them
    #[arg(long, value_name = "N", default_value = "1", allow_negative_numbers = true)]
    threads: usize,
    /// Whether each sync of the log starts a new block, or goes on in the last one
    #[arg(long, value_enum, ignore_case = true, default_value = "sparse")]
    redo: Redo,
    /// Skip direct I/O and syncs. It is faster, and with one thread it counts nearly the same bytes
    #[arg(long)]
    buffered: bool,
    /// The cache in pages, which may then be under 1 MiB
    #[arg(long, value_name = "N", conflicts_with = "cache_size", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(u32).range(24..=1 << 20))]
    cache_pages: Option<u32>,
    #[command(flatten)]
    plot: Plot,
    #[command(flatten)]
    engine: EngineOptions,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Redo {
    Sparse,
    Packed,
}

impl WriteAmp {
    pub fn run(self, global: &Global) -> Result<()> {
        let page_size = self.engine.page_size.unwrap_or(8192) as u64;
        let in_pages = self.cache_pages.map(|pages| page_size.saturating_mul(pages.into()));
        let given_cache = in_pages.or(self.engine.cache_size.map(|size| size as u64));
        let default_data = given_cache.unwrap_or(CACHE_SIZE_MIN).saturating_mul(DATA_FOR_EACH_CACHED_BYTE);
        let count = self.records.unwrap_or(default_data.div_ceil(self.record_size.max(1) as u64));
        let records = Records::new(count, self.record_size)?;
        let default_cache = (records.bytes() / DATA_FOR_EACH_CACHED_BYTE).max(CACHE_SIZE_MIN);
        let cache_size = given_cache.unwrap_or(default_cache);
        let packed_redo = self.redo == Redo::Packed;
        let cache_pages = self.cache_pages.map(|pages| pages as usize);
        let is_sparse = self.engine.is_sparse();
        let workload = Workload {
            records,
            writes: self.writes,
            threads: self.threads,
            options: self.engine.apply(Options::default().cache_size(default_cache as usize))?,
            tuning: Tuning { packed_redo, cache_pages, ..Tuning::default() },
            is_sparse,
            is_buffered: self.buffered,
        };
        workload.validate()?;

        let stop = signals::stop_flag()?;
        let directory = ScratchDirectory::new(&self.dir, records)?;
        if self.threads > 1 && (self.buffered || directory.is_in_memory()) {
            output::warn("syncs cost nothing here, so threads share fewer of them than on a disk");
        }
        let report = workload.run(directory.path(), &stop, |step| output::note(step))?;

        let ratio = records.bytes() as f64 / cache_size as f64;
        let title = format!("{} of {} bytes", counted(count, "record"), self.record_size);
        if global.json {
            let settings = json!({
                "records": count, "record_size": self.record_size, "cache_bytes": cache_size, "data_to_cache": ratio,
                "threads": self.threads, "compression": if is_sparse { "simulated" } else { "none" },
            });
            output::line(with_fields(settings, &report))?;
        } else {
            let data = units::show_size(records.bytes());
            let cache = units::show_size(cache_size);
            self.print(&report, format!("{title}: {data}, or {} times the cache of {cache}", figure(ratio)))?;
        }
        let bars = [("Data", report.whole.data_wa), ("Log", report.whole.log_wa)];
        let title = if is_sparse { format!("{title}, after simulated compression") } else { title };
        self.plot.save(|| bars_svg(&title, "Write amplification", &bars))
    }

    fn print(&self, report: &Report, data: String) -> Result<()> {
        let amplification = |of: fn(&Amplification) -> f64| {
            let [whole, first, second] = [&report.whole, &report.halves[0], &report.halves[1]].map(of);
            format!("{whole:.2} (halves: {first:.2}, {second:.2})")
        };
        let Report { warm_up_writes, warm_up_cycles, peak_space_amp, space_amp, compressed_space_amp, .. } = report;
        let writes = format!(
            "{} from {}, with {} and {}",
            counted(report.writes, "overwrite"),
            counted(self.threads as u64, "thread"),
            counted(report.log_syncs, "log sync"),
            counted(report.checkpoints, "checkpoint")
        );
        let space = format!("{peak_space_amp:.2} times the data at the most, {space_amp:.2} after closing");
        let by_kernel = report.kernel_wa.map_or("unknown, without syncs on a drive".into(), |it| format!("{it:.2}"));
        let warm_up = format!("{warm_up_writes} overwrites, which wrote each page whole {warm_up_cycles:.1} times");
        let mut rows = vec![
            ["data".into(), data],
            ["warm-up".into(), warm_up],
            ["measured".into(), writes],
            ["data amplification".into(), amplification(|it| it.logical_wa)],
            ["by the kernel's count".into(), by_kernel],
            ["log amplification".into(), amplification(|it| it.logical_log_wa)],
            ["space, without the log".into(), space],
        ];
        if self.engine.is_sparse() {
            rows.extend([
                ["compression".into(), SIMULATED.into()],
                ["data amplification after it".into(), amplification(|it| it.data_wa)],
                ["log amplification after it".into(), amplification(|it| it.log_wa)],
                ["space after it".into(), format!("{compressed_space_amp:.2} times the data")],
            ]);
        }
        rows.push(["verified".into(), counted(report.verified, "record")]);
        output::table(&rows)
    }
}
