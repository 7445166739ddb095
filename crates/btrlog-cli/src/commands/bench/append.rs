//! `bench append`.

use std::time::{Duration, UNIX_EPOCH};

use btrlog::Mode;
use btrlog::blocking::Client;
use btrlog::internal::ClientExt;
use btrlog_bench::{AppendReport, AppendWorkload, Callers, Interval, latency_svg};
use btrlog_proto::runtime::LoadRegistry;
use serde_json::{Value, json};

use super::{Common, Content, announce, checked_row, milliseconds};
use crate::failure::Result;
use crate::options::Global;
use crate::output::{self, counted};
use crate::units;

/// The options that `sweep` shares.
#[derive(Debug, clap::Args)]
pub struct Load {
    /// How many logs to write at once
    #[arg(long, value_name = "N", default_value_t = 1, allow_negative_numbers = true)]
    logs: usize,
    /// How many uncommitted records each log has, or at a given rate may have [default: 1, or 4096 at a rate]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    in_flight: Option<usize>,
    #[command(flatten)]
    pub(super) content: Content,
    /// Chooses the times of arrival at a given rate
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
}

impl Load {
    pub fn workload(&self, duration: Duration) -> Result<AppendWorkload> {
        let Load { logs, in_flight, seed, .. } = *self;
        let payload = self.content.payload()?;
        Ok(AppendWorkload { logs, in_flight, rate: None, callers: None, seed, payload, duration, interval: None })
    }

    pub fn title(&self, mode: Mode) -> String {
        format!("{} in mode {mode}, {}", counted(self.logs as u64, "log"), self.content.title())
    }
}

#[derive(Debug, clap::Args)]
pub struct Append {
    #[command(flatten)]
    load: Load,
    /// Offer this many appends a second in all, at random times, and time each from when it was due
    #[arg(long, value_name = "R", allow_negative_numbers = true)]
    rate: Option<f64>,
    /// Append from this many threads, which each wait for one record at a time, and take the logs in turn
    #[arg(long, value_name = "N", allow_negative_numbers = true, conflicts_with_all = ["in_flight", "rate", "interval"])]
    threads: Option<usize>,
    /// The same with Tokio tasks
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    #[arg(conflicts_with_all = ["in_flight", "rate", "interval", "threads"])]
    tasks: Option<usize>,
    /// How long to measure, after a warm-up of 0.2 s
    #[arg(long, default_value = "5s", allow_hyphen_values = true, value_parser = units::parse_positive_duration)]
    duration: Duration,
    /// Also report each slice of this length
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, value_parser = units::parse_positive_duration)]
    interval: Option<Duration>,
    #[command(flatten)]
    common: Common,
}

/// Bytes of datagrams that carried records out of the client's zone.
#[derive(Clone, Copy, Default)]
struct CrossZone {
    sent: u64,
    /// What it would have been if no node had passed records on.
    unrelayed: u64,
}

impl CrossZone {
    fn count(client: &Client, zone: &str) -> Result<CrossZone> {
        let traffic = client.traffic();
        let registry = client.run(LoadRegistry::default())?;
        let is_near =
            |id| registry.nodes.iter().any(|it| it.member.id == id && it.member.zone.as_deref() == Some(zone));
        let mut total = CrossZone::default();
        for (_, traffic) in traffic.into_iter().filter(|(id, _)| !is_near(*id)) {
            total.sent += traffic.direct;
            total.unrelayed += traffic.direct + traffic.relayed;
        }
        Ok(total)
    }
}

impl Append {
    pub fn run(self, global: &Global) -> Result<()> {
        let callers = self.threads.map(Callers::Threads).or(self.tasks.map(Callers::Tasks));
        let workload =
            AppendWorkload { rate: self.rate, callers, interval: self.interval, ..self.load.workload(self.duration)? };
        let setup = self.load.content.apply(self.common.setup(global)?);
        let client = workload.connect(&setup)?;
        let report = workload.run(&setup, &client, || announce(self.duration))?;
        // Tasks have a client of their own.
        let zone = self.common.zone.name().filter(|_| self.tasks.is_none());
        let cross_zone = zone.map(|zone| CrossZone::count(&client, &zone)).transpose()?;
        let load = match (self.rate, callers) {
            (Some(rate), _) => format!("{rate} a second offered"),
            (_, Some(Callers::Threads(count))) => counted(count as u64, "thread"),
            (_, Some(Callers::Tasks(count))) => counted(count as u64, "task"),
            (None, None) => format!("{} in flight", workload.in_flight()),
        };
        let title = format!("{}, {load}", self.load.title(report.mode));
        if global.json {
            let mut json = to_json(&workload, &report);
            json["threads"] = self.threads.into();
            json["tasks"] = self.tasks.into();
            json["cross_zone_bytes"] = cross_zone.map(|it| it.sent).into();
            json["cross_zone_bytes_unrelayed"] = cross_zone.map(|it| it.unrelayed).into();
            output::line(json)?;
        } else {
            print(&title, &workload, &report, cross_zone)?;
        }
        let measured = &report.measurement;
        self.common
            .plot(|| latency_svg(&format!("{title}: {:.0} appends/s", measured.ops_per_s()), &measured.latencies))
    }
}

