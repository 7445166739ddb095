//! `cost`.

use std::time::Duration;

use btrlog_bench::figure;
use btrlog_cost::{BUILT_IN_PRICES, Bill, Workload, estimate};
use serde_json::{Value, json};

use crate::failure::Result;
use crate::options::{Global, Pricing};
use crate::output::{self, counted};
use crate::units;

#[derive(Debug, clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Cost {
    /// Appends to all logs together, such as 5000, 20k/s or 100M/month
    #[arg(long, value_name = "R", default_value = "1000/s", allow_hyphen_values = true, value_parser = units::parse_rate)]
    rate: f64,
    /// The size of a record
    #[arg(long, default_value = "128", allow_hyphen_values = true, value_parser = units::parse_size::<usize>)]
    size: usize,
    /// How many logs share the load
    #[arg(long, value_name = "N", default_value_t = 1)]
    logs: u32,
    /// How long a record is kept
    #[arg(long, value_name = "DURATION", default_value = "7d", allow_hyphen_values = true)]
    #[arg(value_parser = units::parse_duration)]
    retention: Duration,
    /// How many readers follow each log
    #[arg(long, value_name = "N", default_value_t = 0)]
    followers: u32,
    /// How often an idle follower polls the store
    #[arg(long, value_name = "DURATION", default_value = "200ms", allow_hyphen_values = true)]
    #[arg(value_parser = units::parse_positive_duration)]
    poll_interval: Duration,
    /// How many nodes get each record, in mode quorum
    #[arg(long, value_name = "N", default_value_t = 3)]
    replicas: u32,
    /// How many bytes of records go into one object in the store, before compression
    #[arg(long, value_name = "SIZE", default_value = "16MiB", allow_hyphen_values = true)]
    #[arg(value_parser = units::parse_size::<u64>)]
    segment_size: u64,
    /// How many times smaller records are in segments than outside, as `bench scan` reports it
    #[arg(long, value_name = "RATIO", default_value_t = 1.0)]
    compression_ratio: f64,
    /// How many PUTs a log may have in flight, in mode bucket
    #[arg(long, value_name = "N", default_value_t = 4)]
    puts_in_flight: u32,
    /// How many commits a second a log may make, in mode bucket
    #[arg(long, value_name = "N", default_value_t = 200)]
    puts_per_second: u32,
    /// How many records go into one write to a volume
    #[arg(long, value_name = "N", default_value_t = 1)]
    volume_batch: u32,
    #[command(flatten)]
    pricing: Pricing,
    /// Print the built-in price file, to edit and pass as --prices
    #[arg(long, conflicts_with = "prices")]
    print_prices: bool,
}

impl Cost {
    pub fn run(self, global: &Global) -> Result<()> {
        if self.print_prices {
            return match global.json {
                true => output::line(json!({"toml": BUILT_IN_PRICES})),
                false => output::line(BUILT_IN_PRICES.trim_end()),
            };
        }
        let workload = Workload {
            rate: self.rate,
            record_size: self.size,
            logs: self.logs,
            retention: self.retention,
            followers: self.followers,
            poll_interval: self.poll_interval,
            replicas: self.replicas,
            segment_size: self.segment_size,
            compression_ratio: self.compression_ratio,
            puts_in_flight: self.puts_in_flight,
            puts_per_second: self.puts_per_second,
            volume_batch: self.volume_batch,
        };
        let prices = self.pricing.load()?;
        let bills = estimate(&workload, &prices, &self.pricing.provider)?;
        let second_hand = prices.second_hand(&self.pricing.provider);
        if global.json {
            let bills: Value = bills.iter().map(to_json).collect();
            return output::line(json!({"prices_date": prices.date(), "second_hand": second_hand, "bills": bills}));
        }
        let say = |text: String| output::line(output::printable(&text));
        let ratio = self.compression_ratio;
        let compressed = if ratio > 1.0 { format!(", compressed {ratio} times") } else { String::new() };
        say(format!(
            "Dollars a month for {} appends/s of {} in {}, kept for {} days{compressed}, on {}:",
            figure(self.rate),
            units::show_size(self.size as u64),
            counted(self.logs.into(), "log"),
            figure(self.retention.as_secs_f64() / 86_400.0),
            self.pricing.provider
        ))?;
        let header = ["", "ZONES", "REQUESTS", "STORAGE", "CROSS-ZONE", "NODES", "TOTAL", ""].map(String::from);
        output::figures(&std::iter::once(header.into()).chain(bills.iter().map(to_row)).collect::<Vec<_>>())?;
        let marked = if second_hand.is_empty() { "none".into() } else { second_hand.join(", ") };
        say(format!("Prices of {}. Second-hand: {marked}.", prices.date()))
    }
}

fn to_json(bill: &Bill) -> Value {
    let round = |number: f64| (number * 1e6).round() / 1e6;
    let amount = |dollars: f64| bill.obstacle.is_none().then(|| round(dollars));
    json!({
        "name": bill.name, "zones": bill.zones, "obstacle": bill.obstacle, "total": amount(bill.total()),
        "requests": amount(bill.requests), "storage": amount(bill.storage), "nodes": amount(bill.nodes),
        "cross_zone": amount(bill.cross_zone), "cross_zone_unrelayed": bill.cross_zone_unrelayed.and_then(amount),
        "node_count": bill.node_count, "commits_per_s": bill.commits_per_s.map(round),
    })
}

fn to_row(bill: &Bill) -> Vec<String> {
    let amounts = [bill.requests, bill.storage, bill.cross_zone, bill.nodes, bill.total()];
    let amounts = amounts.map(|dollars| if bill.obstacle.is_some() { "-".into() } else { format!("{dollars:.2}") });
    let nodes = counted(bill.node_count, "node");
    let remark = match (&bill.obstacle, bill.commits_per_s, bill.cross_zone_unrelayed) {
        (Some(obstacle), ..) => format!("cannot: {obstacle}"),
        (_, Some(commits), _) => format!("{} commits/s in each log", figure(commits)),
        (_, _, Some(unrelayed)) if unrelayed > bill.cross_zone => {
            format!("{nodes}; cross-zone would be {unrelayed:.2} without relays")
        }
        (_, _, Some(_)) => nodes,
        _ => "block storage".into(),
    };
    [bill.name.clone(), bill.zones.to_string()].into_iter().chain(amounts).chain([remark]).collect()
}
