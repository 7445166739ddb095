//! A mock S3 and nodes in this process, and the faults that strike them.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use btrlog::blocking::Client;
use btrlog::{ClientOptions, ErrorKind};
use btrlog_mock::{Burst, Latency, Mishap, MockStore, Quirks};
use btrlog_node::{Config, Node};
use tempfile::TempDir;

use crate::dice::Dice;

/// Set in the process that runs the test, to the address of its store.
const ADDRESS: &str = "BTRLOG_KV_MOCK";
/// The longer faults outlast it, so that commits are left with an unknown outcome.
const TIMEOUT: Duration = Duration::from_millis(400);
pub const NODES: usize = 3;

/// A client finds its store's endpoint in the environment, which a process with threads cannot change. So this runs the
/// current test again in a process that has the right one, and there it gives the store to `test`.
pub fn with_mock(test: impl FnOnce(&MockStore)) {
    if let Ok(address) = std::env::var(ADDRESS) {
        return test(&MockStore::listen(address.parse().unwrap(), Latency::None, 0).unwrap());
    }
    // The address is this process's own, and while `reserved` lives no other test here gets that port.
    let reserved = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let [.., high, low] = std::process::id().to_be_bytes();
    let address = SocketAddr::from(([127, high, low, 200], reserved.local_addr().unwrap().port()));
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]).env_clear();
    command.envs(["BTRLOG_KV_SEEDS", "TMPDIR"].iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
    command.env(ADDRESS, address.to_string()).env("AWS_ENDPOINT_URL", format!("http://{address}"));
    command.envs([("AWS_ACCESS_KEY_ID", "dummy"), ("AWS_SECRET_ACCESS_KEY", "dummy")]);
    let output = command.env("BTRLOG_REQUEST_TIMEOUT", "0.2").output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    println!("{stdout}{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && stdout.contains(" 1 passed"));
}

pub fn connect(store: &str) -> Client {
    let options = ClientOptions::default().timeout(TIMEOUT).poll_interval(Duration::from_millis(20));
    Client::connect_with(store, options).unwrap()
}

#[derive(Clone, Copy, Debug)]
pub enum StoreFault {
    None,
    /// It answers 503.
    Fails(Burst),
    Hangs(Burst),
    /// It strikes every nth write.
    Mishap(u64, Mishap),
}

impl StoreFault {
    pub fn all(dice: &mut Dice) -> Vec<StoreFault> {
        let (always, often) = (Burst { period: 1, length: 1 }, Burst { period: dice.within(3..8) as u64, length: 1 });
        let delay = Duration::from_millis(dice.within(10..500) as u64);
        let mishaps = [
            Mishap::AnswerLost,
            Mishap::AnswerWrong,
            Mishap::Repeated,
            Mishap::AnswerLate(delay),
            Mishap::LandsLate(delay),
        ];
        let mut faults = vec![StoreFault::None];
        faults.extend([always, often].into_iter().flat_map(|it| [StoreFault::Fails(it), StoreFault::Hangs(it)]));
        faults.extend(mishaps.map(|mishap| StoreFault::Mishap(dice.within(1..4) as u64, mishap)));
        faults
    }
}

#[derive(Clone, Copy, Debug)]
pub enum NodeFault {
    None,
    /// So many nodes stop, and start again.
    Stop(usize),
    Wipe,
}

pub struct Site<'a> {
    mock: &'a MockStore,
    pub store: String,
    nodes: Vec<Option<Node>>,
    /// The id of a node that has been wiped, until it has been forgotten.
    wiped: Option<String>,
    /// Last, so that it outlives the nodes.
    root: TempDir,
}

impl<'a> Site<'a> {
    pub fn start(mock: &'a MockStore, nodes: usize) -> Site<'a> {
        let root = tempfile::tempdir().unwrap();
        let store = format!("{}/site{}", btrlog_mock::URL, root.path().file_name().unwrap().display());
        let mut site = Site { mock, store, nodes: (0..nodes).map(|_| None).collect(), wiped: None, root };
        site.heal();
        site
    }

    /// The nodes from `victim` on are struck.
    pub fn strike(&mut self, store_fault: StoreFault, node_fault: NodeFault, victim: usize) {
        match node_fault {
            NodeFault::None => {}
            NodeFault::Stop(count) => (victim..victim + count).for_each(|index| self.nodes[index % NODES] = None),
            NodeFault::Wipe => {
                self.wiped = self.nodes[victim].take().map(|node| node.id.to_string());
                std::fs::remove_dir_all(self.directory(victim)).unwrap();
            }
        }
        self.mock.set(match store_fault {
            StoreFault::None => Quirks::default(),
            StoreFault::Fails(burst) => Quirks { burst: Some(burst), ..Quirks::default() },
            StoreFault::Hangs(burst) => Quirks { silence: Some(burst), ..Quirks::default() },
            StoreFault::Mishap(period, mishap) => Quirks { mishap: Some((period, mishap)), ..Quirks::default() },
        });
    }

    pub fn heal(&mut self) {
        self.mock.set(Quirks::default());
        for index in 0..self.nodes.len() {
            if self.nodes[index].is_none() {
                let mut config = Config::new(&self.store, self.directory(index), (Ipv4Addr::LOCALHOST, 0).into());
                config.journal_size = Some(64 << 20);
                self.nodes[index] = Some(Node::start(config).unwrap());
            }
        }
    }

    /// Moves the log off a wiped node, since it need not survive the loss of a second one before that. Returns whether
    /// that is done.
    pub fn forget_wiped(&mut self) -> bool {
        self.wiped.take_if(|id| match connect(&self.store).forget_node(id) {
            Ok(_) => true,
            Err(error) => error.kind() == ErrorKind::NotFound,
        });
        self.wiped.is_none()
    }

    fn directory(&self, index: usize) -> PathBuf {
        self.root.path().join(index.to_string())
    }
}
