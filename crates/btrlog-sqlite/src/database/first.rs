//! What the first process to open a database does: it decides what the file is, and brings it up to its log.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use btrlog::{ErrorKind, Lsn, Nonce};

use crate::error::{Error, Result, code};
use crate::history::{Catalog, NAME, Position, VERSION};
use crate::image::wal::{Frames, WalHeader};
use crate::image::{Header, Image, State};
use crate::local::{self, Anchor, Mark, Progress, size_of_file};
use crate::owner::{Claim, Primary, catch_up};
use crate::recovery::{self, Heading};
use crate::settings::Role;
use crate::site::{Exclusive, Site};
use crate::sqlite::{self, File, Lock};

const RETAIN_DEFAULT: Duration = Duration::from_secs(86_400);
/// For connections that do not use the extension, and hold a lock.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

/// Returns `None` for a replica.
pub fn start(site: &Arc<Site>, anchor: Option<Anchor>) -> Result<Option<Primary>> {
    let (shared, boot) = (&site.shared, local::boot());
    let may_be_torn = shared.boot.load(SeqCst) != boot || shared.is_rewriting.is_set();
    if anchor.is_none() || shared.version.load(SeqCst) != u64::from(VERSION) {
        shared.set_progress(Progress::default());
    }
    shared.version.store(VERSION.into(), SeqCst);
    shared.lease_end.store(0, SeqCst);
    shared.is_stopped.set(false);

    let primary = choose(site, anchor, may_be_torn)?;
    shared.is_replica.set(primary.is_none());
    shared.committing_since.store(0, SeqCst);
    shared.is_rewriting.set(false);
    shared.boot.store(boot, SeqCst);
    if primary.is_none() {
        catch_up(site, None, patience())?;
    }
    Ok(primary)
}

fn patience() -> impl Fn() -> bool {
    let began = Instant::now();
    move || began.elapsed() < LOCK_PATIENCE
}

fn choose(site: &Arc<Site>, anchor: Option<Anchor>, may_be_torn: bool) -> Result<Option<Primary>> {
    let catalog = match site.history.find_catalog()? {
        Some(catalog) => catalog,
        None if site.settings.role == Role::Replica => return Err(site.history.no_database()),
        None => match adopt(site, anchor.as_ref()) {
            // Another file has been quicker.
            Err(error) if error.kind == ErrorKind::Conflict => site.history.find_catalog()?.ok_or(error)?,
            primary => return primary.map(Some),
        },
    };
    match anchor {
        Some(anchor) if catalog.primary.id == site.home.id => {
            let (claim, catalog) = match Claim::resume(site, || true) {
                Err(error) if error.kind == ErrorKind::Fenced && site.settings.role != Role::Primary => {
                    return follow(site, &site.history.catalog()?, Some(anchor), may_be_torn).map(|()| None);
                }
                resumed => resumed?,
            };
            resume(site, &anchor, claim.last_lsn(), may_be_torn)?;
            Primary::new(site.clone(), claim, catalog).map(Some)
        }
        _ if site.settings.role == Role::Primary => Err(site.history.not_primary(&catalog)),
        anchor => follow(site, &catalog, anchor, may_be_torn).map(|()| None),
    }
}

/// Whether SQLite would roll the file back by its journal.
fn has_hot_journal(site: &Site) -> bool {
    let mut first = [0];
    std::fs::File::open(site.beside("-journal")).is_ok_and(|it| Image::read(&it, 0, &mut first).is_ok()) && first != [0]
}

fn has_journals(site: &Site) -> bool {
    has_hot_journal(site) || size_of_file(&site.beside("-wal")) > 0
}

