//! An HTTP client for a node's `--metrics` port.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::harness::cluster::Node;
use crate::harness::process::eventually;

pub struct Endpoint(pub String);

impl Endpoint {
    pub fn of(node: &Node) -> Endpoint {
        Endpoint(node.ready["metrics"].as_str().unwrap().to_owned())
    }

    /// All that comes back, even if the server cuts the connection.
    pub fn exchange(&self, request: &str) -> String {
        let (mut stream, mut response) = (TcpStream::connect(&self.0).unwrap(), Vec::new());
        let _ = stream.write_all(request.as_bytes());
        let _ = stream.read_to_end(&mut response);
        String::from_utf8(response).unwrap()
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> (u16, String) {
        let response = self.exchange(&format!("GET {path} HTTP/1.1\r\nHost: node\r\n\r\n"));
        let (head, body) = response.split_once("\r\n\r\n").expect("a response");
        (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
    }

    /// On a loaded machine, a thread may miss a round.
    #[track_caller]
    pub fn passes(&self, path: &str) {
        eventually(&format!("{path} passes"), || self.get(path).0 == 200);
    }

    /// A page to which every thread has contributed.
    #[track_caller]
    pub fn scrape(&self) -> Page {
        let mut page = Page(String::new());
        eventually("every thread answers", || {
            page.0 = self.get("/metrics").1;
            page.sum("btrlog_ready") == 1.0
        });
        page
    }

    #[track_caller]
    pub fn reaches(&self, series: &str, value: f64) {
        eventually(&format!("{series} is {value}"), || self.scrape().sum(series) == value);
    }
}

pub struct Page(pub String);

impl Page {
    /// Each sample's name with its labels, and its value.
    pub fn samples(&self) -> impl Iterator<Item = (&str, f64)> {
        let lines = self.0.lines().filter(|line| !line.starts_with('#'));
        lines.map(|line| line.rsplit_once(' ').unwrap()).map(|(series, value)| (series, value.parse().unwrap()))
    }

    /// Of one series, or of all with that name.
    #[track_caller]
    pub fn sum(&self, wanted: &str) -> f64 {
        let found = self.samples().filter(|(series, _)| *series == wanted || series.split('{').next() == Some(wanted));
        found.map(|(_, value)| value).reduce(|a, b| a + b).unwrap_or_else(|| panic!("no {wanted} in {}", self.0))
    }
}
