//! Running one case in every mode. Only mode `quorum` gets nodes.

use btrlog::blocking::Log;
use btrlog::{LogOptions, Mode};

use crate::cluster::{Cluster, OneLog, payload};

macro_rules! in_every_mode {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            use btrlog::Mode;

            #[test]
            fn quorum() {
                crate::cases::run(Mode::Quorum, super::$case);
            }

            #[test]
            fn bucket() {
                crate::cases::run(Mode::Bucket, super::$case);
            }

            #[test]
            fn chain() {
                crate::cases::run(Mode::Chain, super::$case);
            }
        }
    )*};
}
pub(crate) use in_every_mode;

pub struct Case {
    pub cluster: Cluster,
    pub options: LogOptions,
    pub log: Log,
}

pub fn run(mode: Mode, case: fn(Case)) {
    let cluster = if mode == Mode::Quorum { Cluster::start().unwrap() } else { Cluster::with_nodes(0).unwrap() };
    let options = LogOptions::default().mode(mode).segment_size(10 * (120 + 16)).puts_per_second(100_000);
    let log = cluster.create(options.clone());
    assert_eq!(log.info().unwrap().mode, mode);
    case(Case { cluster, options, log });
}

pub fn numbered(lsns: std::ops::RangeInclusive<u64>) -> Vec<Vec<u8>> {
    lsns.map(|lsn| payload(lsn, 120)).collect()
}
