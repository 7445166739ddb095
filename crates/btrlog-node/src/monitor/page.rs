//! The samples of one scrape, gathered in any order and written in Prometheus's text format.

use std::collections::BTreeMap;

use prometheus::TextEncoder;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};

/// Names and values. The encoder escapes the values.
pub type Labels<'a> = &'a [(&'a str, &'a str)];

/// Names are given without `btrlog_`.
#[derive(Debug, Default)]
pub struct Page(BTreeMap<&'static str, MetricFamily>);

impl Page {
    pub fn gauge(&mut self, name: &'static str, help: &str, labels: Labels, value: f64) {
        let mut gauge = Gauge::default();
        gauge.set_value(value);
        self.add(MetricType::GAUGE, name, help, labels, Metric::from_gauge(gauge));
    }

    pub fn counter(&mut self, name: &'static str, help: &str, labels: Labels, value: f64) {
        let mut counter = Counter::default();
        let mut metric = Metric::default();
        counter.set_value(value);
        metric.set_counter(counter);
        self.add(MetricType::COUNTER, name, help, labels, metric);
    }

    pub fn histogram(&mut self, name: &'static str, help: &str, labels: Labels, histogram: Metric) {
        self.add(MetricType::HISTOGRAM, name, help, labels, histogram);
    }

    fn add(&mut self, kind: MetricType, name: &'static str, help: &str, labels: Labels, mut metric: Metric) {
        let pair = |&(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value.into());
            pair
        };
        metric.set_label(labels.iter().map(pair).collect());
        let family = self.0.entry(name).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(format!("btrlog_{name}"));
            family.set_help(help.into());
            family.set_field_type(kind);
            family
        });
        family.mut_metric().push(metric);
    }

    pub fn finish(self) -> String {
        let families: Vec<_> = self.0.into_values().collect();
        TextEncoder::new().encode_to_string(&families).expect("each family has a name and a sample")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_cannot_end_its_value_or_its_line() {
        let mut page = Page::default();
        page.gauge("a", "A.", &[("zone", "é\"} 1\nb{c=\"\\")], 2.0);
        let expected = "# HELP btrlog_a A.\n# TYPE btrlog_a gauge\nbtrlog_a{zone=\"é\\\"} 1\\nb{c=\\\"\\\\\"} 2\n";
        assert_eq!(page.finish(), expected);
    }
}
