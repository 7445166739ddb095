//! Changing what the nodes allow.

use btrlog::internal::ClientExt;
use btrlog_proto::NodeId;
use btrlog_proto::admin::{Amend, Amended, Amendment};
use btrlog_proto::format::registry::Registry;
use btrlog_proto::secure::Rights;

use crate::failure::Result;
use crate::options::Global;
use crate::output;

/// Returns the new registry, and the nodes that have not confirmed it. With `force`, the store's credentials will do.
pub fn amend(global: &Global, amendment: Amendment, force: bool) -> Result<(Registry, Vec<NodeId>)> {
    let client = global.connect()?;
    if !force {
        client.authorize(Rights::Admin, None)?;
    }
    let Amended { registry, unconfirmed } = client.run(Amend::new(amendment))?;
    for node in &unconfirmed {
        let (id, address) = (node.id, node.address);
        output::warn(format!(
            "node {id} at {address} has not confirmed it; it reads the change from the store within 10 s of running"
        ));
    }
    Ok((registry, unconfirmed.iter().map(|node| node.id).collect()))
}
