//! The settings that a promotion changes: some for good, and some while the standby catches up.

use std::collections::BTreeMap;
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
/// Nothing may hold up the replay. No operator chooses 1 ms, so that value tells what a killed run has left.
const UNHINDERED: [(&str, &str); 4] = [
    ("restore_command", ""),
    ("recovery_min_apply_delay", "0"),
    ("max_standby_streaming_delay", "1ms"),
    ("max_standby_archive_delay", "1ms"),
];
const RELOAD_TIME_MAX: Duration = Duration::from_secs(10);
const POLL_PERIOD: Duration = Duration::from_millis(2);

/// What `ALTER SYSTEM` had set before the first change.
pub struct Originals(BTreeMap<String, String>);

fn alter(server: &mut Server, name: &str, value: Option<&str>) -> Result<()> {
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

impl Originals {
    /// `own_name` tells a `primary_conninfo` that an earlier run has left.
    pub fn read(server: &mut Server, own_name: &str) -> Result<Originals> {
        let rows = server.query(
            "SELECT name, setting FROM pg_file_settings WHERE sourcefile LIKE '%/postgresql.auto.conf' ORDER BY seqno",
        )?;
        let mut values: BTreeMap<_, _> =
            rows.into_iter().filter_map(|row| <[String; 2]>::try_from(row).ok()).map(Into::into).collect();
        values.retain(|name: &String, value: &mut String| match &**name {
            CONNINFO => !value.contains(own_name),
            name => !(name.starts_with("max_standby") && UNHINDERED.contains(&(name, value))),
        });
        Ok(Originals(values))
    }

    /// Makes the standby replay whatever `conninfo` sends, and nothing else.
    pub fn set_aside(&self, server: &mut Server, conninfo: &str) -> Result<()> {
        apply(server, &[&UNHINDERED[..], &[(CONNINFO, conninfo)]].concat())?;
        // It is not paused at a target, where this would end its recovery.
        server.query("SELECT pg_wal_replay_resume()").map(drop)
    }

    pub fn conninfo(&self) -> Option<&str> {
        self.0.get(CONNINFO).map(|it| &**it)
    }

    /// `None` leaves `primary_conninfo` to `postgresql.conf`.
    pub fn put_back(&self, server: &mut Server, conninfo: Option<&str>) -> Result<()> {
        alter(server, CONNINFO, conninfo)?;
        UNHINDERED.iter().try_for_each(|(name, _)| alter(server, name, self.0.get(*name).map(|it| &**it)))?;
        reload(server)
    }
}