pub fn to_json(workload: &AppendWorkload, report: &AppendReport) -> Value {
    let measured = &report.measurement;
    let [p50, p99, p999, max] = [0.5, 0.99, 0.999, 1.0].map(|quantile| measured.latencies.quantile_us(quantile));
    let tenths = |rate: f64| (rate * 10.0).round() / 10.0;
    let if_open = |value: Value| workload.rate.map(|_| value);
    let interval = |it: &Interval| {
        let start = it.started_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        json!({"start_unix_s": start, "commits": it.commits, "p50_us": it.p50_us, "p99_us": it.p99_us, "max_us": it.max_us})
    };
    json!({
        "mode": report.mode.to_string(), "payload": workload.payload.to_string(),
        "logs": workload.logs, "in_flight": workload.in_flight(), "size": workload.payload.size(), "rate": workload.rate,
        "ops_per_s": tenths(measured.ops_per_s()), "measured": measured.commits,
        "p50_us": p50, "p99_us": p99, "p999_us": p999, "max_us": max,
        "stall_max_us": measured.stall_max.as_micros() as u64, "epoch": report.epoch,
        "acked": report.acked, "verified": report.verified,
        "seed": if_open(workload.seed.into()), "offered_per_s": if_open(tenths(measured.offered_per_s()).into()),
        "shed": if_open(measured.shed.into()), "lag_p50_us": if_open(measured.lags.quantile_us(0.5).into()),
        "lag_p99_us": if_open(measured.lags.quantile_us(0.99).into()),
        "intervals": measured.intervals.iter().map(interval).collect::<Value>(),
    })
}

fn print(title: &str, workload: &AppendWorkload, report: &AppendReport, cross_zone: Option<CrossZone>) -> Result<()> {
    let measured = &report.measurement;
    let [p50, p99, p999, max] = [0.5, 0.99, 0.999, 1.0].map(|quantile| measured.latencies.quantile_us(quantile));
    let rate = measured.ops_per_s();
    let bandwidth = units::show_size((rate * workload.payload.size() as f64) as u64);
    let mut rows = vec![
        ["workload".into(), title.into()],
        ["throughput".into(), format!("{rate:.0} appends/s, {bandwidth}/s")],
        ["latency".into(), format!("p50 {p50:.0} µs, p99 {p99:.0} µs, p99.9 {p999:.0} µs, max {max:.0} µs")],
        ["longest stall".into(), format!("{:.1} ms", milliseconds(measured.stall_max))],
        checked_row(report.acked, report.verified),
    ];
    if workload.rate.is_some() {
        let offered = measured.offered;
        let shed = measured.shed;
        let lag = measured.lags.quantile_us(0.5);
        rows.push([
            "arrivals".into(),
            format!("{offered}, of which {shed} were shed; taken up {lag:.0} µs late at p50"),
        ]);
    }
    if let Some(CrossZone { sent, unrelayed }) = cross_zone {
        let sent = units::show_size(sent);
        let unrelayed = units::show_size(unrelayed);
        rows.push(["cross-zone".into(), format!("{sent} sent, instead of {unrelayed} without relays")]);
    }
    for (index, Interval { commits, p50_us, p99_us, max_us, .. }) in (0..).zip(&measured.intervals) {
        let start = workload.interval.unwrap_or_default() * index;
        let figures = format!("{commits} commits, p50 {p50_us:.0} µs, p99 {p99_us:.0} µs, max {max_us:.0} µs");
        rows.push([format!("from {start:?}"), figures]);
    }
    output::table(&rows)
}
