//! Opening a database in a process that does not have it open.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use btrlog::ErrorKind;
use btrlog::blocking::Client;

use super::first;
use crate::error::{Error, Result, code};
use crate::history::{History, VERSION};
use crate::local::{Anchor, OWNER, Sidecar, USERS};
use crate::owner::{Keeper, Link};
use crate::settings::{Role, Settings};
use crate::site::Site;

fn other_log(sidecar: &Sidecar, anchor: &Anchor, problem: impl std::fmt::Display) -> Error {
    let (log, directory) = (&anchor.log, sidecar.directory.display());
    let advice = format!("check the log's name and the store. To give the file a new log, remove {directory}");
    Error::invalid(format!("it belongs to log {log:?}, {problem}: {advice}"))
}

fn check_log(sidecar: &Sidecar, anchor: &Anchor, history: &History) -> Result<()> {
    match history.log.id() == anchor.log_id.0 {
        true => Ok(()),
        false => Err(other_log(sidecar, anchor, format_args!("and this store's {:?} is another", history.log.name()))),
    }
}

/// It makes a log only for a file that has none, so a typo cannot start a second history.
fn find_log(client: &Client, sidecar: &Sidecar, settings: &Settings, may_create: bool) -> Result<History> {
    if !sidecar.parent().is_dir() || !may_create && settings.role == Role::Primary && !sidecar.database.exists() {
        return Err(Error::local(
            code::CANTOPEN,
            "it does not exist, and cannot be made: check its path, and the mode",
        ));
    }
    let log = match (sidecar.anchor()?, &settings.log) {
        (Some(anchor), Some(name)) if *name != anchor.log => {
            return Err(other_log(sidecar, &anchor, format!("not {name:?}")));
        }
        (Some(anchor), _) => client.log(&anchor.log).map_err(|error| match error.kind() {
            ErrorKind::NotFound => other_log(sidecar, &anchor, "which this store does not have"),
            _ => error.into(),
        })?,
        (None, None) => return Err(Error::invalid("it has no log: add log=NAME to the URI")),
        (None, Some(name)) if settings.role == Role::Replica => {
            client.log(name).map_err(|error| match error.kind() {
                ErrorKind::NotFound => {
                    Error::invalid(format!("there is no log {name:?}: check its name, or start the primary first"))
                }
                _ => error.into(),
            })?
        }
        (None, Some(name)) => client.create_if_missing(name, Default::default())?,
    };
    History::of(log)
}

/// The keeper has yet to be run.
pub fn open(client: &Client, path: &Path, settings: &Settings, may_create: bool) -> Result<(Arc<Link>, Keeper)> {
    let sidecar = Sidecar::of(path);
    let history = find_log(client, &sidecar, settings, may_create)?;
    // This refusal leaves nothing behind. The second look is for a process beside this one that adopts the file.
    let is_new = || settings.role == Role::Primary && !sidecar.directory.exists();
    if let Some(catalog) = if is_new() { history.find_catalog()?.filter(|_| is_new()) } else { None } {
        return Err(history.not_primary(&catalog));
    }
    let _gate = sidecar.enter()?;
    let (users, owner, anchor) = (sidecar.lock_file(USERS)?, sidecar.lock_file(OWNER)?, sidecar.anchor()?);
    anchor.iter().try_for_each(|anchor| check_log(&sidecar, anchor, &history))?;
    let is_first = users.try_exclusive()? && owner.try_exclusive()?;
    let site = Arc::new(Site::new(settings.clone(), sidecar, history)?);
    let primary = if is_first { first::start(&site, anchor)? } else { None };
    admit(&site, settings)?;
    users.share()?;
    let link = Arc::new(Link::new(site)?);
    Ok((link.clone(), Keeper::new(link, owner, users, primary)?))
}

/// Checks one more connection to a database that is in use.
pub fn admit(site: &Site, settings: &Settings) -> Result<()> {
    if site.shared.version.load(SeqCst) != u64::from(VERSION) {
        return Err(Error::invalid("another version of the extension has it open: stop that process first"));
    }
    site.check_running()?;
    let (name, open) = (site.history.log.name(), &site.settings);
    if settings.log.as_ref().is_some_and(|log| log != name) || settings.access.store != open.access.store {
        return Err(Error::invalid(format!("this process has it open with log {name:?}: name the same log and store")));
    }
    if settings.role == Role::Primary && site.shared.is_replica.is_set() {
        return Err(Error::invalid("it is open as a replica: add role=replica or role=standby to the URI"));
    }
    if !site.is_in_place() || !site.path().exists() {
        let problem = "it has been removed while in use: close all its connections, and run `btrlog sqlite restore`";
        return Err(Error::new(ErrorKind::NotFound, problem));
    }
    if settings.role == Role::Standby {
        site.stand_by()?;
    }
    Ok(())
}
