//! Serves an empty store with simulated latency until it is killed. Its first line of output is the endpoint.

use std::net::SocketAddr;
use std::process::ExitCode;

use btrlog_mock::{Latency, MockStore};
use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// An in-memory S3 server with simulated latency. It takes any bucket name and any keys.
#[derive(Parser)]
#[command(name = "latency-store")]
struct Arguments {
    /// A loopback address; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0")]
    listen: SocketAddr,
    /// s3 (p50 55 ms, p99 127 ms), express (10 ms, 12 ms) or none
    #[arg(long, value_name = "PROFILE", default_value = "none")]
    latency: Latency,
    /// Fixes the series of latencies
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Answer each line on stdin with the number of requests so far
    #[arg(long)]
    count: bool,
}

fn main() -> ExitCode {
    let Arguments { listen, latency, seed, count } = Arguments::parse();
    // Each request in flight takes a socket, and the usual soft limit is 1,024 files.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    match MockStore::listen(listen, latency, seed) {
        Ok(mock) => {
            println!("{}", mock.endpoint());
            if count {
                for _ in std::io::stdin().lines().map_while(Result::ok) {
                    let so_far = mock.statistics();
                    println!("{}", so_far.puts + so_far.gets + so_far.lists + so_far.deletes);
                }
            }
            loop {
                std::thread::park();
            }
        }
        Err(error) => {
            eprintln!("error: cannot listen on {listen}: {error}");
            ExitCode::from(2)
        }
    }
}
