//! Each registered node, and the path to it.

use std::net::SocketAddr;
use std::time::Duration;

use btrlog::ErrorKind;
use btrlog::blocking::Client;
use btrlog::internal::ClientExt;
use btrlog_io::path_datagram_max;
use btrlog_proto::admin::{Path, ProbePaths, Status};
use btrlog_proto::format::registry::Registration;
use btrlog_proto::limits::DATAGRAM_SIZES;
use btrlog_proto::wire::NodeLoad;

use super::{Diagnosis, Grade, Report, cluster, micros, show_time};

/// Several times what lies between the zones of a region.
const FAR: Duration = Duration::from_millis(10);
/// What a client falls back to when its datagrams vanish.
const DATAGRAM_SIZE_SAFE: usize = 1200;
const ROUNDS_MAX: usize = 5;

pub(super) fn examine(client: &Client, report: Report<'_>) {
    let (paths, nodes) = match client.run(Status::default()).and_then(|it| Ok((probe(client, &it)?, it))) {
        Ok(found) => found,
        Err(error) => {
            let fix = match error.kind() {
                ErrorKind::Unauthorized => "give this command the --key that clients use",
                _ => "do as the message says",
            };
            return report(Diagnosis::failure("nodes", error.to_string(), fix));
        }
    };
    for (node, load) in &nodes {
        let address = node.member.address;
        let path = paths.as_ref().and_then(|paths| path_to(paths, node));
        let mut report = |diagnosis| report(Diagnosis { node: Some(node.member.clone()), ..diagnosis });
        report(match (load, &paths) {
            (Some(_), None) => Diagnosis::ok("node", "it answers"),
            _ => judge_answer(node, *load, path),
        });
        report(judge_path(address, path_datagram_max(address), path));
    }
    cluster::examine(&nodes, report);
}

type Paths = Vec<(Registration, Option<Path>)>;

fn path_to(paths: &Paths, node: &Registration) -> Option<Path> {
    paths.iter().find(|(other, _)| other.member.id == node.member.id)?.1
}

/// `None` if the kernel would refuse even the smallest datagrams that a client sends, or keeps changing its mind.
fn probe(client: &Client, nodes: &[(Registration, Option<NodeLoad>)]) -> btrlog::Result<Option<Paths>> {
    let ask_kernel = || nodes.iter().map(|(node, _)| path_datagram_max(node.member.address)).collect::<Vec<_>>();
    let mut earlier: Option<Paths> = None;
    for _ in 0..ROUNDS_MAX {
        let sizes = ask_kernel();
        if sizes.iter().flatten().any(|size| size < DATAGRAM_SIZES.start()) {
            break;
        }
        let mut paths = client.run(ProbePaths::default())?;
        // An ICMP error from a narrower hop has cut this round short.
        if ask_kernel() != sizes {
            continue;
        }
        if let Some(earlier) = &earlier {
            for (node, path) in &mut paths {
                *path = path.iter().copied().chain(path_to(earlier, node)).max_by_key(|path| path.datagram_size_seen);
            }
            return Ok(Some(paths));
        }
        // A node that stalls for a moment looks like a black hole, so one must show twice.
        if paths.iter().filter_map(|(_, path)| *path).all(|it| it.datagram_size_seen >= it.datagram_size_expected) {
            return Ok(Some(paths));
        }
        earlier = Some(paths);
    }
    Ok(earlier)
}

fn judge_answer(node: &Registration, load: Option<NodeLoad>, path: Option<Path>) -> Diagnosis {
    let id = node.member.id;
    let port = node.member.address.port();
    let (load, Path { round_trip, .. }) = match (load, path) {
        (Some(load), Some(path)) => (load, path),
        (None, None) if node.draining => {
            return Diagnosis::warning(
                "node",
                "it is drained and does not answer",
                format!("run `btrlog forget {id}`"),
            );
        }
        (None, None) => {
            let fix = format!(
                "start it, upgrade it, or open its UDP port {port} to this machine; if it is gone, run `btrlog forget {id}`"
            );
            return Diagnosis::failure("node", "it does not answer", fix);
        }
        _ => {
            let fix = "look for packet loss, and at the load and the log of its machine";
            return Diagnosis::warning("node", "it answers only at times", fix);
        }
    };
    let answers = format!("it answers in {}", show_time(round_trip));
    let warn = |flaw, fix| Diagnosis::warning("node", format!("{answers}, {flaw}"), fix);
    let diagnosis = if load.throttled_log.is_some() {
        warn(
            "but refuses appends for lack of room",
            "run `btrlog doctor` on its machine to check its way to the store, or raise its --journal-size",
        )
    } else if load.refuses_logs {
        warn(
            "but has as many logs as its journal allows",
            "close some, or add nodes; if few are open, check its way to the store, which it needs to forget them",
        )
    } else if round_trip > FAR {
        warn("which a commit from here may have to wait for", "run writers and nodes in one region")
    } else {
        Diagnosis::ok("node", &answers)
    };
    diagnosis.with("round_trip_us", micros(round_trip))
}

/// `kernel` must be from after the probe, whose pings may have drawn an ICMP error from a narrower hop.
fn judge_path(address: SocketAddr, kernel: Option<usize>, path: Option<Path>) -> Diagnosis {
    const CHECK: &str = "path-mtu";
    let Some(kernel) = kernel else {
        return Diagnosis::failure(CHECK, "there is no route to it", "add one, or correct the node's --advertise");
    };
    let headers = if address.ip().to_canonical().is_ipv4() { 28 } else { 48 };
    let mtu = kernel + headers;
    let ip = address.ip();
    let diagnosis = match path.map(|path| (path.datagram_size_seen, path.datagram_size_expected.min(kernel))) {
        _ if kernel < *DATAGRAM_SIZES.start() => Diagnosis::failure(
            CHECK,
            format!("the MTU is {mtu}, and btrlog needs {}", DATAGRAM_SIZES.start() + headers),
            format!("raise the MTU of the route that `ip route get {ip}` shows, to 1280 or more"),
        ),
        None => Diagnosis::skipped(
            CHECK,
            format!("the kernel takes the MTU for {mtu}, which was not tested"),
            "mend the nodes and paths that fail, and run this again",
        ),
        Some((seen, expected)) if seen < expected => {
            let real = seen + headers;
            let detail = format!("a black hole: the kernel takes the MTU for {mtu}, but packets above {real} vanish");
            let (grade, detail, fix) = match seen < DATAGRAM_SIZE_SAFE {
                true => (Grade::Failure, format!("{detail}, so large records cannot commit"), "1280 or more".into()),
                false => (
                    Grade::Warning,
                    format!("{detail}, so commits stall now and then"),
                    format!(
                        "{mtu}, or let ICMP through, or add `mtu {real}` to the route that `ip route get {ip}` shows"
                    ),
                ),
            };
            Diagnosis::ok(CHECK, detail).graded(grade, format!("raise the MTU of the narrowest hop to {fix}"))
        }
        Some((seen, _)) => Diagnosis::ok(CHECK, format!("the MTU is {mtu}, and datagrams of {seen} bytes arrive")),
    };
    let diagnosis = diagnosis.with("kernel_mtu", mtu as u64);
    path.into_iter().fold(diagnosis, |it, path| it.with("datagram_bytes", path.datagram_size_seen as u64))
}
