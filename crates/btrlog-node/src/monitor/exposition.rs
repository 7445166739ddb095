//! Every metric's name, meaning and value. `docs/operating/monitoring.md` lists them.

use std::collections::HashMap;
use std::fs;
use std::sync::atomic::Ordering::Relaxed;
use std::time::UNIX_EPOCH;

use btrlog_proto::format::quota::Limit;
use btrlog_proto::node::{Stats, TenantStats};
use rustix::process::{Resource, getrlimit};

use super::page::{Labels, Page};
use super::{Condition, Serving, Subject};
use crate::meter::Report;
use crate::store_health::{OPERATIONS, OUTCOMES, StoreHealth};

pub(super) fn render(subject: &Subject, condition: &Condition, reports: &[Option<Report>]) -> String {
    let mut page = Page::default();
    page.gauge("ready", "Whether /readyz passes.", &[], condition.is_ready().into());
    process(&mut page, subject);
    if let Some(serving) = subject.serving.get() {
        node(&mut page, subject, serving);
        store(&mut page, &serving.store);
        peers(&mut page, reports);
        serving.control.0.policy_handle.policy().tenants.stats().for_each(|stats| tenant(&mut page, &stats));
    }
    for (index, report) in reports.iter().enumerate() {
        let labels = &[("thread", &*index.to_string())];
        page.gauge("thread_up", "Whether the thread answered this scrape.", labels, report.is_some().into());
        if let Some(report) = report {
            thread(&mut page, labels, report);
            totals(&mut page, labels, &report.stats);
            access(&mut page, labels, &report.stats);
            levels(&mut page, labels, &report.stats);
        }
    }
    page.finish()
}

fn node(page: &mut Page, subject: &Subject, serving: &Serving) {
    let labels = [
        ("address", &*serving.address.to_string()),
        ("driver", &serving.driver.to_string()),
        ("node_id", &serving.id.to_string()),
        ("version", env!("CARGO_PKG_VERSION")),
        ("zone", subject.config.zone.as_deref().unwrap_or_default()),
    ];
    page.gauge("node_info", "Who the node is. Always 1.", &labels, 1.0);
    let flush_age = subject.config.settings.flush_age.as_secs_f64();
    page.gauge("flush_age_seconds", "The age by which a record should be archived.", &[], flush_age);
}

fn process(page: &mut Page, subject: &Subject) {
    let mut gauge = |name, help, value: Option<u64>| value.map(|value| page.gauge(name, help, &[], value as f64));
    let started_at = subject.started_at.duration_since(UNIX_EPOCH).ok().map(|time| time.as_secs());
    let files = fs::read_dir("/proc/self/fd").ok().map(|files| files.count() as u64);
    gauge("process_start_time_seconds", "When the node started, in Unix time.", started_at);
    gauge("process_resident_memory_bytes", "Resident memory.", resident_size());
    gauge("process_open_fds", "Open files and sockets.", files);
    gauge("process_max_fds", "The limit on open files and sockets.", getrlimit(Resource::Nofile).current);
    let dropped = subject.config.dropped_log_lines.load(Relaxed) as f64;
    page.counter("dropped_log_lines_total", "Lines that stderr did not take.", &[], dropped);
}

fn resident_size() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.trim_end_matches("kB").trim().parse::<u64>().ok()? << 10)
}

fn store(page: &mut Page, store: &StoreHealth) {
    page.gauge("store_up", "Whether the store answers.", &[], store.is_up().into());
    for (operation, tally) in OPERATIONS.into_iter().zip(store.tallies()) {
        let labels = [("operation", operation)];
        page.histogram("store_request_seconds", "How long store requests took.", &labels, tally.times());
        for (outcome, count) in OUTCOMES.into_iter().zip(tally.counts()) {
            let labels = [("operation", operation), ("outcome", outcome)];
            page.counter("store_requests_total", "Store requests that have ended.", &labels, count as f64);
        }
    }
}

/// Threads may share a peer, which is up if any of them hears it.
fn peers(page: &mut Page, reports: &[Option<Report>]) {
    let mut peers = HashMap::new();
    for &(id, is_up) in reports.iter().flatten().flat_map(|report| &report.stats.peers) {
        *peers.entry(id).or_default() |= is_up;
    }
    for (state, wanted) in [("up", true), ("down", false)] {
        let count = peers.values().filter(|&&is_up: &&bool| is_up == wanted).count();
        page.gauge("peers", "Nodes that share an open epoch with this one.", &[("state", state)], count as f64);
    }
}

