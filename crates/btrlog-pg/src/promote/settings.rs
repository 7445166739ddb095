//! Changing the settings of a standby that is being promoted.

use std::time::{Duration, Instant};

use btrlog::ErrorKind;
use postgres_protocol::escape::escape_literal;

use crate::server::Server;
use crate::stream::{LOG_SETTING, waits_only_for};
use crate::{Error, Result};

pub const CONNINFO: &str = "primary_conninfo";
/// The id of the reservation that was made for this server, so that a second run can tell it from another's.
pub const RESERVATION: &str = "btrlog.reservation";
/// It stands in `RESERVATION` until commits are known to wait for the log.
const UNSURE: &str = "none";
const TIMELINE: &str = "recovery_target_timeline";
const RELOAD_TIME_MAX: Duration = Duration::from_secs(10);
const POLL_PERIOD: Duration = Duration::from_millis(2);

pub fn alter(server: &mut Server, name: &str, value: Option<&str>) -> Result<()> {
    let statement = match value {
        Some(value) => format!("ALTER SYSTEM SET {name} = {}", escape_literal(value)),
        None => format!("ALTER SYSTEM RESET {name}"),
    };
    server.query(&statement).map(drop)
}

pub fn reload(server: &mut Server) -> Result<()> {
    server.query("SELECT pg_reload_conf()").map(drop)
}

/// Empty if there is no such setting.
pub fn read(server: &mut Server, name: &str) -> Result<String> {
    server.value(&format!("current_setting('{name}', true)"))
}

/// Returns once they are in force.
pub fn apply(server: &mut Server, settings: &[(&str, &str)]) -> Result<()> {
    for (name, value) in settings {
        if read(server, name)? == *value {
            continue;
        }
        if name.contains('.') {
            // Before version 17, `ALTER SYSTEM` knows a custom setting only once the session has had it.
            server.query(&format!("SET {name} = ''; RESET {name}"))?;
        }
        alter(server, name, Some(value))?;
    }
    reload(server)?;
    let began = Instant::now();
    for (name, value) in settings {
        while read(server, name)? != *value {
            if began.elapsed() > RELOAD_TIME_MAX {
                let problem = format!(
                    "a change of {name} has no effect: look for it on the server's command line and in the role's \
                     settings, and for an error in pg_file_settings"
                );
                return Err(Error::new(ErrorKind::Other, problem).about(&server.host));
            }
            std::thread::sleep(POLL_PERIOD);
        }
    }
    Ok(())
}

/// Makes the server's commits wait for the bridge in `names`, and for no standby that may never come.
pub fn protect(server: &mut Server, names: &str, log: &str) -> Result<()> {
    let (before, mut lasting) = (read(server, "synchronous_standby_names")?, vec![(LOG_SETTING, log)]);
    let is_unsure = before.is_empty() || read(server, RESERVATION)? == UNSURE;
    lasting.extend(is_unsure.then_some((RESERVATION, UNSURE)));
    lasting.extend((!waits_only_for(names, &before)).then_some(("synchronous_standby_names", names)));
    lasting.extend(
        matches!(&*read(server, "synchronous_commit")?, "off" | "local").then_some(("synchronous_commit", "on")),
    );
    apply(server, &lasting)?;
    // No commit waits until the checkpointer has seen that there are names, and it may be too busy to look.
    if is_unsure { server.checkpoint() } else { Ok(()) }
}

/// A standby that is about to store blank histories would pick one of them after a restart, and then not start.
pub fn pin_timeline(server: &mut Server, timeline: u32) -> Result<()> {
    alter(server, TIMELINE, Some(&timeline.to_string()))
}

pub fn unpin_timeline(server: &mut Server) -> Result<()> {
    let is_pinned = format!("EXISTS (SELECT FROM pg_file_settings WHERE name = '{TIMELINE}' AND setting ~ '^[0-9]+$')");
    if server.value(&is_pinned)? { alter(server, TIMELINE, None) } else { Ok(()) }
}
