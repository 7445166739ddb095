//! Runs side by side: a line of bars for each phase, and a colour for each run.

use plotters::prelude::*;

use super::{RUNS_MAX, Row, Run};
use crate::plot::{COLOURS, FONT, canvas};
use crate::{Result, figure};

const WIDTH: i32 = 1100;
const MARGIN: i32 = 24;
const NAMES_WIDTH: i32 = 130;
const COLUMN_WIDTH: i32 = 310;
/// The rest of a column is for the figure.
const BAR_LENGTH_MAX: f64 = 230.0;
const LINE_HEIGHT: i32 = 18;
const GAP: i32 = 8;
const _: () = assert!(RUNS_MAX <= COLOURS.len(), "each run has a colour");

type Column = (&'static str, fn(&Row) -> f64);
const COLUMNS: [Column; 3] = [
    ("Operations a second", |row| row.ops_per_s),
    ("p50 in ms", |row| row.p50_us / 1000.0),
    ("p99 in ms", |row| row.p99_us / 1000.0),
];

/// The bars are logarithmic, since the phases differ by several powers of ten.
pub fn runs_svg(runs: &[Run]) -> Result<String> {
    let names = Run::row_names(runs);
    let lines = runs.len() as i32;
    let header = MARGIN + lines * LINE_HEIGHT + 2 * GAP;
    let top = |index: usize| header + LINE_HEIGHT + GAP + index as i32 * (lines * LINE_HEIGHT + GAP);
    canvas((WIDTH as u32, (top(names.len()) + MARGIN) as u32), |area| {
        let write = |text: &str, at| area.draw(&Text::new(text, at, FONT));
        let bar = |(x, y), length, colour: RGBColor| {
            area.draw(&Rectangle::new([(x, y), (x + length, y + LINE_HEIGHT - 4)], colour.filled()))
        };
        for ((line, run), colour) in (0..).zip(runs).zip(COLOURS) {
            bar((MARGIN, MARGIN + line * LINE_HEIGHT), 20, colour)?;
            write(&run.label, (MARGIN + 20 + GAP, MARGIN + line * LINE_HEIGHT))?;
        }
        for (index, name) in names.iter().enumerate() {
            write(name, (MARGIN, top(index)))?;
        }
        for (column, (title, value)) in (0..).zip(COLUMNS) {
            let x = MARGIN + NAMES_WIDTH + column * COLUMN_WIDTH;
            write(&format!("{title} (logarithmic)"), (x, header))?;
            let values = runs.iter().flat_map(|run| &run.phases).map(value).filter(|value| *value > 0.0);
            let (least, most) = values.fold((f64::MAX, f64::MIN_POSITIVE), |(a, b), it| (a.min(it), b.max(it)));
            // The bars start a power of ten below the least value.
            let share =
                |value: f64| if value > 0.0 { (10.0 * value / least).ln() / (10.0 * most / least).ln() } else { 0.0 };
            for (index, name) in names.iter().enumerate() {
                for ((line, run), colour) in (0..).zip(runs).zip(COLOURS) {
                    let Some(value) = run.row(name).map(value) else { continue };
                    let y = top(index) + line * LINE_HEIGHT;
                    let length = (share(value) * BAR_LENGTH_MAX) as i32;
                    bar((x, y), length, colour)?;
                    write(&figure(value), (x + length + GAP / 2, y + 1))?;
                }
            }
        }
        Ok(())
    })
}
