//! Whether a server is protected now: for a monitor, which wants one exit code.

use std::time::Duration;

use btrlog::ErrorKind;

use crate::archive::{Archive, Catalog};
use crate::primary_check::PrimaryCheck;
use crate::server::{Identity, Server};
use crate::stream::{Review, admit, check_not_passed, check_system, name_of_bridge, slot_of};
use crate::{Error, Observer, Result, Source, Time};

const APPLICATION: &str = "btrlog check";

#[derive(Debug)]
pub struct Finding {
    pub check: &'static str,
    pub is_ok: bool,
    /// What was found, and for a failure the next step.
    pub detail: String,
}

struct Check<'a> {
    archive: &'a Archive,
    source: &'a Source,
    server: Server,
    catalog: Catalog,
    identity: Identity,
}

fn failure(problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Other, problem)
}

/// An error means that the server or the log could not be reached at all.
pub fn check(archive: &Archive, source: &Source, age_max: Duration, observe: Observer<'_>) -> Result<Vec<Finding>> {
    let catalog = archive.catalog()?;
    let identify =
        |server: &mut Server| server.identify().and_then(|it| check_system(archive, &catalog, &it).map(|()| it));
    // A primary that has been replaced may still answer. It is the one to report on only if no other does.
    let connected = Server::connect(source, APPLICATION, "", observe, identify);
    let (server, identity) =
        connected.or_else(|_| Server::connect(source, APPLICATION, "", observe, Server::identify))?;
    let mut check = Check { archive, source, server, catalog, identity };
    let outcomes = [
        ("server", check.server()),
        ("commits", check.commits()),
        ("bridge", check.bridge()),
        ("slot", check.slot()),
        ("backup", check.backup(age_max)),
    ];
    let finding = |(check, outcome): (_, Result<String>)| Finding {
        check,
        is_ok: outcome.is_ok(),
        detail: outcome.unwrap_or_else(|error| error.message),
    };
    Ok(outcomes.into_iter().map(finding).collect())
}

impl Check<'_> {
    fn server(&mut self) -> Result<String> {
        let plan = admit(self.archive, &mut self.server)?.ok_or_else(|| failure("the log has lost its catalog"))?;
        check_not_passed(self.archive, &mut self.server, &slot_of(&self.catalog), &plan)?;
        match plan.identity.timeline {
            id if id == plan.catalog.current().id => Ok(format!("it continues the log, on timeline {id}")),
            id => Err(failure(format!("the log lacks its timeline {id}: start `btrlog pg stream`"))),
        }
    }

    fn commits(&mut self) -> Result<String> {
        let name = name_of_bridge(&self.catalog);
        if let Some(lapse) = Review::of(&mut self.server, &name)?.lapses.first() {
            return Err(failure(lapse));
        }
        if !self.source.names_database() {
            return Ok(format!("they wait for {name}. With a dbname in --source, roles and databases are checked too"));
        }
        let mut database = self.server.join_database(self.source, APPLICATION)?;
        let exceptions: String = database.value(
            "SELECT string_agg(concat_ws(' in ', coalesce('role ' || rolname, 'every role'), 'database ' || datname), ', ') \
             FROM pg_db_role_setting LEFT JOIN pg_roles r ON r.oid = setrole \
             LEFT JOIN pg_database d ON d.oid = setdatabase, unnest(setconfig) setting \
             WHERE setting ~* '^synchronous_commit=(off|local|false|no|0)$'",
        )?;
        if !exceptions.is_empty() {
            return Err(failure(format!("those of {exceptions} do not wait: RESET synchronous_commit there")));
        }
        let names = database.query("SELECT application_name FROM pg_stat_replication")?;
        match names.iter().flatten().filter(|it| it.eq_ignore_ascii_case(&name)).count() {
            ..=1 => Ok(format!("they wait for {name}, in every role and database")),
            count => Err(failure(format!("{count} standbys are named {name}, and any may count: rename the others"))),
        }
    }

    fn bridge(&mut self) -> Result<String> {
        match PrimaryCheck::finds_bridge(self.archive)? {
            true => Ok("it is streaming".into()),
            false => Err(failure("none is streaming, so commits hang: start `btrlog pg stream`, or see its messages")),
        }
    }

    fn slot(&mut self) -> Result<String> {
        let slot = slot_of(&self.catalog);
        let Some(position) = self.server.slot_position(&slot)? else {
            return Err(failure(format!("{slot} is missing or has lost its WAL: start `btrlog pg stream`")));
        };
        let used = self.identity.position.0.saturating_sub(position.0) >> 20;
        match megabytes(&self.server.show("max_slot_wal_keep_size")?) {
            None => Ok(format!("{slot} keeps {used} MB, and only the disk limits it")),
            // The server removes whole segments, so a limit below two of them leaves no room at all.
            Some(limit) if 2 * used.max(self.catalog.system.segment_size >> 20) <= limit => {
                Ok(format!("{slot} keeps {used} MB of {limit} MB"))
            }
            Some(limit) => Err(failure(format!(
                "{slot} keeps {used} MB, and loses its WAL at {limit} MB: see to the bridge, or raise \
                 max_slot_wal_keep_size"
            ))),
        }
    }

    fn backup(&mut self, age_max: Duration) -> Result<String> {
        let Check { archive, catalog, .. } = self;
        let current = catalog.current();
        let advice = "run `btrlog pg backup`";
        let backup =
            catalog.newest_backup().ok_or_else(|| failure(format!("none leads to the log's end: {advice}")))?;
        let wal = backup.start.floor(catalog.system.segment_size)..archive.end_of(current)?.position;
        let pieces = catalog.pieces(current, wal).unwrap_or_default();
        match pieces.first().map(|(owner, range)| archive.locate(owner, range.start)).transpose()? {
            Some(lsn) if lsn >= archive.log.info()?.first_lsn => archive.check_presence(backup)?,
            _ => return Err(failure(format!("the log lacks the WAL since {}: {advice}", backup.id))),
        }
        let found = format!("{} of {} leads to the log's end", backup.id, backup.finished_at);
        match Duration::from_micros(Time::now().0.saturating_sub(backup.finished_at.0).max(0) as u64) <= age_max {
            true => Ok(found),
            false => Err(failure(format!("{found}, but is older than --max-backup-age: {advice}"))),
        }
    }
}

/// A setting as the server shows it. `None` if it is -1.
fn megabytes(setting: &str) -> Option<u64> {
    let (number, unit) = setting.split_at(setting.find(char::is_alphabetic).unwrap_or(setting.len()));
    let shift = ["GB", "TB"].iter().position(|it| *it == unit).map_or(0, |index| 10 * (index + 1));
    number.parse::<u64>().ok().map(|number| number << shift)
}

#[test]
fn a_size_is_read_in_each_unit_that_the_server_shows() {
    assert_eq!(
        ["-1", "0", "100MB", "20GB", "1TB"].map(megabytes),
        [None, Some(0), Some(100), Some(20 << 10), Some(1 << 20)]
    );
}