fn tenant(page: &mut Page, stats: &TenantStats) {
    let labels = [("tenant", stats.prefix.as_str())];
    page.gauge("tenant_open_logs", "The tenant's logs with an open epoch.", &labels, stats.open_logs as f64);
    let (unarchived, appended) = (stats.unarchived_size as f64, stats.appended_size as f64);
    page.gauge("tenant_unarchived_bytes", "Its records that the store does not have yet.", &labels, unarchived);
    page.counter("tenant_appended_bytes_total", "The size of its records taken, as encoded.", &labels, appended);
    for (limit, count) in Limit::ALL.into_iter().zip(stats.refusals) {
        let labels = [("limit", limit.name()), labels[0]];
        page.counter("tenant_refusals_total", "Requests that were over one of its limits.", &labels, count as f64);
    }
}

fn access(page: &mut Page, labels: Labels, Stats { sessions, handshakes, .. }: &Stats) {
    page.gauge("sessions", "Encrypted sessions with clients and peers.", labels, *sessions as f64);
    for (outcome, count) in
        [("accepted", handshakes.accepted), ("refused", handshakes.refused), ("shed", handshakes.shed)]
    {
        let labels = [&[("outcome", outcome)], labels].concat();
        page.counter("handshakes_total", "Handshakes that were asked for.", &labels, count as f64);
    }
}

fn thread(page: &mut Page, labels: Labels, report: &Report) {
    let Report { busy_time, write_times, written_size, write_age, .. } = report;
    page.counter("thread_busy_seconds_total", "CPU time, without idle spinning.", labels, busy_time.as_secs_f64());
    page.histogram("journal_write_seconds", "How long synced journal writes took.", labels, write_times.clone());
    page.counter("journal_written_bytes_total", "Written to the journal, with padding.", labels, *written_size as f64);
    page.gauge("journal_write_age_seconds", "The age of the write under way, or 0.", labels, write_age.as_secs_f64());
}

fn totals(page: &mut Page, labels: Labels, Stats { counters, .. }: &Stats) {
    for (name, help, value) in [
        ("appended_records_total", "Records taken, without repeats.", counters.appended_records),
        ("appended_bytes_total", "The size of the records taken, as encoded.", counters.appended_size),
        ("busy_replies_total", "Appends refused for lack of room.", counters.busy_replies),
        ("junk_datagrams_total", "Datagrams that made no sense.", counters.junk_datagrams),
        ("denied_requests_total", "Requests that their key did not allow.", counters.denied_requests),
        ("log_moves_total", "Moves of a log between threads.", counters.log_moves),
        ("forgotten_logs_total", "Closed and deleted logs that have been forgotten.", counters.forgotten_logs),
        ("seals_total", "Epochs sealed by a takeover, a fence or a janitor.", counters.seals),
        ("flushes_total", "Uploads that put new records in the store.", counters.flushes),
        ("failed_flushes_total", "Uploads that failed after their retries.", counters.failed_flushes),
    ] {
        page.counter(name, help, labels, value as f64);
    }
}

fn levels(page: &mut Page, labels: Labels, stats: &Stats) {
    for (name, help, value) in [
        ("open_logs", "Logs with an open epoch.", stats.load.open_logs),
        ("degraded_logs", "Open logs that can afford no further failure.", stats.degraded_logs),
        ("known_logs", "Logs that are open, or not forgotten yet.", stats.known_logs),
        ("journal_size_bytes", "The thread's region of the journal, or 0 without one.", stats.load.journal_size),
        ("journal_used_bytes", "The part of the region that is not reclaimed yet.", stats.load.journal_used),
        ("unarchived_bytes", "Records that the store does not have yet.", stats.load.unarchived_size),
        ("unarchived_limit_bytes", "Appends are refused when unarchived records take this.", stats.unarchived_size_max),
    ] {
        page.gauge(name, help, labels, value as f64);
    }
    let age = stats.unarchived_age.as_secs_f64();
    page.gauge("unarchived_age_seconds", "How long the oldest committed record has awaited archiving.", labels, age);
    page.gauge("known_logs_fill_ratio", "At 1, the thread joins no more logs.", labels, stats.known_logs_fill);
}
