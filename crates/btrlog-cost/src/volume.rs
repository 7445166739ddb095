//! The same logs on block storage: a volume for each log and zone, provisioned for exactly the load.

use crate::prices::Volume;
use crate::{Bill, MIB, Prices, Workload};

/// EBS counts a larger write as several.
const WRITE_SIZE_MAX: f64 = 256.0 * 1024.0;

pub(crate) fn bill(workload: &Workload, prices: &Prices, name: &str, volume: &Volume, zones: u32) -> Bill {
    let bytes = workload.log_bytes_per_s();
    let batch = f64::from(workload.volume_batch);
    let writes = workload.log_rate() / batch * (batch * workload.stored_record_size() / WRITE_SIZE_MAX).ceil();
    let iops = writes.ceil().max(volume.iops_min.0);
    let mib_per_s = (bytes / MIB).ceil();
    // The least IOPS come with any size.
    let gb_for_iops = if iops > volume.iops_min.0 { iops / volume.iops_per_gb_max.0 } else { 0.0 };
    let gb = prices.gb(bytes * workload.retention.as_secs_f64()).max(gb_for_iops).max(volume.gb_min.0).ceil();

    let count = f64::from(workload.logs) * f64::from(zones);
    let bill = Bill {
        name: name.into(),
        zones,
        requests: count * (volume.iops_month.cost(iops) + volume.mib_per_s_month.cost(mib_per_s)),
        storage: count * gb * volume.gb_month.0,
        cross_zone: f64::from(zones - 1) * prices.gb(workload.payload_bytes_per_month()) * prices.cross_zone.gb.0,
        ..Bill::default()
    };
    let limits = [
        (mib_per_s, volume.mib_per_s_max.0, "MiB/s", "use more logs"),
        (iops, volume.iops_max.0, "IOPS", "raise --volume-batch or use more logs"),
        (gb, volume.gb_max.0, "GB", "lower --retention or use more logs"),
    ];
    limits.into_iter().fold(bill, |bill, (needed, most, unit, advice)| {
        bill.unless(needed > most, || format!("a log needs {needed} {unit}, and a volume has at most {most}: {advice}"))
    })
}
