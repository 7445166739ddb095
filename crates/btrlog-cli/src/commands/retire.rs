//! `drain` and `forget`.

use std::net::{SocketAddr, ToSocketAddrs};

use btrlog::ErrorKind;
use btrlog::internal::ClientExt;
use btrlog_proto::NodeId;
use btrlog_proto::admin::{Drain, Drained};
use btrlog_proto::format::manifest::Member;
use btrlog_proto::runtime::LoadRegistry;
use btrlog_proto::secure::Rights;
use serde_json::json;

use crate::failure::{Failure, Result};
use crate::options::Global;
use crate::output::{self, counted};

#[derive(Debug, clap::Args)]
pub struct Target {
    /// The node's id, the start of it, or its address
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    node: String,
}

impl Target {
    pub fn drain(self, global: &Global) -> Result<()> {
        self.retire(global, Drain::new, "is drained and can be stopped")
    }

    pub fn forget(self, global: &Global) -> Result<()> {
        self.retire(global, Drain::and_forget, "is out of the registry")
    }

    fn retire(&self, global: &Global, machine: fn(NodeId) -> Drain, outcome: &str) -> Result<()> {
        let about = |failure: Failure| failure.about(format_args!("node {:?}", self.node));
        let client = global.connect()?;
        client.authorize(Rights::Admin, None).map_err(|error| about(error.into()))?;
        let registry = client.run(LoadRegistry::default()).map_err(|error| about(error.into()))?;
        let Member { id, address, .. } =
            find(&self.node, registry.nodes.into_iter().map(|it| it.member)).map_err(about)?;
        let Drained { closed, unreadable } = client.run(machine(id)).map_err(|error| about(error.into()))?;
        for name in unreadable {
            output::warn(format!("log {:?} was passed over, since its manifest cannot be read", name.as_str()));
        }
        global.report(
            json!({ "node_id": id.to_string(), "address": address, "closed_epochs": closed }),
            format!("node {id} at {address} {outcome}; that closed {}", counted(closed as u64, "epoch")),
        )
    }
}

fn find(text: &str, members: impl Iterator<Item = Member>) -> Result<Member> {
    // Without a port this fails at once, so an id is never looked up as a host.
    let addresses: Vec<SocketAddr> = text.to_socket_addrs().into_iter().flatten().collect();
    let prefix = text.to_ascii_lowercase();
    let mut matches = members.filter(|it| addresses.contains(&it.address) || it.id.to_string().starts_with(&prefix));
    match (matches.next(), matches.next()) {
        (Some(member), None) => Ok(member),
        (Some(one), Some(other)) => Err(Failure::new(
            ErrorKind::Invalid,
            format!("that fits both {} and {}: give the whole id", one.id, other.id),
        )),
        (None, _) => {
            Err(Failure::new(ErrorKind::NotFound, "no registered node has that id or address; see `btrlog status`"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_found_by_id_prefix_or_address() {
        let member = |(id, port)| Member { id: NodeId(id), address: ([127, 0, 0, 1], port).into(), zone: None };
        let port = |text| {
            let members = [(0xab1 << 52, 1), (0xab2 << 52, 2)].into_iter().map(member);
            find(text, members).map(|found| found.address.port()).map_err(|failure| failure.code)
        };
        assert_eq!(["ab10000000000000", "AB2", "127.0.0.1:2"].map(port), [Ok(1), Ok(2), Ok(2)]);
        assert_eq!(["ab", "c", "127.0.0.1:3"].map(port), [Err(2), Err(3), Err(3)]);
    }
}
