//! Hosts in network namespaces, on a lossy bridge that has a namespace of its own. None has a link to the outside.

use std::process::Command;
use std::time::{SystemTime, UNIX_EPOCH};

const MTU: u32 = 1500;
const LOSS_PERCENT: u32 = 5;

#[track_caller]
fn ip(arguments: &str) -> String {
    let output = Command::new("ip").args(arguments.split_whitespace()).output();
    let output = output.unwrap_or_else(|error| panic!("`ip` cannot run: {error}; install iproute2"));
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "`ip {arguments}` failed; it takes root and nftables: {stderr}");
    String::from_utf8(output.stdout).unwrap()
}

/// Removed on drop, with all its links and rules.
struct Namespace(String);

impl Namespace {
    fn new(name: String) -> Namespace {
        ip(&format!("netns add {name}"));
        Namespace(name)
    }

    #[track_caller]
    fn ip(&self, arguments: &str) {
        ip(&format!("-netns {} {arguments}", self.0));
    }

    #[track_caller]
    fn run(&self, command: &str) -> String {
        ip(&format!("netns exec {} {command}", self.0))
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let _ = Command::new("ip").args(["netns", "delete", &self.0]).status();
    }
}

pub struct Network {
    hosts: Vec<Namespace>,
    _switch: Namespace,
}

impl Network {
    pub fn new(host_count: usize) -> Network {
        let nanos = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().subsec_nanos();
        let prefix = format!("btrlog-{}-{nanos}", std::process::id());
        let switch = Namespace::new(format!("{prefix}-switch"));
        switch.ip("link add name hub up type bridge");
        let connect = |index| {
            let host = Namespace::new(format!("{prefix}-{index}"));
            switch.ip(&format!("link add port{index} mtu {MTU} type veth peer name eth0 mtu {MTU} netns {}", host.0));
            switch.ip(&format!("link set port{index} master hub up"));
            host.ip(&format!("address add {}/24 dev eth0", Network::address(index)));
            // A veth would otherwise carry a batch of datagrams as one packet, above the MTU, and lose all or none.
            host.ip("link set eth0 gso_max_segs 1 up");
            // Dropped on arrival, since a drop on the way out would tell the sender.
            host.run(&format!(
                "nft table ip faults {{
                    set unheard {{ type ipv4_addr; }};
                    counter cut {{ }}; counter lost {{ }}; counter oversized {{ }};
                    chain input {{
                        type filter hook input priority 0;
                        ip length > {MTU} counter name oversized;
                        ip saddr @unheard counter name cut drop;
                        numgen random mod 100 < {LOSS_PERCENT} counter name lost drop;
                    }};
                }}"
            ));
            host
        };
        Network { hosts: (0..host_count).map(connect).collect(), _switch: switch }
    }

    /// From a range that is reserved for examples.
    pub fn address(host: usize) -> String {
        format!("192.0.2.{}", host + 1)
    }

    pub fn namespace(&self, host: usize) -> Option<String> {
        Some(self.hosts[host].0.clone())
    }

    /// Drops all that goes one way.
    pub fn cut(&self, from: usize, to: usize) {
        self.hosts[to].run(&format!("nft add element ip faults unheard {{ {} }}", Network::address(from)));
    }

    /// Undoes the cuts. The loss stays.
    pub fn mend(&self) {
        self.hosts.iter().for_each(|host| _ = host.run("nft flush set ip faults unheard"));
    }

    /// Packets over all hosts: `cut`, `lost` or `oversized`.
    pub fn packets(&self, counter: &str) -> u64 {
        let count = |host: &Namespace| {
            let listing = host.run(&format!("nft list counter ip faults {counter}"));
            listing.split_whitespace().skip_while(|word| *word != "packets").nth(1).unwrap().parse::<u64>().unwrap()
        };
        self.hosts.iter().map(count).sum()
    }

    /// One of the kernel's IP statistics, over all hosts.
    pub fn ip_statistic(&self, name: &str) -> u64 {
        let count = |host: &Namespace| {
            let table = host.run("cat /proc/net/snmp");
            let mut rows = table.lines().filter(|line| line.starts_with("Ip:")).map(str::split_whitespace);
            let mut columns = rows.next().unwrap().zip(rows.next().unwrap());
            columns.find(|(heading, _)| *heading == name).unwrap().1.parse::<u64>().unwrap()
        };
        self.hosts.iter().map(count).sum()
    }
}
