//! The price file.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use toml::value::Date;

use crate::{Invalid, Result, require};

pub const BUILT_IN_PRICES: &str = include_str!("../prices.toml");
const MODES: [&str; 3] = ["quorum", "bucket", "chain"];

/// A price or a size. It is bounded, so that no product of them overflows.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(try_from = "f64")]
pub(crate) struct Amount(pub f64);

/// An [`Amount`] that can be divided by.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "f64")]
pub(crate) struct Positive(pub f64);

impl TryFrom<f64> for Amount {
    type Error = Invalid;

    fn try_from(number: f64) -> Result<Amount> {
        // `abs` turns -0.0 into a zero that prints as one.
        require((0.0..=1e12).contains(&number), "it must be a number from 0 to 1e12").map(|()| Amount(number.abs()))
    }
}

impl TryFrom<f64> for Positive {
    type Error = Invalid;

    fn try_from(number: f64) -> Result<Positive> {
        require((1e-3..=1e12).contains(&number), "it must be a number from 0.001 to 1e12").map(|()| Positive(number))
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Prices {
    date: Date,
    bytes_per_gb: Positive,
    pub(crate) cross_zone: CrossZone,
    pub(crate) node: Node,
    stores: BTreeMap<String, StorePrices>,
    #[serde(default)]
    pub(crate) volumes: BTreeMap<String, Volume>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct CrossZone {
    #[serde(default)]
    second_hand: bool,
    pub gb: Amount,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Node {
    #[serde(default)]
    second_hand: bool,
    pub hour: Amount,
    pub appends_per_s_max: Positive,
    pub mib_per_s_max: Positive,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StorePrices {
    #[serde(default)]
    second_hand: bool,
    pub(crate) million_puts: Amount,
    pub(crate) million_gets: Amount,
    pub(crate) gb_month: Amount,
    #[serde(default)]
    pub(crate) gb_put: Amount,
    #[serde(default)]
    pub(crate) gb_got: Amount,
    pub(crate) put_p50_ms: Positive,
    pub(crate) put_p99_ms: Positive,
    pub(crate) key_writes_per_s_max: Option<Positive>,
    #[serde(default)]
    pub(crate) one_zone: bool,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Volume {
    #[serde(default)]
    second_hand: bool,
    pub gb_month: Amount,
    pub iops_month: Tiers,
    #[serde(default)]
    pub mib_per_s_month: Tiers,
    pub gb_min: Amount,
    pub gb_max: Positive,
    pub iops_min: Amount,
    pub iops_max: Positive,
    pub iops_per_gb_max: Positive,
    pub mib_per_s_max: Positive,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tier {
    above: Amount,
    price: Amount,
}

#[derive(Debug, Default, Deserialize)]
#[serde(try_from = "Vec<Tier>")]
pub(crate) struct Tiers(Vec<Tier>);

impl TryFrom<Vec<Tier>> for Tiers {
    type Error = Invalid;

    fn try_from(tiers: Vec<Tier>) -> Result<Tiers> {
        require(tiers.is_sorted_by(|a, b| a.above.0 < b.above.0), "each tier's `above` must exceed the one before")?;
        Ok(Tiers(tiers))
    }
}

impl Tiers {
    pub fn cost(&self, quantity: f64) -> f64 {
        let (mut rest, mut cost) = (quantity, 0.0);
        for Tier { above, price } in self.0.iter().rev() {
            cost += (rest - above.0).max(0.0) * price.0;
            rest = rest.min(above.0);
        }
        cost
    }
}

impl Prices {
    /// The built-in prices, unless a file is given.
    pub fn load(path: Option<&Path>) -> Result<Prices> {
        let Some(path) = path else { return Prices::parse(BUILT_IN_PRICES) };
        let text = btrlog_io::read_text(path).map_err(|error| Invalid(error.to_string()));
        text.and_then(|text| Prices::parse(&text)).map_err(|cause| {
            Invalid(format!("price file {}: {cause}; `btrlog cost --print-prices` prints a valid one", path.display()))
        })
    }

    pub fn parse(text: &str) -> Result<Prices> {
        let prices: Prices = toml::from_str(text).map_err(|error| locate(text, &error))?;
        require(!prices.stores.is_empty(), "it has no store")?;
        for (name, store) in &prices.stores {
            let (p50, p99) = (store.put_p50_ms.0, store.put_p99_ms.0);
            require(p50 <= p99, format!("in stores.{name}, put_p99_ms is below put_p50_ms"))?;
        }
        for (name, volume) in &prices.volumes {
            require(!MODES.contains(&name.as_str()), format!("volumes.{name} has the name of a mode"))?;
            let is_ordered = volume.gb_min.0 <= volume.gb_max.0 && volume.iops_min.0 <= volume.iops_max.0;
            require(is_ordered, format!("in volumes.{name}, a minimum is above its maximum"))?;
        }
        Ok(prices)
    }

    pub fn date(&self) -> String {
        self.date.to_string()
    }

    pub fn store(&self, provider: &str) -> Result<&StorePrices> {
        let alike = || self.stores.iter().find(|(name, _)| name.eq_ignore_ascii_case(provider)).map(|(_, store)| store);
        self.stores.get(provider).or_else(alike).ok_or_else(|| {
            let known: Vec<_> = self.stores.keys().map(String::as_str).collect();
            Invalid(format!("there are no prices for {provider:?}: give --provider one of {}", known.join(", ")))
        })
    }

    /// Which of the sections that an estimate for this provider uses are second-hand.
    pub fn second_hand<'a>(&'a self, provider: &'a str) -> Vec<&'a str> {
        let store = self.store(provider).is_ok_and(|store| store.second_hand);
        let fixed = [(provider, store), ("cross_zone", self.cross_zone.second_hand), ("node", self.node.second_hand)];
        let volumes = self.volumes.iter().map(|(name, volume)| (name.as_str(), volume.second_hand));
        fixed.into_iter().chain(volumes).filter_map(|(name, is_so)| is_so.then_some(name)).collect()
    }

    pub(crate) fn gb(&self, bytes: f64) -> f64 {
        bytes / self.bytes_per_gb.0
    }
}

/// Names the line of a mistake. The message is one line, unlike the parser's own.
fn locate(text: &str, error: &toml::de::Error) -> Invalid {
    let message = error.message().replace("expected f64", "expected a number without quotes");
    let before = error.span().filter(|span| span.end > 0).and_then(|span| text.get(..span.start));
    let Some(index) = before.map(|before| before.matches('\n').count()) else { return Invalid(message) };
    let line: String = text.lines().nth(index).unwrap_or_default().trim().chars().take(60).collect();
    Invalid(format!("line {} (`{line}`): {message}", index + 1))
}