/// Makes the file, as it is, the start of a log that has nothing.
fn adopt(site: &Arc<Site>, anchor: Option<&Anchor>) -> Result<Primary> {
    let history = &site.history;
    let check_unused = |last: Lsn| match anchor {
        _ if last == 0 && anchor.is_none_or(|it| it.synced.lsn == 0) => Ok(()),
        _ if history.find_catalog()?.is_some() => Err(history.refuse(ErrorKind::Conflict, "it is in use: try again")),
        Some(_) => Err(history.lost_catalog()),
        None => Err(history.refuse(ErrorKind::Invalid, "it has other records: name a new log")),
    };
    check_unused(history.log.info()?.committed_lsn)?;
    if size_of_file(site.path()) > 0 {
        sqlite::settle(site.path())?;
    }
    let claim = Claim::take(site, || true)?;
    let is_taken = history.claim_catalog(&claim.0)?.is_some();
    check_unused(claim.last_lsn().max(is_taken.into()))?;

    let file = File::open(site.path(), true)?;
    let _lock = Exclusive::take(&file, patience())?;
    if has_journals(site) && file.size()? > 0 {
        return Err(in_other_hands());
    }
    let position =
        Position { state: State::of(&file, file.size()?)?, is_wal: Header::of(&file)?.is_wal(), ..Position::default() };
    let snapshot = history.upload(&file, position, &[], || Ok(()))?.ok_or_else(in_other_hands)?;
    history.log.hold(NAME, 1)?;
    site.anchor_at(&file, position, false)?;
    let retain_ms = site.settings.retain.unwrap_or(RETAIN_DEFAULT).as_millis() as u64;
    let catalog = Catalog { version: VERSION, primary: site.home.clone(), retain_ms, snapshots: vec![snapshot] };
    history.publish(&claim.0, &catalog)?;
    site.shared.set_progress(Progress::settled_at(position, site.fresh_stamp(&file)?));
    Primary::new(site.clone(), claim, catalog)
}

fn in_other_hands() -> Error {
    Error::local(code::BUSY, "a connection without vfs=btrlog is using it: close that one, and try again")
}

fn resume(site: &Site, anchor: &Anchor, last: Lsn, may_be_torn: bool) -> Result<()> {
    let had_data = anchor.synced.state.size > 0 || site.shared.progress().position.state.size > 0 && !may_be_torn;
    if had_data && size_of_file(site.path()) == 0 {
        let problem = "it is missing or empty, and its log has a database: run `btrlog sqlite restore`";
        return Err(site.history.refuse(ErrorKind::NotFound, problem));
    }
    let file = File::open(site.path(), true)?;
    let heading = if anchor.is_replica { Heading::Promoted } else { Heading::Logged };
    if anchor.is_replica || last != site.shared.progress().position.lsn || !is_as_left(site, &file, may_be_torn)? {
        Found::in_files(site, &file, may_be_torn)?.recover(site, &file, Some(last), heading, may_be_torn)?;
    }
    if anchor.is_replica { site.anchor_at(&file, site.shared.progress().position, false) } else { Ok(()) }
}

fn follow(site: &Site, catalog: &Catalog, anchor: Option<Anchor>, may_be_torn: bool) -> Result<()> {
    let (oldest, was_replica) = (catalog.snapshots[0].position, anchor.as_ref().is_some_and(|it| it.is_replica));
    let is_empty = size_of_file(site.path()) == 0;
    // An anchor at 0 may be that of a first load that was cut short, or of an adoption that lost a race.
    let based =
        anchor.filter(|it| !is_empty && (it.synced.lsn > 0 || oldest.lsn > 0 || oldest.state == it.synced.state));
    if based.is_none() && !is_empty && !was_replica {
        let problem = "it has data of its own, which a replica would lose: name a file that does not exist yet";
        return Err(Error::new(ErrorKind::Conflict, problem));
    }
    let (log, file) = (&site.history.log, File::open(site.path(), true)?);
    let reload = || {
        // From here on, an interruption must lead to another load.
        let (lock, synced) = (Exclusive::take(&file, patience())?, Position::default());
        site.sidecar.save_anchor(&Anchor {
            log: log.name().into(),
            log_id: Nonce(log.id()),
            synced,
            is_replica: true,
        })?;
        recovery::reload(site, &lock).map(drop)
    };
    let Some(anchor) = based else { return reload() };
    if was_replica && is_as_left(site, &file, may_be_torn)? {
        return Ok(());
    }
    let found = Found::in_files(site, &file, may_be_torn)?;
    let is_logged = found.state == site.shared.progress().position.state;
    match found.recover(site, &file, None, Heading::Replica, may_be_torn) {
        Err(error) if error.kind == ErrorKind::Trimmed && is_logged => reload(),
        Err(error)
            if matches!(error.kind, ErrorKind::Trimmed | ErrorKind::Corrupt) && anchor.is_replica && may_be_torn =>
        {
            reload()
        }
        outcome => outcome,
    }
}

