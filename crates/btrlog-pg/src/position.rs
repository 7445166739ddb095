//! Places in the WAL, and the names of its files.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A byte of the WAL. PostgreSQL calls it an LSN, which in btrlog is the number of a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Position(pub(crate) u64);

impl Position {
    /// Leaves room to add to any position.
    pub(crate) const MAX: Position = Position(u64::MAX - (1 << 32));

    pub(crate) fn new(value: u64) -> Option<Position> {
        Some(Position(value)).filter(|it| *it <= Position::MAX)
    }

    /// The start of its segment or page.
    pub(crate) fn floor(self, size: u64) -> Position {
        Position(self.0 - self.0 % size)
    }
}

impl Add<u64> for Position {
    type Output = Position;
    fn add(self, size: u64) -> Position {
        Position(self.0 + size)
    }
}

impl Sub for Position {
    type Output = u64;
    fn sub(self, earlier: Position) -> u64 {
        self.0 - earlier.0
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

fn hexadecimal(text: &str) -> Option<u32> {
    u32::from_str_radix(text, 16).ok().filter(|_| !text.starts_with('+'))
}

impl FromStr for Position {
    type Err = &'static str;
    fn from_str(text: &str) -> Result<Position, Self::Err> {
        let halves = text.trim().split_once('/').and_then(|(high, low)| hexadecimal(high).zip(hexadecimal(low)));
        let position = halves.and_then(|(high, low)| Position::new(u64::from(high) << 32 | u64::from(low)));
        position.ok_or("write it as PostgreSQL does, like 0/1A2B3C8")
    }
}

impl TryFrom<String> for Position {
    type Error = &'static str;
    fn try_from(text: String) -> Result<Position, Self::Error> {
        text.parse()
    }
}

impl From<Position> for String {
    fn from(position: Position) -> String {
        position.to_string()
    }
}

/// What recovery can ask for.
#[derive(Debug, PartialEq, Eq)]
pub enum WalFile {
    History { timeline: u32 },
    Segment { timeline: u32, start: Position },
}

impl WalFile {
    pub fn parse(name: &str, segment_size: u64) -> Option<WalFile> {
        let field = |index: usize| hexadecimal(name.get(8 * index..8 * index + 8)?);
        let timeline = field(0)?;
        if &name[8..] == ".history" {
            return Some(WalFile::History { timeline });
        }
        let high = u64::from(field(1)?) << 32;
        let low = u64::from(field(2)?) * segment_size;
        let start = Position::new(high | low).filter(|_| name.len() == 24 && low < 1 << 32)?;
        Some(WalFile::Segment { timeline, start })
    }

    pub fn name(&self, segment_size: u64) -> String {
        match *self {
            WalFile::History { timeline } => format!("{timeline:08X}.history"),
            WalFile::Segment { timeline, start } => {
                format!("{timeline:08X}{:08X}{:08X}", start.0 >> 32, u64::from(start.0 as u32) / segment_size)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_are_spelled_as_in_postgresql() {
        assert_eq!(" 1a/0000b8\n".parse(), Ok(Position(0x1a_0000_00b8)));
        assert_eq!(Position(0x1a_0000_00b8).to_string(), "1A/B8");
        for text in ["", "1", "1/", "+1/2", "1/2/3", "100000000/0", "FFFFFFFF/FFFFFFFF", "é/1"] {
            assert!(text.parse::<Position>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_file_name_depends_on_the_segment_size() {
        let segment = |timeline, start| Some(WalFile::Segment { timeline, start: Position(start) });
        assert_eq!(WalFile::parse("0000000A00000002000000FF", 16 << 20), segment(10, 0x2_ff00_0000));
        assert_eq!(WalFile::parse("000000010000000200000100", 1 << 20), segment(1, 0x2_1000_0000));
        assert_eq!(WalFile::parse("0000001F.history", 1 << 20), Some(WalFile::History { timeline: 31 }));
        for name in ["0000000A00000002000000FF", "0000001F.history"] {
            assert_eq!(WalFile::parse(name, 16 << 20).unwrap().name(16 << 20), name);
        }
        for name in ["", "000000010000000200000100", "0000000100000002000000010", "0000000é.history", "../x"] {
            assert_eq!(WalFile::parse(name, 16 << 20), None, "{name}");
        }
    }
}
