//! The standby's own settings, which a promotion sets aside while it feeds it.

use std::collections::BTreeMap;

use postgres_protocol::escape::escape_literal;

use super::settings::{CONNINFO, alter, apply, reload};
use crate::server::Server;
use crate::{Error, Result};

/// Nothing may hold up the replay.
const UNHINDERED: [(&str, &str); 4] = [
    ("restore_command", ""),
    ("recovery_min_apply_delay", "0"),
    ("max_standby_streaming_delay", "1ms"),
    ("max_standby_archive_delay", "1ms"),
];
/// It keeps the originals in the data directory, for the run after one that is killed. They may hold passwords, and
/// every role could read a custom setting. SQL cannot remove a file, so an empty one counts as none.
const FILE: &str = "btrlog-promotion.json";
const FILE_SIZE_MAX: u32 = 1 << 20;

type Values = BTreeMap<String, String>;

/// What `ALTER SYSTEM` had set before the first change.
pub struct Originals {
    values: Values,
    /// An earlier run has not put them back.
    pub were_left_aside: bool,
}

fn pairs(server: &mut Server, query: &str) -> Result<Values> {
    let rows = server.query(query)?;
    Ok(rows.into_iter().filter_map(|row| <[String; 2]>::try_from(row).ok()).map(Into::into).collect())
}

fn load(server: &mut Server) -> Result<Option<Values>> {
    let text = format!("nullif(pg_read_file('{FILE}', 0, {FILE_SIZE_MAX}, true), '')");
    if server.value(&format!("{text} IS NULL"))? {
        return Ok(None);
    }
    pairs(server, &format!("SELECT * FROM json_each_text({text}::json)")).map(Some).map_err(|error| {
        Error::new(error.kind, format!("{error}. If {FILE} in its data directory is damaged, remove it"))
    })
}

/// Replaces the file with the rows of `query`.
fn store(server: &mut Server, query: &str) -> Result<()> {
    let path: String = server.value(&format!("current_setting('data_directory') || '/{FILE}'"))?;
    // JSON has no control characters, so with these nothing is quoted or escaped.
    let verbatim = r"FORMAT csv, QUOTE E'\x01', DELIMITER E'\x02'";
    server.query(&format!("COPY ({query}) TO {} ({verbatim})", escape_literal(&path))).map(drop)
}

impl Originals {
    /// `own_name` tells a `primary_conninfo` that an earlier run has left.
    pub fn read(server: &mut Server, own_name: &str) -> Result<Originals> {
        let kept = load(server)?;
        let query =
            "SELECT name, setting FROM pg_file_settings WHERE sourcefile LIKE '%/postgresql.auto.conf' ORDER BY seqno";
        let mut values = Values::new();
        for (name, value) in pairs(server, query)? {
            // What the operator has set since a killed run is newer than the file.
            let is_left = match &*name {
                CONNINFO => value.contains(own_name),
                name if UNHINDERED.contains(&(name, &value)) => kept.is_some(),
                name if UNHINDERED.iter().any(|it| it.0 == name) => false,
                _ => continue,
            };
            let original = if is_left { kept.as_ref().and_then(|it| it.get(&name).cloned()) } else { Some(value) };
            values.extend(original.map(|it| (name, it)));
        }
        Ok(Originals { values, were_left_aside: kept.is_some() })
    }

    /// Makes the standby replay whatever `conninfo` sends, and nothing else.
    pub fn set_aside(&self, server: &mut Server, conninfo: &str) -> Result<()> {
        let json = serde_json::to_string(&self.values).expect("a map of strings is JSON");
        store(server, &format!("SELECT {}", escape_literal(&json)))?;
        apply(server, &[&UNHINDERED[..], &[(CONNINFO, conninfo)]].concat())?;
        // It is not paused at a target, where this would end its recovery.
        server.query("SELECT pg_wal_replay_resume()").map(drop)
    }

    pub fn conninfo(&self) -> Option<&str> {
        self.values.get(CONNINFO).map(|it| &**it)
    }

    /// `None` leaves `primary_conninfo` to `postgresql.conf`.
    pub fn put_back(&self, server: &mut Server, conninfo: Option<&str>) -> Result<()> {
        alter(server, CONNINFO, conninfo)?;
        UNHINDERED.iter().try_for_each(|(name, _)| alter(server, name, self.values.get(*name).map(|it| &**it)))?;
        reload(server)?;
        store(server, "SELECT WHERE false")
    }
}
