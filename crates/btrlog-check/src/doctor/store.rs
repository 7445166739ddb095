//! The store: reaching it, its conditional writes, and its latency.

use std::time::{Duration, Instant};

use btrlog::ErrorKind;
use btrlog::blocking::Client;
use btrlog::internal::ClientExt;
use btrlog_proto::admin::CheckStore;
use btrlog_proto::format::keys;
use btrlog_proto::format::registry::Registry;
use btrlog_proto::runtime::LoadRegistry;
use btrlog_store::{FailureKind, Request, Response, Store};

use super::{Diagnosis, Grade, Report, micros, percentile, show_time};

const READS_MAX: usize = 9;
const DURATION_MAX: Duration = Duration::from_secs(2);
/// Several times what a bucket in the same region takes.
const SLOW: Duration = Duration::from_millis(200);
const CLEANUP_PATIENCE: Duration = Duration::from_secs(3);
const WRITES: &str = "store-writes";
const LATENCY: &str = "store-latency";

/// Returns the registry if it can be read.
pub(super) fn examine<'a>(client: Result<&'a Client, String>, report: Report<'_>) -> Option<(&'a Client, Registry)> {
    let failure = match client.map(|client| (client, client.run(LoadRegistry::default()))) {
        Ok((client, Ok(registry))) => {
            report(Diagnosis::ok("store", format!("{} can be read", client.store().url())));
            report(writes(client));
            report(latency(client));
            return Some((client, registry));
        }
        Ok((_, Err(error))) => failed("store", error),
        Err(cause) => Diagnosis::failure("store", cause, "correct --store, or the setting that the message names"),
    };
    report(failure);
    for check in [WRITES, LATENCY] {
        report(Diagnosis::skipped(check, "the store cannot be read", "mend the store first"));
    }
    None
}

fn failed(check: &'static str, error: btrlog::Error) -> Diagnosis {
    let fix = match error.kind() {
        ErrorKind::Unauthorized => {
            "give this process credentials that may get, put, list and delete below the store's URL"
        }
        ErrorKind::Unavailable | ErrorKind::Other => {
            "check --store, the endpoint's variable such as AWS_ENDPOINT_URL, and the network to it"
        }
        ErrorKind::Invalid => "keep no log in this store until it passes `btrlog store check`",
        ErrorKind::Corrupt => "restore the key `registry` from a backup",
        _ => "do as the message says",
    };
    Diagnosis::failure(check, error.to_string(), fix)
}

fn writes(client: &Client) -> Diagnosis {
    let nonce = match getrandom::u64() {
        Ok(nonce) => nonce,
        Err(error) => return Diagnosis::failure(WRITES, format!("no randomness: {error}"), "allow getrandom"),
    };
    let store = client.store();
    let prefix = format!("{}{nonce:016x}/", keys::CHECKS);
    let verdict = client.run(CheckStore::new(&prefix));
    if store.is_directory() {
        // It deletes no document on request. What cannot be removed could not be written, which the verdict says.
        let _ = store.purge(&prefix, CLEANUP_PATIENCE);
    }
    verdict.map_or_else(|error| failed(WRITES, error), |()| leftovers(store, prefix))
}

/// The check does not mind if its deletes fail, but trimming and tidying would.
fn leftovers(store: &Store, prefix: String) -> Diagnosis {
    const HOLD: &str = "create-only writes and compare-and-swap work";
    match store.execute(Request::List { prefix: prefix.clone(), after: None, limit: 1 }) {
        Ok(Response::Listed(entries)) if !entries.is_empty() => Diagnosis::warning(
            WRITES,
            format!("{HOLD}, but deletes do not, so nothing would ever be trimmed or tidied"),
            format!("allow deletes, and remove the keys below {}/{prefix}", store.url()),
        ),
        Ok(_) => Diagnosis::ok(WRITES, format!("{HOLD}; `btrlog store check` also tries them in races")),
        Err(failure) if failure.kind == FailureKind::Transient => {
            Diagnosis::warning(WRITES, format!("{HOLD}, but a listing failed: {failure}"), "run `btrlog store check`")
        }
        Err(failure) => Diagnosis::failure(WRITES, failure.message, "allow listings below the store's URL"),
    }
}

/// The connection is open by now, so this times requests alone.
fn latency(client: &Client) -> Diagnosis {
    let mut times = Vec::new();
    let began = Instant::now();
    while times.len() < READS_MAX && (times.is_empty() || began.elapsed() < DURATION_MAX) {
        let start = Instant::now();
        if let Err(error) = client.run(LoadRegistry::default()) {
            return failed(LATENCY, error);
        }
        times.push(start.elapsed());
    }
    times.sort_unstable();
    let median = percentile(&times, 50);
    let worst = percentile(&times, 100);
    let detail = format!("p50 {}, at most {} over {} reads", show_time(median), show_time(worst), times.len());
    let diagnosis = Diagnosis::ok(LATENCY, detail).with("p50_us", micros(median)).with("max_us", micros(worst));
    match median > SLOW {
        true => diagnosis.graded(Grade::Warning, "use a bucket in this region: a takeover waits for several requests"),
        false => diagnosis,
    }
}
