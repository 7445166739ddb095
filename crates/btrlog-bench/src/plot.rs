//! Plots, as SVG.

use std::ops::Range;

use plotters::coord::Shift;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
use serde::Deserialize;

use crate::{Error, Latencies, Result};

const POINTS: u32 = 400;
pub(crate) const FONT: (&str, u32) = ("sans-serif", 15);
const LATENCY_AXIS: &str = "Commit latency (µs, logarithmic)";
/// These are Okabe and Ito's colours, which the colour-blind can tell apart.
pub(crate) const COLOURS: [RGBColor; 8] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(213, 94, 0),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(240, 228, 66),
    RGBColor(0, 0, 0),
];

type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;
type Drawn = Result<(), Box<dyn std::error::Error>>;

/// Returns what `draw` puts on a white page. The library escapes all text.
pub(crate) fn canvas(
    size: (u32, u32),
    draw: impl FnOnce(&DrawingArea<SVGBackend<'_>, Shift>) -> Drawn,
) -> Result<String> {
    let mut svg = String::new();
    let draw_all = || -> Drawn {
        let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        area.fill(&WHITE)?;
        draw(&area)?;
        Ok(area.present()?)
    };
    draw_all().map_err(|error| Error::other(format!("the plot cannot be drawn: {error}")))?;
    Ok(svg)
}

fn render(
    title: &str,
    x: Range<f64>,
    y: Range<f64>,
    draw: impl for<'a> FnOnce(&mut Chart<'a, 'a>) -> Drawn,
) -> Result<String> {
    canvas((900, 500), |area| {
        let area = area.clone();
        let mut chart = ChartBuilder::on(&area)
            .caption(title, (FONT.0, 20))
            .margin(24)
            .x_label_area_size(48)
            .y_label_area_size(80)
            .build_cartesian_2d(x, y)?;
        draw(&mut chart)
    })
}

/// Shows a number with three significant digits, or all those before the point.
pub fn figure(number: f64) -> String {
    let decimals = (2.0 - number.log10().floor()).clamp(0.0, 12.0) as usize;
    let text = format!("{number:.decimals$}");
    if decimals == 0 { text } else { text.trim_end_matches('0').trim_end_matches('.').into() }
}

/// The library's own logarithmic axis crowds its labels when it spans little more than a decade.
fn height(latency_us: f64) -> f64 {
    latency_us.max(1.0).log10()
}

fn height_label(height: &f64) -> String {
    format!("{:.0}", 10f64.powf(*height))
}

/// The horizontal axis counts nines, which spreads out the tail: 1 is the 90th percentile and 2 the 99th.
pub fn latency_svg(title: &str, latencies: &Latencies) -> Result<String> {
    let quantile = |nines: f64| 1.0 - 10f64.powf(-nines);
    let height_at = |quantile| height(latencies.quantile_us(quantile));
    // The samples say nothing about rarer events than one in all of them.
    let nines_max = (latencies.count() as f64).log10().max(1.0);
    render(title, 0.0..nines_max, height_at(0.0) - 0.2..height_at(1.0) + 0.2, |chart| {
        chart
            .configure_mesh()
            .max_light_lines(0)
            .x_labels(nines_max as usize + 1)
            .x_label_formatter(&|nines| format!("{:.*}%", (nines - 2.0).max(0.0) as usize, 100.0 * quantile(*nines)))
            .y_label_formatter(&height_label)
            .x_desc("Percentile")
            .y_desc(LATENCY_AXIS)
            .label_style(FONT)
            .draw()?;
        let curve = (0..=POINTS).map(|point| nines_max * f64::from(point) / f64::from(POINTS));
        let curve = curve.map(|nines| (nines, height_at(quantile(nines))));
        chart.draw_series(LineSeries::new(curve, BLUE.stroke_width(2)))?;
        Ok(())
    })
}

/// Named series of points, which are joined by lines.
#[derive(Debug, Deserialize)]
pub struct LineChart {
    title: String,
    x_axis: String,
    y_axis: String,
    /// The vertical axis is logarithmic, and points at zero are left out.
    is_logarithmic: bool,
    series: Vec<(String, Vec<(f64, f64)>)>,
}

impl LineChart {
    pub fn svg(&self) -> Result<String> {
        let place =
            |&(x, y): &(f64, f64)| if self.is_logarithmic { (y > 0.0).then(|| (x, y.log10())) } else { Some((x, y)) };
        let points = || self.series.iter().flat_map(|(_, points)| points).filter_map(place);
        let right = points().map(|(x, _)| x).fold(f64::EPSILON, f64::max);
        let top = points().map(|(_, y)| y).reduce(f64::max).unwrap_or(1.0);
        let bottom = points().map(|(_, y)| y).fold(top, f64::min);
        let heights = if self.is_logarithmic { bottom - 0.2..top + 0.2 } else { 0.0..top.max(f64::EPSILON) * 1.1 };
        render(&self.title, 0.0..right * 1.05, heights, |chart| {
            chart
                .configure_mesh()
                .max_light_lines(0)
                .x_label_formatter(&|x| figure(*x))
                .y_label_formatter(&|y| figure(if self.is_logarithmic { 10f64.powf(*y) } else { *y }))
                .x_desc(&self.x_axis)
                .y_desc(&self.y_axis)
                .label_style(FONT)
                .draw()?;
            for ((name, points), colour) in self.series.iter().zip(COLOURS.iter().cycle()) {
                let style = colour.filled().stroke_width(2);
                let series =
                    chart.draw_series(LineSeries::new(points.iter().filter_map(place), style).point_size(3))?;
                series.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
            }
            Ok(chart.configure_series_labels().position(SeriesLabelPosition::UpperLeft).label_font(FONT).draw()?)
        })
    }
}

/// Each point is a throughput, with its p50 and p99 in microseconds.
pub fn sweep_svg(title: &str, points: &[[f64; 3]]) -> Result<String> {
    let curve = |column: usize| points.iter().map(|point| (point[0], point[column])).collect();
    let chart = LineChart {
        title: title.into(),
        x_axis: "Throughput (appends/s)".into(),
        y_axis: LATENCY_AXIS.into(),
        is_logarithmic: true,
        series: vec![("p50".into(), curve(1)), ("p99".into(), curve(2))],
    };
    chart.svg()
}

/// A named bar for each value.
pub fn bars_svg(title: &str, axis: &str, bars: &[(&str, f64)]) -> Result<String> {
    let highest = bars.iter().map(|(_, value)| *value).fold(f64::EPSILON, f64::max);
    render(title, -0.5..bars.len() as f64 - 0.5, 0.0..highest * 1.1, |chart| {
        let name = |x: &f64| bars.get(*x as usize).filter(|_| *x >= 0.0 && x.fract() == 0.0).map_or("", |bar| bar.0);
        chart
            .configure_mesh()
            .max_light_lines(0)
            .disable_x_mesh()
            .x_labels(bars.len() + 1)
            .x_label_formatter(&|x| name(x).into())
            .y_desc(axis)
            .label_style(FONT)
            .draw()?;
        let bar = |(x, (_, value)): (u8, &(&str, f64))| {
            Rectangle::new([(f64::from(x) - 0.25, 0.0), (f64::from(x) + 0.25, *value)], BLUE.mix(0.7).filled())
        };
        chart.draw_series((0..).zip(bars).map(bar))?;
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_axis_reaches_as_far_as_the_samples() {
        let mut latencies = Latencies::default();
        assert!(latency_svg("none", &latencies).unwrap().contains("</svg>"));
        (0..2000).for_each(|us| latencies.record(Duration::from_micros(100 + us)));
        let svg = latency_svg("some", &latencies).unwrap();
        assert!(svg.contains("99.9%") && !svg.contains("99.99%"), "{svg}");
    }

    #[test]
    fn a_line_chart_escapes_text_and_leaves_zeros_off_a_logarithmic_axis() {
        let json = r#"{"title": "<b> & c", "x_axis": "x", "y_axis": "y", "is_logarithmic": true,
                       "series": [["a", [[0, 0], [1, 0.5], [7, 9000]]], ["empty", []]]}"#;
        let mut chart: LineChart = serde_json::from_str(json).unwrap();
        assert!(chart.svg().unwrap().contains("&lt;b&gt; &amp; c"));
        assert_eq!(chart.svg().unwrap().matches("<circle").count(), 2);
        chart.is_logarithmic = false;
        assert_eq!(chart.svg().unwrap().matches("<circle").count(), 3);
    }
}
