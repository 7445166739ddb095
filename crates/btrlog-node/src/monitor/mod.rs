//! What a node tells Prometheus and probes. It runs on a thread of its own, and reaches the workers only by mail.

mod exposition;
mod http;
mod page;
mod survey;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::SystemTime;

pub use http::{Route, Routes, Server as MetricsServer};
pub use page::Page;
use survey::Surveyor;

use crate::store_health::StoreHealth;
use crate::{Config, Control, DriverKind, NodeId, Result};

/// Serves from before the journal is opened until it is dropped.
#[derive(Debug)]
pub(crate) struct Monitor {
    subject: Arc<Subject>,
    server: Option<http::Server>,
}

/// The node, as far as it has come.
#[derive(Debug)]
struct Subject {
    config: Config,
    started_at: SystemTime,
    /// What the start is busy with.
    step: Mutex<&'static str>,
    serving: OnceLock<Serving>,
}

#[derive(Debug)]
pub(crate) struct Serving {
    pub id: NodeId,
    pub address: SocketAddr,
    pub driver: DriverKind,
    pub control: Control,
    pub store: Arc<StoreHealth>,
}

impl Monitor {
    /// Serves nothing unless `config` asks for it.
    pub fn start(config: &Config) -> Result<Monitor> {
        let subject = Arc::new(Subject {
            config: config.clone(),
            started_at: SystemTime::now(),
            step: Mutex::new("opening its directory"),
            serving: OnceLock::new(),
        });
        let routes = || NodeRoutes { subject: subject.clone(), surveyor: Surveyor::spawn() };
        let server = config.metrics.map(|address| http::Server::start(address, routes)).transpose()?;
        Ok(Monitor { subject, server })
    }

    pub fn address(&self) -> Option<SocketAddr> {
        self.server.as_ref().map(|server| server.address)
    }

    pub fn begin(&self, step: &'static str) {
        tracing::debug!("{step}");
        *self.subject.step.lock().unwrap_or_else(PoisonError::into_inner) = step;
    }

    pub fn serve(&self, serving: Serving) {
        self.subject.serving.get_or_init(|| serving);
    }
}

enum Condition {
    Starting(&'static str),
    Serving,
    /// As far as it knows, the registry does not have it at its address.
    Unlisted,
    /// These threads do not answer.
    Stuck(Vec<usize>),
    Stopping,
}

impl Condition {
    fn is_ready(&self) -> bool {
        matches!(self, Condition::Serving)
    }

    /// A start or a stop is no reason to kill a node.
    fn is_healthy(&self) -> bool {
        !matches!(self, Condition::Stuck(_))
    }

    fn reason(&self) -> String {
        match self {
            Condition::Starting(step) => format!("starting: {step}"),
            Condition::Serving => "serving, and every thread answers".into(),
            Condition::Unlisted => {
                "clients cannot find it: the store has been down since it moved, or it has been forgotten".into()
            }
            Condition::Stuck(threads) => {
                format!("threads {threads:?} have not answered for {:?}; check the journal's disk", survey::PATIENCE)
            }
            Condition::Stopping => "stopping".into(),
        }
    }
}

impl Subject {
    /// Judges the node's health, with a report from each thread that answers.
    async fn examine(&self, surveyor: &Surveyor) -> (Condition, survey::Reports) {
        let Some(serving) = self.serving.get() else {
            let step = *self.step.lock().unwrap_or_else(PoisonError::into_inner);
            return (Condition::Starting(step), Default::default());
        };
        let reports = surveyor.ask(&serving.control).await;
        let silent: Vec<_> = (0..reports.len()).filter(|&index| reports[index].is_none()).collect();
        let policy = serving.control.0.policy_handle.policy();
        let condition = if serving.control.is_stopping() {
            Condition::Stopping
        } else if !silent.is_empty() {
            Condition::Stuck(silent)
        } else if policy.registry.node(serving.id).is_some_and(|node| node.member.address == serving.address) {
            Condition::Serving
        } else {
            Condition::Unlisted
        };
        (condition, reports)
    }
}

#[derive(Clone)]
struct NodeRoutes {
    subject: Arc<Subject>,
    surveyor: Surveyor,
}

impl Routes for NodeRoutes {
    async fn answer(&self, route: Route) -> Result<String, String> {
        let (condition, reports) = self.subject.examine(&self.surveyor).await;
        let passes = match route {
            Route::Metrics => return Ok(exposition::render(&self.subject, &condition, &reports)),
            Route::Health => condition.is_healthy(),
            Route::Readiness => condition.is_ready(),
        };
        if passes { Ok(condition.reason()) } else { Err(condition.reason()) }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpStream;

    use btrlog_store::Store;

    use super::*;
    use crate::mail::{self, Delivery};

    fn get(monitor: &Monitor, path: &str) -> String {
        let (mut stream, mut response) = (TcpStream::connect(monitor.address().unwrap()).unwrap(), String::new());
        stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n").as_bytes()).unwrap();
        stream.read_to_string(&mut response).unwrap();
        response
    }

    #[test]
    fn a_stuck_thread_is_named_and_asked_only_once_and_a_stop_is_healthy() {
        let (root, any) = (tempfile::tempdir().unwrap(), SocketAddr::from(([127, 0, 0, 1], 0)));
        let config = Config { metrics: Some(any), ..Config::new(root.path().to_str().unwrap(), root.path(), any) };
        let (monitor, id) = (Monitor::start(&config).unwrap(), NodeId(7));
        let (address, mailbox) = mail::open().unwrap();
        let (control, store) = (
            Control::new(vec![address], crate::PolicyHandle::open().0),
            StoreHealth::new(id, Store::open(&config.store).unwrap()),
        );
        monitor.serve(Serving { id, address: any, driver: DriverKind::Portable, control: control.clone(), store });

        let health = get(&monitor, "/healthz");
        assert!(health.starts_with("HTTP/1.1 503") && health.contains("threads [0] have not answered"), "{health}");
        let metrics = get(&monitor, "/metrics");
        assert!(metrics.contains("btrlog_thread_up{thread=\"0\"} 0\n") && metrics.contains("btrlog_ready 0\n"));
        assert!(matches!((mailbox.take(), mailbox.take()), (Some(Delivery::Question(_)), None)));

        control.stop();
        drop(mailbox);
        assert!(get(&monitor, "/healthz").starts_with("HTTP/1.1 200"));
        let readiness = get(&monitor, "/readyz");
        assert!(readiness.starts_with("HTTP/1.1 503") && readiness.ends_with("not ready: stopping\n"), "{readiness}");
    }
}