/// Whether the file is known to be at the last commit, without reading it.
fn is_as_left(site: &Site, file: &File, may_be_torn: bool) -> Result<bool> {
    let is_committing = site.shared.committing_since.load(SeqCst) != 0;
    Ok(!may_be_torn
        && !is_committing
        && !has_journals(site)
        && site.shared.progress().mark.stamp == site.stamp(file)?)
}

/// The database as its last connection saw it.
struct Found {
    state: State,
    mark: Mark,
    /// Whether SQLite will see it so too.
    is_stable: bool,
    /// The file's stamp and the size of its write-ahead log.
    outline: (u64, u64),
}

impl Found {
    fn outline(site: &Site, file: &File) -> Result<(u64, u64)> {
        Ok((site.stamp(file)?, size_of_file(&site.beside("-wal"))))
    }

    fn in_files(site: &Site, file: &File, may_be_torn: bool) -> Result<Found> {
        let (path, outline) = (site.beside("-wal"), Found::outline(site, file)?);
        // The lock keeps others from changing the file, and from removing its log.
        if !file.try_lock(Lock::Shared)? {
            return Err(in_other_hands());
        }
        let wal =
            (outline.1 > 0).then(|| std::fs::File::open(&path)).transpose().map_err(Error::file("open", &path))?;
        let (mut mark, mut is_stable) = (Mark::default(), !has_hot_journal(site));
        let state = match wal.as_ref().map_or(Ok(None), WalHeader::of)?.zip(wal) {
            None => State::of(file, file.size()?)?,
            Some((header, wal)) => {
                // SQLite before 3.50.2 can leave a commit without a valid checksum, and would now drop it.
                let (valid, last) = (header.count_committed(&wal)?, site.shared.progress().mark);
                let is_whole = !may_be_torn && last.salt == header.salt && last.frames < header.frame_at(outline.1);
                let count = if is_whole { valid.max(last.frames) } else { valid };
                let frames = Frames::read(&wal, header, 1..=count)?;
                mark = Mark { salt: header.salt, frames: count, ..mark };
                is_stable &= count == valid;
                State::of(&frames.over(file, &wal), file.size()?.max(frames.reach()))?
            }
        };
        file.unlock(Lock::None).map(|()| Found { state, mark, is_stable, outline })
    }

    fn recover(self, site: &Site, file: &File, last: Option<Lsn>, heading: Heading, may_be_torn: bool) -> Result<()> {
        // SQLite's own syncs keep a file with a WAL consistent, so a commit there that the log lacks has bypassed it.
        let may_be_torn = may_be_torn && (self.mark.frames == 0 || site.shared.is_rewriting.is_set());
        let replayed = recovery::replay(site, file, self.state, last, may_be_torn)?;
        let (position, anchor) = (replayed.position, site.sidecar.existing_anchor()?);
        // It then needs no lock that another program's reader would be in the way of.
        if self.state == position.state && self.is_stable && heading == Heading::Logged {
            site.shared.set_progress(match self.mark.frames {
                0 => Progress::settled_at(position, site.fresh_stamp(file)?),
                _ => Progress { position, settled: anchor.synced, mark: self.mark },
            });
            return Ok(());
        }
        let lock = Exclusive::take(file, patience())?;
        if Found::outline(site, file)? != self.outline {
            return Err(in_other_hands());
        }
        if heading == Heading::Replica && !anchor.is_replica {
            site.sidecar.save_anchor(&Anchor { is_replica: true, ..anchor })?;
        }
        replayed.install(site, &lock, heading).map(drop)
    }
}
