//! Which logs stand for basins and streams.

use s2_common::basin::BasinName;
use s2_common::stream::StreamName;

use crate::error::{Error, Result};

/// Of the folder beside each log.
pub const APPLICATION: &str = "s2";
/// A basin's settings are kept beside an empty log of this name in it, so that a key for the basin covers them.
const MARKER: &str = "@basin";

pub fn marker_of(basin: &BasinName) -> String {
    format!("{basin}/{MARKER}")
}

pub fn log_of(basin: &BasinName, stream: &StreamName) -> Result<String> {
    if &**stream == MARKER {
        return Err(Error::invalid(format!("the name {MARKER} is reserved: choose another")));
    }
    Ok(format!("{basin}/{stream}"))
}

/// The basin that a log is in, and its stream unless it is the marker.
pub fn split(log: &str) -> Option<(BasinName, Option<StreamName>)> {
    let (basin, stream) = log.split_once('/')?;
    Some((basin.parse().ok()?, stream.parse().ok().filter(|_| stream != MARKER)))
}
