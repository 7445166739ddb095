//! Restarting every node in turn, as an upgrade does.

use crate::harness::cluster::{Cluster, Setup, private_address};
use crate::harness::load::Load;

crate::end_to_end!(a_rolling_restart_fails_no_append);

/// Each comes back where it was, so clients go on sending to it as if it remembered them.
fn a_rolling_restart_fails_no_append(setup: Setup) {
    let mut cluster = Cluster::start_with(setup, 0, "");
    (0..3).for_each(|host| _ = cluster.add(None, &format!("--listen {}", private_address(host))));
    roll(cluster);
}

/// All threads come back on new ports, and their logs in whichever region had them last.
#[test]
fn a_rolling_restart_of_nodes_with_threads_fails_no_append() {
    roll(Cluster::start(Setup::AUTO.restless().secure()));
}

fn roll(mut cluster: Cluster) {
    let mut load = Load::start(&cluster, 1, "");
    let writer = load.writer(&cluster, "");
    writer.await_commits();
    for index in 0..3 {
        let id = cluster.nodes[index].id();
        cluster.terminate(index).ok();
        // From the second turn on, these need the node that has just come back.
        writer.await_commits();
        cluster.restart([index]);
        assert_eq!(cluster.nodes[index].id(), id);
    }
    writer.await_commits();
    writer.finish();
    load.check(&cluster);
}
