//! What is used, and what that costs.

use std::ops::{Add, Mul};

use crate::{Prices, StorePrices};

/// One way of keeping the logs. Amounts are dollars a month.
#[derive(Clone, Debug, Default)]
pub struct Bill {
    /// A mode, or a kind of volume.
    pub name: String,
    pub zones: u32,
    /// For a volume, its provisioned IOPS and throughput.
    pub requests: f64,
    pub storage: f64,
    pub cross_zone: f64,
    /// What `cross_zone` would be if no node passed records on. Only for mode quorum.
    pub cross_zone_unrelayed: Option<f64>,
    pub nodes: f64,
    pub node_count: u64,
    /// The commits a second of each log, in the modes that commit in the store.
    pub commits_per_s: Option<f64>,
    /// Why it cannot sustain the workload, in which case the amounts buy nothing.
    pub obstacle: Option<String>,
}

impl Bill {
    pub fn total(&self) -> f64 {
        self.requests + self.storage + self.cross_zone + self.nodes
    }

    /// Notes an obstacle if it applies, unless the bill has one already.
    pub(crate) fn unless(self, is_blocked: bool, obstacle: impl FnOnce() -> String) -> Bill {
        Bill { obstacle: self.obstacle.or_else(|| is_blocked.then(obstacle)), ..self }
    }
}

/// Requests to a store.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// LISTs count too, since they cost the same.
    pub puts: f64,
    pub gets: f64,
    pub bytes_put: f64,
    pub bytes_got: f64,
}

impl Usage {
    pub fn fits_in(&self, bound: &Usage) -> bool {
        self.puts <= bound.puts
            && self.gets <= bound.gets
            && self.bytes_put <= bound.bytes_put
            && self.bytes_got <= bound.bytes_got
    }

    /// What these requests cost, in dollars.
    pub fn cost(&self, prices: &Prices, store: &StorePrices) -> f64 {
        (self.puts * store.million_puts.0 + self.gets * store.million_gets.0) / 1e6
            + prices.gb(self.bytes_put * store.gb_put.0 + self.bytes_got * store.gb_got.0)
    }
}

impl Add for Usage {
    type Output = Usage;

    fn add(self, other: Usage) -> Usage {
        Usage {
            puts: self.puts + other.puts,
            gets: self.gets + other.gets,
            bytes_put: self.bytes_put + other.bytes_put,
            bytes_got: self.bytes_got + other.bytes_got,
        }
    }
}

impl Mul<f64> for Usage {
    type Output = Usage;

    fn mul(self, times: f64) -> Usage {
        Usage {
            puts: self.puts * times,
            gets: self.gets * times,
            bytes_put: self.bytes_put * times,
            bytes_got: self.bytes_got * times,
        }
    }
}
