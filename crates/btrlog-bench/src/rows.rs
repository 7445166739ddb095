//! JSON rows like those of a ledger. They are made once, so that taking one costs a benchmark next to nothing.

use std::sync::OnceLock;

/// The mean size of a row.
pub(crate) const SIZE: usize = 128;
/// Rows repeat after 8 MiB. That is further back than a segment's block reaches, or the window of `zstd -3`.
pub(crate) const COUNT: u64 = 1 << 16;

const GIVEN_NAMES: [&str; 24] = [
    "Ada", "Amara", "Bo", "Carlos", "Chen", "Dmitri", "Elena", "Fatima", "Grace", "Hiro", "Ines", "Jamal", "Kofi",
    "Lena", "Mateo", "Mei", "Noor", "Olga", "Priya", "Rosa", "Sven", "Tom", "Uma", "Yusuf",
];
const SURNAMES: [&str; 24] = [
    "Abe", "Bauer", "Costa", "Diaz", "Eriksen", "Fischer", "Garcia", "Haddad", "Ito", "Jones", "Kim", "Kowalski", "Li",
    "Mensah", "Novak", "Okafor", "Patel", "Rossi", "Silva", "Smith", "Tanaka", "Weber", "Wu", "Zhang",
];
const KINDS: [&str; 6] = ["sale", "sale", "sale", "refund", "transfer", "fee"];

#[derive(Debug)]
pub(crate) struct Rows {
    text: String,
    /// Where each row starts, and where the last one ends.
    bounds: Vec<usize>,
}

impl Rows {
    pub fn shared() -> &'static Rows {
        static ROWS: OnceLock<Rows> = OnceLock::new();
        ROWS.get_or_init(Rows::generate)
    }

    fn generate() -> Rows {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut rows = Rows { text: String::new(), bounds: vec![0] };
        let mut ms = 8 * 3_600_000;
        for id in 400_000..400_000 + COUNT {
            ms += rng.u32(..800);
            let (hour, minute, second) = (ms / 3_600_000, ms / 60_000 % 60, ms / 1000 % 60);
            let at = format!("2026-03-02T{hour:02}:{minute:02}:{second:02}.{:03}Z", ms % 1000);
            let mut choose = |words: &[&'static str]| words[rng.u32(..words.len() as u32) as usize];
            let (name, kind) = ([choose(&GIVEN_NAMES), choose(&SURNAMES)].join(" "), choose(&KINDS));
            let (account, reference, digits) = (rng.u32(..10_000), rng.u64(..1 << 48), rng.u32(3..=6));
            let cents = rng.u32(1..10u32.pow(digits));
            let amount = format!("{}.{:02}", cents / 100, cents % 100);
            rows.text += &format!(r#"{{"id":{id},"at":"{at}","acct":{account},"name":"{name}","#);
            rows.text += &format!(r#""type":"{kind}","amount":{amount},"ref":"{reference:012x}"}}"#);
            rows.bounds.push(rows.text.len());
        }
        rows
    }

    #[inline]
    pub fn get(&self, number: u64) -> &[u8] {
        let index = (number % COUNT) as usize;
        &self.text.as_bytes()[self.bounds[index]..self.bounds[index + 1]]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_are_json_of_the_stated_size() {
        let rows = Rows::shared();
        for row in (0..COUNT).map(|number| rows.get(number)) {
            assert!((100..=150).contains(&row.len()));
            serde_json::from_slice::<serde::de::IgnoredAny>(row).unwrap();
        }
        assert_eq!((rows.text.len() as f64 / COUNT as f64).round(), SIZE as f64);
    }
}
