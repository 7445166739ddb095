//! Packed databases whose checksums are right, and whose contents are not.

use crate::dice::for_seeds;
use crate::forgery::{exercise, sample, sample_with_first_leaf};
use crate::tally::Tally;

const OUTCOMES: [&str; 6] =
    ["sound", "table of pages", "is not the copy", "is malformed", "not in the map", "not in the tree"];

#[test]
fn the_forged_sample_is_sound() {
    let checked = exercise(&sample()).unwrap();
    assert_eq!((checked.entries, checked.tables, checked.pages), (4, 1, 7));
}

#[test]
fn a_child_that_cannot_exist_ends_each_scan() {
    for page in [1000, u32::MAX - 1, u32::MAX] {
        let error = exercise(&sample_with_first_leaf(page)).unwrap_err();
        assert_eq!(error.kind(), btrlog_kv::ErrorKind::Corrupt, "{page}: {error}");
    }
}

#[test]
fn no_mutation_of_it_causes_a_panic() {
    let (sample, mut tally) = (sample(), Tally::default());
    let is_whole = for_seeds(1500, |mut dice| {
        let mut input = sample.clone();
        for _ in 0..dice.within(1..4) {
            // The fields of the superblock come first, and the table's entries last.
            let (near_an_end, anywhere) = (dice.below(24), dice.below(input.len()));
            let at = dice.pick(&[near_an_end, input.len() - 1 - near_an_end, anywhere, anywhere]);
            let bytes = [dice.below(8) as u8, dice.below(256) as u8, input[at] ^ 1 << dice.below(8)];
            input[at] = dice.pick(&bytes);
        }
        let outcome = exercise(&input).map_or_else(|error| error.to_string(), |_| "sound".into());
        OUTCOMES.into_iter().for_each(|words| tally.note(words, outcome.contains(words)));
    });
    println!("{tally:#?}");
    if is_whole {
        tally.require(5, &OUTCOMES);
    }
}
