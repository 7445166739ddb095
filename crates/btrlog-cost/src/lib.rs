//! What a workload costs on btrlog and on block storage. **Internal: this crate has no stable API.**
//!
//! `docs/operating/cost.md` states the model.

mod bill;
mod modes;
mod pipeline;
mod prices;
mod volume;
mod workload;

pub use bill::{Bill, Usage};
pub use prices::{BUILT_IN_PRICES, Prices, StorePrices};
pub use workload::Workload;

/// A month has 30 days.
pub const MONTH_S: f64 = 30.0 * 86_400.0;
const MIB: f64 = (1 << 20) as f64;

pub type Result<T> = std::result::Result<T, Invalid>;

/// A workload or a price file that makes no sense.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

fn require(is_valid: bool, problem: impl Into<String>) -> Result<()> {
    if is_valid { Ok(()) } else { Err(Invalid(problem.into())) }
}

/// A month's bill for each mode and each kind of volume, in one zone and then in three.
pub fn estimate(workload: &Workload, prices: &Prices, provider: &str) -> Result<Vec<Bill>> {
    workload.check()?;
    let store = prices.store(provider)?;
    let bucket = modes::bucket(workload, prices, store);
    let chain = modes::chain(workload, prices, store);
    let mut bills = Vec::new();
    for zones in [1, 3] {
        let modes = [modes::quorum(workload, prices, store, zones), bucket.clone(), chain.clone()];
        bills.extend(modes.map(|bill| {
            Bill { zones, ..bill }.unless(zones > 1 && store.one_zone, || format!("{provider} keeps data in one zone"))
        }));
        bills.extend(prices.volumes.iter().map(|(name, kind)| volume::bill(workload, prices, name, kind, zones)));
    }
    Ok(bills)
}
