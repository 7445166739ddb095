//! How `append` becomes the writer: at once, by force, or when its turn comes.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, TryRecvError};
use std::time::Duration;

use btrlog::blocking::{Log, Writer};
use btrlog::internal::LogExt;
use btrlog::{ErrorKind, Holder, WriterOptions};

use crate::failure::{Failure, Result};
use crate::{output, signals, stop_signal, units};

/// How often a process that waits looks for the holder, until it has found one to name.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Args)]
pub struct Claim {
    /// Fence the log's writer, if it has one
    #[arg(long, conflicts_with_all = ["wait", "standby"])]
    take_over: bool,
    /// With --take-over: exit 4, and fence nobody, unless `info` would still show this epoch
    #[arg(long, value_name = "EPOCH", allow_negative_numbers = true)]
    if_epoch: Option<u64>,
    /// Wait, with no time limit, until the log is free or its writer's lease has run out
    #[arg(long, conflicts_with = "standby")]
    wait: bool,
    /// Like --wait, and then hold a lease, so that another standby takes over if this process dies
    #[arg(long)]
    standby: bool,
    /// Hold a lease of this length, from 100ms to 1h [default: 3s with --standby, else none]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, value_parser = units::parse_positive_duration)]
    lease: Option<Duration>,
    /// The name that `info` shows for this writer [default: HOST:PID]
    #[arg(long = "name", value_name = "HOLDER")]
    holder: Option<String>,
    /// The address that `info` shows for this writer, such as where it serves requests
    #[arg(long)]
    address: Option<String>,
}

impl Claim {
    pub fn waits(&self) -> bool {
        self.wait || self.standby
    }

    pub fn has_lease(&self) -> bool {
        self.standby || self.lease.is_some()
    }

    /// Refuses what cannot work, before any input is read.
    pub fn check(&self, log: &Log, is_atomic: bool) -> Result<()> {
        let refuse = |message: &str| Err(Failure::new(ErrorKind::Invalid, message).about_log(log.name()));
        let for_one_writer = [
            ("--standby", self.standby),
            ("--wait", self.wait),
            ("--lease", self.lease.is_some()),
            ("--if-epoch", self.if_epoch.is_some()),
            ("--name", self.holder.is_some()),
            ("--address", self.address.is_some()),
        ];
        match for_one_writer.iter().find(|(_, is_given)| *is_given) {
            Some((flag, _)) if log.is_chain() => refuse(&format!(
                "any process may append to a chain at any time, so none holds it: drop {flag}, or use a log in mode \
                 quorum or bucket"
            )),
            _ if self.if_epoch.is_some() && !self.take_over => {
                refuse("--if-epoch is a condition for a takeover: add --take-over, or drop it")
            }
            _ if self.standby && is_atomic => refuse(
                "--standby reads no input until it is the writer, and --atomic reads all of it first: use --wait \
                 --lease 3s in place of --standby",
            ),
            _ => Ok(()),
        }
    }

    fn options(&self) -> WriterOptions {
        let options = match self.lease {
            None if self.standby => WriterOptions::default(),
            lease => WriterOptions::default().lease(lease),
        };
        let options = self.holder.iter().fold(options, WriterOptions::name);
        let options = self.address.iter().fold(options, WriterOptions::address);
        self.if_epoch.into_iter().fold(options, WriterOptions::if_epoch)
    }

    /// The stop signals must have been caught. One that comes during the wait ends the process.
    pub fn become_writer(&self, log: &Log) -> Result<Writer> {
        if self.take_over {
            return Ok(log.take_over_with(&self.options())?);
        }
        if !self.waits() {
            return log.open_with(&self.options()).map_err(|error| advise(error.into()));
        }
        let (_while_waiting, waiting) = mpsc::channel();
        let (watched, name) = (log.clone(), self.holder.clone());
        // On a thread, since a look at the log can take as long as the timeout.
        std::thread::spawn(move || announce(&watched, name.as_deref(), &waiting));
        match log.stand_by_while(&self.options(), || stop_signal::received().is_none())? {
            Some(writer) => Ok(writer),
            None => signals::end_by(stop_signal::received().expect("only a signal ends the wait")),
        }
    }
}

fn advise(mut failure: Failure) -> Failure {
    if failure.is(ErrorKind::Conflict) {
        failure.message += "; or wait for it with --wait or --standby";
    }
    failure
}

/// Says once whom this process waits for, unless `waiting` ends first.
fn announce(log: &Log, own_name: Option<&str>, waiting: &Receiver<()>) {
    let own_suffix = format!(":{}", std::process::id());
    let is_namesake = |it: &Holder| own_name.map_or(it.name.ends_with(&own_suffix), |name| it.name == name);
    let (mut has_seen_namesake, mut has_warned) = (false, false);
    loop {
        let info = log.info();
        if waiting.try_recv() != Err(TryRecvError::Empty) {
            return;
        }
        match info {
            // At first sight, that is more likely this process, which is just opening the log.
            Ok(info) if !has_seen_namesake && info.holder.as_ref().is_some_and(is_namesake) => has_seen_namesake = true,
            Ok(info) if info.open => return output::note(format!("log {:?}: {}", log.name(), describe(info.holder))),
            Err(error) if error.kind() == ErrorKind::Unavailable && !has_warned => {
                has_warned = true;
                output::warn(format!("{}; still waiting", Failure::from(error).message));
            }
            _ => {}
        }
        if waiting.recv_timeout(LOOK_INTERVAL) != Err(RecvTimeoutError::Timeout) {
            return;
        }
    }
}

fn describe(holder: Option<Holder>) -> String {
    let who = holder.as_ref().map_or("its writer".into(), |holder| format!("{:?}", holder.name));
    match holder.and_then(|holder| holder.lease) {
        Some(lease) => format!("waiting until {who} closes it, or is silent for its lease of {lease:?}"),
        None => format!(
            "waiting until {who} closes it. That writer has no lease, so it is never evicted: if it is dead, run \
             `btrlog fence`"
        ),
    }
}
