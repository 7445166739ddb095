//! Finding out, before a node serves, whether its disk was put back from a snapshot. It may then have forgotten records
//! and seals, and takes a new identity.
//!
//! The registry's count of starts gives away a snapshot from an earlier run. The peers' memory of the journal's position
//! gives away one from the last run, unless it lacks only what came after the last heartbeat.

use std::time::{Duration, Instant};

use btrlog_io::{ReceiveBuffers, Socket, Waker};
use btrlog_proto::admin::{Recall, Register};
use btrlog_proto::client::Client;
use btrlog_proto::format::registry::Registry;
use btrlog_proto::net::Outbox;
use btrlog_proto::node::Identity;
use btrlog_proto::runtime::{LoadRegistry, Settings};
use btrlog_proto::secure::Secrets;
use btrlog_store::{Store, new_rng};
use tracing::warn;

use crate::directory::Directory;
use crate::journal::Opened;
use crate::{Error, Result, failed, registration};

/// Counts this start on the disk. If the store is down, it leaves that to the policy keeper, and returns why.
pub(crate) fn check(
    store: &Store,
    directory: &Directory,
    identity: &mut Identity,
    opened: &Opened,
    secrets: Option<&Secrets>,
    timeout: Duration,
) -> Result<Option<Error>> {
    let Some(store_id) = identity.store_id else { return Ok(None) };
    let (registry, outage) = match store.run(LoadRegistry::default(), registration::patience(store, identity, timeout))
    {
        // Not left to registering, since a resize would go ahead on a disk that has not been checked.
        Ok(registry) if registry.store_id != store_id => {
            return Err(Register::refuse_store(registry != Registry::default()));
        }
        Ok(registry) => (registry, None),
        Err(error) if error.is_outage() && registration::is_known(store, identity) => {
            (directory.read_policy()?, Some(error))
        }
        Err(error) => return Err(error),
    };
    let positions = opened.positions();
    if identity.is_from_snapshot(&registry) || ask_peers(Recall::new(identity.node_id, positions, &registry), secrets)?
    {
        warn!("the disk is from a snapshot or has lost writes, so records may be missing: taking a new identity");
        identity.renew(&mut new_rng()?);
    } else if outage.is_some() {
        return Ok(outage);
    }
    identity.starts += 1;
    directory.write_identity(identity).map(|()| None)
}

/// Asks from a socket of its own, since the node's must not answer yet.
fn ask_peers(recall: Recall, secrets: Option<&Secrets>) -> Result<bool> {
    let socket = Socket::client().map_err(failed("no socket"))?;
    let waker = Waker::new().map_err(failed("no eventfd"))?;
    let mut client = Client::new(Settings::default(), new_rng()?);
    let origin = Instant::now();
    let now = || btrlog_proto::Instant(0) + origin.elapsed();
    secrets.into_iter().for_each(|secrets| client.set_keys(secrets.keyring()));
    let handle = client.run(now(), recall);
    let mut outbox = Outbox::default();
    let mut buffers = ReceiveBuffers::new(4);
    loop {
        if let Some(result) = client.result(&handle) {
            return result;
        }
        while let Some(address) = client.poll_path() {
            client.handle_path(address, btrlog_io::path_datagram_max(address));
        }
        client.poll_transmit(now(), &mut outbox);
        socket.send(outbox.bytes(), outbox.datagrams());
        outbox.clear();
        btrlog_io::wait(Some(&socket), &waker, Some(client.poll_timeout().since(now()))).map_err(failed("no poll"))?;
        // An error on an unconnected UDP socket passes, and looks like loss.
        let _ = socket.receive(&mut buffers, |_, bytes| _ = client.handle_datagram(now(), bytes));
        client.handle_timeout(now());
    }
}
