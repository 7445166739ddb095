//! The rows of an import. They are made beforehand, so that only the engine is timed.

use fastrand::Rng;

use crate::Payload;
use crate::rows::Rows;

#[derive(Debug)]
pub struct Table {
    /// Keys and values, in the order of the import.
    pub rows: Vec<(Vec<u8>, Vec<u8>)>,
    /// The size of all keys and values.
    pub bytes: u64,
}

impl Table {
    /// Makes rows with rising keys of 12 bytes, until they have `size` bytes.
    pub fn new(values: Payload, size: u64, is_shuffled: bool) -> Table {
        let (mut table, mut random) = (Table { rows: Vec::new(), bytes: 0 }, Rng::with_seed(1));
        while table.bytes < size {
            let number = table.rows.len() as u64;
            let key = format!("r/{number:010}").into_bytes();
            let value = match values {
                Payload::Json => Rows::shared().get(number).to_vec(),
                Payload::Random(size) => std::iter::repeat_with(|| random.u8(..)).take(size).collect(),
            };
            table.bytes += (key.len() + value.len()) as u64;
            table.rows.push((key, value));
        }
        if is_shuffled {
            random.shuffle(&mut table.rows);
        }
        table
    }
}
