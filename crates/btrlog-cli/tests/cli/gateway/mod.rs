//! `serve`, through HTTP.

mod doors;
mod failover;
mod guards;

use std::io::{Read, Write};
use std::net::TcpStream;

use btrlog_s2::{Connection, Failure};
use serde_json::Value;

use crate::harness::cluster::Cluster;
use crate::harness::process::{PATIENCE, Process};

pub struct Gateway {
    pub process: Process,
    pub address: String,
    pub token: String,
    pub ready: Value,
}

impl Gateway {
    pub fn start(cluster: &Cluster, arguments: &str) -> Gateway {
        Gateway::of(cluster.spawn(&format!("--json serve --listen 127.0.0.1:0 {arguments}")))
    }

    fn of(process: Process) -> Gateway {
        let ready = process.json_line();
        Gateway { address: ready["address"].as_str().unwrap().into(), process, token: "none".into(), ready }
    }

    /// It has the basin `shop-prod` with the stream `orders`.
    pub fn with_stream(cluster: &Cluster, arguments: &str) -> Gateway {
        let gateway = Gateway::start(cluster, arguments);
        gateway.ok("PUT basins/shop-prod", "");
        gateway.ok("PUT streams/orders", "");
        gateway
    }

    async fn connect(&self) -> Result<Connection, Failure> {
        let mut connection = Connection::open(&self.address).await?;
        connection.token.clone_from(&self.token);
        Ok(connection)
    }

    fn call(&self, request: &str, json: &str) -> Result<Value, Failure> {
        let (method, path) = request.split_once(' ').unwrap();
        let text = btrlog_s2::run(async { self.connect().await?.call(method, path, json).await })?;
        Ok(serde_json::from_str(&text).unwrap_or_default())
    }

    #[track_caller]
    fn ok(&self, request: &str, json: &str) -> Value {
        self.call(request, json).unwrap()
    }

    #[track_caller]
    fn refuses(&self, request: &str, json: &str, status: u16, message: &str) {
        let failure = self.call(request, json).unwrap_err();
        assert!(failure.0 == status && failure.1.contains(message), "{failure:?}");
    }

    /// Appends one record to `orders`, and returns its sequence number. `more` has other fields of the request.
    fn append(&self, body: &str, more: &str) -> Result<u64, Failure> {
        let ack = self.call(APPEND, &format!(r#"{{"records": [{{"body": "{body}"}}]{more}}}"#))?;
        Ok(ack["start"]["seq_num"].as_u64().unwrap())
    }

    #[track_caller]
    fn bodies(&self, query: &str) -> Vec<String> {
        let batch = self.ok(&format!("GET streams/orders/records?{query}"), "");
        batch["records"].as_array().unwrap().iter().map(|record| record["body"].as_str().unwrap_or("").into()).collect()
    }

    /// One exchange in HTTP/1.1. `head` lacks the last of its headers.
    pub fn raw(&self, head: &str, body: &[u8]) -> String {
        let mut socket = TcpStream::connect(&self.address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let head = head.replace('\n', "\r\n") + "\r\nS2-Basin: shop-prod\r\nConnection: close\r\n\r\n";
        // A refusal may come, and the connection end, before all is sent.
        _ = socket.write_all(&[head.as_bytes(), body].concat());
        let mut answer = Vec::new();
        _ = socket.read_to_end(&mut answer);
        String::from_utf8_lossy(&answer).into()
    }
}

const APPEND: &str = "POST streams/orders/records";

fn command(name: &str, body: &str) -> String {
    format!(r#"{{"records": [{{"headers": [["", "{name}"]], "body": "{body}"}}]}}"#)
}

/// For a sequence number below 128.
fn trim(before: u8) -> String {
    command("trim", &format!("{}\\u{before:04x}", "\\u0000".repeat(7)))
}
