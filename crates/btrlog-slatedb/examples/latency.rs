//! The time of a durable put with a quorum log, and with SlateDB's own WAL at several flush intervals: first on the
//! server of `.ci/with-minio`, then on a mock with S3's simulated latency.
//!
//! Usage: `.ci/with-minio cargo run --release -p btrlog-slatedb --example latency`

use std::env;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use btrlog::{Client, LogOptions, Mode};
use btrlog_mock::{Latency, MockStore};
use btrlog_node::{Config, Node};
use btrlog_slatedb::Wal;
use object_store::ObjectStore;
use object_store::aws::AmazonS3Builder;
use slatedb::{Db, Settings};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The cases take turns, so that a slow spell of the machine falls on all of them.
const ROUNDS: u32 = 3;
const WRITERS: [u64; 2] = [1, 16];
const INTERVALS_MICROS: [u64; 5] = [100_000, 10_000, 2_000, 1_000, 100];
const WARM_UP_PUTS: u64 = 3;

#[derive(Clone, Copy, PartialEq)]
enum Case {
    Log,
    Interval(Duration),
    /// No timer: each put is followed by a flush.
    Flush,
}

impl Case {
    fn name(self) -> String {
        match self {
            Case::Log => "btrlog, three nodes".into(),
            Case::Interval(interval) => format!("own WAL, flush interval {interval:?}"),
            Case::Flush => "own WAL, a flush after each put".into(),
        }
    }
}

fn variable(name: &str) -> Result<String> {
    env::var(name).map_err(|_| format!("{name} is not set; run this under .ci/with-minio").into())
}

fn main() -> Result<()> {
    if let Ok(seconds) = env::var("LATENCY_TURN_SECONDS") {
        return compare(Duration::from_secs(seconds.parse()?));
    }
    // btrlog takes a store's endpoint from the environment, so each store gets a process.
    let run = |seconds: &str, variables: &[(String, String)]| -> Result<()> {
        let mut command = Command::new(env::current_exe()?);
        let status = command.env("LATENCY_TURN_SECONDS", seconds).envs(variables.iter().cloned()).status()?;
        if status.success() { Ok(()) } else { Err(format!("the measurement ended with {status}").into()) }
    };
    println!("{}", variable("BTRLOG_TEST_SERVER")?);
    run("2", &[])?;
    println!("\nA mock with S3's simulated latency");
    let mock = MockStore::start(Latency::S3);
    run("4", &mock.variables())
}

#[tokio::main]
async fn compare(turn: Duration) -> Result<()> {
    let bucket = variable("BTRLOG_TEST_S3")?;
    let (logs, directory) = (format!("{bucket}/logs"), tempfile::tempdir()?);
    let client = Client::connect(&logs).await?;
    // SlateDB's S3 client is built here without a TLS provider of its own.
    #[allow(deprecated, reason = "the other provider needs more than a C compiler to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let s3 = AmazonS3Builder::new().with_url(&bucket).with_endpoint(variable("AWS_ENDPOINT_URL")?);
    let s3 = s3.with_access_key_id(variable("AWS_ACCESS_KEY_ID")?).with_allow_http(true);
    let store: Arc<dyn ObjectStore> = Arc::new(s3.with_secret_access_key(variable("AWS_SECRET_ACCESS_KEY")?).build()?);

    let start = |name| {
        let mut config = Config::new(&logs, directory.path().join(name), ([127, 0, 0, 1], 0).into());
        config.journal_size = Some(256 << 20);
        Node::start(config)
    };
    let _nodes = [start("a")?, start("b")?, start("c")?];

    let intervals = INTERVALS_MICROS.map(|micros| Case::Interval(Duration::from_micros(micros)));
    let cases = [&intervals[..], &[Case::Flush, Case::Log]].concat();
    for writers in WRITERS {
        let mut samples = vec![Vec::new(); cases.len()];
        for round in 0..ROUNDS {
            for (index, &case) in cases.iter().enumerate() {
                let db = open(case, format!("db-{writers}-{round}-{index}"), &client, store.clone()).await?;
                let tasks = (0..writers).map(|writer| tokio::spawn(put_for(turn, db.clone(), case, writer)));
                for task in tasks.collect::<Vec<_>>() {
                    samples[index].extend(task.await?.map_err(|error| format!("{}: {error}", case.name()))?);
                }
                // The mock has no multipart upload, which a large memtable needs. The times of the puts stand.
                if let Err(error) = db.close().await {
                    eprintln!("{}: the database did not close: {error}", case.name());
                }
            }
        }
        report(writers, &cases, samples);
    }
    Ok(())
}

async fn open(case: Case, path: String, client: &Client, store: Arc<dyn ObjectStore>) -> Result<Db> {
    // The collector would run only once in a turn, and needs more of S3 than the mock has. A request that keeps failing
    // must end the run.
    let settings =
        Settings { garbage_collector_options: None, object_store_max_retries: Some(3), ..Settings::default() };
    let native = |flush_interval| {
        Db::builder(path.clone(), store.clone()).with_settings(Settings { flush_interval, ..settings.clone() })
    };
    Ok(match case {
        Case::Interval(interval) => native(Some(interval)).build().await?,
        Case::Flush => native(None).build().await?,
        Case::Log => {
            let wal = Wal::new(client.clone(), path, store).log_options(LogOptions::default().mode(Mode::Quorum));
            wal.db_builder(settings).build().await?
        }
    })
}

/// One put after another, each with a 16-byte key and a 128-byte value.
async fn put_for(turn: Duration, db: Db, case: Case, writer: u64) -> Result<Vec<Duration>> {
    let (mut samples, mut end) = (Vec::new(), Instant::now());
    for index in 0_u64.. {
        let began = Instant::now();
        let write = db.put([writer.to_be_bytes(), index.to_be_bytes()].concat(), [index as u8; 128]).await?;
        if case == Case::Flush {
            db.flush().await?;
        }
        write.await_durable().await?;
        if index < WARM_UP_PUTS {
            end = Instant::now() + turn;
            continue;
        }
        samples.push(began.elapsed());
        if Instant::now() >= end {
            break;
        }
    }
    Ok(samples)
}

fn report(writers: u64, cases: &[Case], samples: Vec<Vec<Duration>>) {
    println!("\n{:<34} {:>8} {:>10} {:>10}", format!("writers: {writers}"), "puts", "p50 ms", "p99 ms");
    let (mut log, mut best) = (f64::NAN, f64::INFINITY);
    for (case, mut samples) in cases.iter().zip(samples) {
        samples.sort_unstable();
        let [p50, p99] = [50, 99].map(|percent| samples[samples.len() * percent / 100].as_secs_f64() * 1000.0);
        println!("{:<34} {:>8} {p50:>10.3} {p99:>10.3}", case.name(), samples.len());
        (log, best) = if *case == Case::Log { (p50, best) } else { (log, best.min(p50)) };
    }
    println!("btrlog's p50 is {:.4} of the best of SlateDB's own WAL", log / best);
}
