//! The settings of the key-value engine, which `kv` and its benchmarks share.

use std::time::Duration;

use btrlog::ErrorKind;
use btrlog_kv::{Durability, Layout, Options, Policy, Release};
use clap::{Args, ValueEnum};

use crate::failure::{Failure, Result};
use crate::units;

/// They are global, so that they may also follow a subcommand.
#[derive(Clone, Debug, Default, Args)]
pub struct EngineOptions {
    /// The most memory that pages take [default: 256MiB]
    #[arg(long, global = true, help_heading = HEADING, value_name = "SIZE", allow_hyphen_values = true)]
    #[arg(value_parser = units::parse_size::<usize>)]
    pub cache_size: Option<usize>,
    /// Of a new database: 8KiB or 16KiB [default: 8KiB]
    #[arg(long, global = true, help_heading = HEADING, value_name = "SIZE", allow_hyphen_values = true)]
    #[arg(value_parser = units::parse_size::<usize>)]
    pub page_size: Option<usize>,
    /// Of a new database: packed suits any disk, and sparse a drive that compresses [default: packed]
    #[arg(long, global = true, help_heading = HEADING, value_enum, ignore_case = true)]
    pub layout: Option<LayoutName>,
    /// With layout sparse, which it implies: whether a changed page is written whole, or only its changes [default: adaptive]
    #[arg(long, global = true, help_heading = HEADING, value_enum, ignore_case = true)]
    pub policy: Option<PolicyName>,
    /// With policy paper, the changes beyond which the whole page is written [default: 2KiB]
    #[arg(long, global = true, help_heading = HEADING, value_name = "SIZE", allow_hyphen_values = true)]
    #[arg(value_parser = units::parse_size::<usize>)]
    pub threshold: Option<usize>,
    /// With policy paper, the unit in which changes are written [default: 128]
    #[arg(long, global = true, help_heading = HEADING, value_name = "SIZE", allow_hyphen_values = true)]
    #[arg(value_parser = units::parse_size::<usize>)]
    pub delta_segment: Option<usize>,
    /// With layout sparse, which it implies: what happens to a page's old copies [default: keep]
    #[arg(long, global = true, help_heading = HEADING, value_enum, ignore_case = true)]
    pub release: Option<ReleaseName>,
    /// Sync this often, and not at each commit. A crash may lose the commits since
    #[arg(long, global = true, help_heading = HEADING, value_name = "DURATION", allow_hyphen_values = true)]
    #[arg(value_parser = units::parse_positive_duration)]
    pub sync_interval: Option<Duration>,
    /// How much redo log leads to a checkpoint [default: 64MiB]
    #[arg(long, global = true, help_heading = HEADING, value_name = "SIZE", allow_hyphen_values = true)]
    #[arg(value_parser = units::parse_size::<u64>)]
    pub checkpoint_size: Option<u64>,
}

const HEADING: &str = "Engine options";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LayoutName {
    Packed,
    Sparse,
}

impl From<LayoutName> for Layout {
    fn from(name: LayoutName) -> Layout {
        if name == LayoutName::Packed { Layout::Packed } else { Layout::Sparse }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum PolicyName {
    Adaptive,
    Paper,
    FullPage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum ReleaseName {
    Keep,
    Zero,
    Trim,
}

impl EngineOptions {
    /// Changes only the settings that were given.
    pub fn apply(&self, options: Options) -> Result<Options> {
        let release = self.release.map(|name| match name {
            ReleaseName::Keep => Release::Keep,
            ReleaseName::Zero => Release::Zero,
            ReleaseName::Trim => Release::Trim,
        });
        let options = self.cache_size.into_iter().fold(options, Options::cache_size);
        let options = self.page_size.into_iter().fold(options, Options::page_size);
        let options = self.layout.map(Layout::from).into_iter().fold(options, Options::layout);
        let options = self.chosen_policy()?.into_iter().fold(options, Options::policy);
        let options = release.into_iter().fold(options, Options::release);
        let options = self.sync_interval.map(Durability::Interval).into_iter().fold(options, Options::durability);
        Ok(self.checkpoint_size.into_iter().fold(options, Options::checkpoint_size))
    }

    /// Whether a new database gets the sparse layout.
    pub fn is_sparse(&self) -> bool {
        self.layout.map_or(self.policy.is_some() || self.release.is_some(), |name| name == LayoutName::Sparse)
    }

    pub fn chosen_policy(&self) -> Result<Option<Policy>> {
        let mut policy = self.policy.map(|name| match name {
            PolicyName::Adaptive => Policy::Adaptive,
            PolicyName::Paper => Policy::PAPER,
            PolicyName::FullPage => Policy::FullPage,
        });
        if let Some(Policy::Paper { threshold, segment_size }) = &mut policy {
            *threshold = self.threshold.unwrap_or(*threshold);
            *segment_size = self.delta_segment.unwrap_or(*segment_size);
        } else if let Some(flag) =
            self.threshold.map(|_| "--threshold").or(self.delta_segment.map(|_| "--delta-segment"))
        {
            let message = format!("{flag} is a setting of policy paper: add --policy paper, or drop it");
            return Err(Failure::new(ErrorKind::Invalid, message));
        }
        Ok(policy)
    }
}
