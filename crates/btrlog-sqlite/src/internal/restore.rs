//! Making a database's file from its log.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use btrlog::blocking::Log;
use btrlog::{ErrorKind, Lsn, Nonce, WriterOptions};

use crate::error::{Error, Result};
use crate::history::{Catalog, Commits, History, Position, Snapshot, VERSION};
use crate::image::{Header, State};
use crate::local::{self, Anchor, Progress, Sidecar, USERS, size_of_file, with_suffix};
use crate::owner::{Claim, LINGER};
use crate::site::Pause;

/// A time may be this far ahead, since clocks differ. Any further, and it is a mistake.
const CLOCK_SKEW_MAX: Duration = Duration::from_secs(5);
const TRIES_MAX: usize = 3;

#[derive(Clone, Copy, Debug)]
pub enum Point {
    Latest,
    /// After the commits up to this position.
    Position(Lsn),
    /// After the commits up to this time, by the clock of the primary that made them.
    Time(SystemTime),
}

#[derive(Clone, Copy, Debug)]
pub struct Restored {
    pub position: Lsn,
    pub size: u64,
}

/// A file that gets the database's name only once it is whole. Running the restore again reuses one that is left.
struct Draft {
    file: File,
    path: PathBuf,
    sidecar: Sidecar,
    position: Position,
    is_checked: bool,
}

impl Draft {
    fn begin(path: &Path) -> Result<Draft> {
        let absolute = std::path::absolute(path).map_err(Error::file("use", path))?;
        // SQLite follows links, and keeps its journals beside the real file.
        let path = fs::canonicalize(&absolute).unwrap_or(absolute);
        let (sidecar, draft) = (Sidecar::of(&path), with_suffix(&path, "-restoring"));
        check_vacant(&path)?;
        let open = || File::options().read(true).write(true).create(true).truncate(false).mode(0o644).open(&draft);
        let file = sidecar.make(&draft, open).map_err(Error::file("create", &draft))?;
        if file.try_lock().is_err() {
            return Err(Error::new(ErrorKind::Conflict, format!("{} is being restored already", path.display())));
        }
        // The restore that had the lock may have finished, and this may be its database.
        check_vacant(&path)?;
        Ok(Draft { file, path: draft, sidecar, position: Position::default(), is_checked: true })
    }

    fn replay(&mut self, commits: Commits) -> Result<()> {
        let position = commits.apply_all(&mut self.file, |_| Ok(()))?;
        self.is_checked &= position == self.position;
        self.position = position;
        Ok(())
    }

    /// It starts again if the primary's retention overtakes it.
    fn load_latest(&mut self, history: &History, commits: impl Fn(Position, &Path) -> Commits) -> Result<()> {
        for tries in 1.. {
            self.position = history.load_newest(&mut self.file)?;
            match self.replay(commits(self.position, self.sidecar.parent())) {
                Err(error) if error.kind == ErrorKind::Trimmed && tries < TRIES_MAX => {}
                outcome => return outcome,
            }
        }
        unreachable!("the last try returns")
    }

    fn seal(&mut self, history: &History) -> Result<()> {
        if !self.is_checked && State::of(&self.file, self.position.state.size)? != self.position.state {
            let problem = "its commits do not add up to their checksum: restore a copy from an earlier point";
            return Err(history.refuse(ErrorKind::Corrupt, problem));
        }
        let header = Header::of(&self.file)?;
        if header.is_wal() != self.position.is_wal {
            Header::renew(&mut self.file, &header, self.position.is_wal)?;
        }
        self.is_checked = true;
        self.file.sync_all().map_err(Error::file("sync", &self.path))
    }

    fn install(self) -> Result<Restored> {
        let path = &self.sidecar.database;
        check_vacant(path)?;
        fs::rename(&self.path, path).map_err(Error::file("create", path))?;
        local::sync_directory(self.sidecar.parent())?;
        Ok(Restored { position: self.position.lsn, size: self.position.state.size })
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// An empty file may be replaced, since an application that starts too early leaves one.
fn check_vacant(path: &Path) -> Result<()> {
    let paths = ["", "-wal", "-journal"].map(|suffix| with_suffix(path, suffix));
    paths.iter().find(|path| size_of_file(path) > 0).map_or(Ok(()), |path| {
        Err(Error::new(ErrorKind::Conflict, format!("{} exists: move it away, or name another file", path.display())))
    })
}

/// Makes `path` the log's primary, and fences the last one.
pub fn restore(log: &Log, path: &Path) -> Result<Restored> {
    let history = History::of(log.clone())?;
    history.catalog()?;
    let mut draft = Draft::begin(path)?;
    let sidecar = draft.sidecar.clone();
    let (mut gate, users, pause) = (sidecar.enter()?, sidecar.lock_file(USERS)?, Pause::new());
    while !users.try_exclusive()? {
        if pause.began.elapsed() > 2 * LINGER {
            return Err(Error::new(ErrorKind::Conflict, format!("a process has {} open: stop it", path.display())));
        }
        drop(gate);
        pause.sleep();
        gate = sidecar.lock_gate()?;
    }
    // The old primary serves until the fence, so as little as possible is left for after it.
    draft.load_latest(&history, |from, directory| history.known_commits(from, directory))?;
    let claim = Claim(log.take_over_with(&WriterOptions::default())?);
    let mut catalog = history.claim_catalog(&claim.0)?.ok_or_else(|| history.no_database())?;
    let rest = |from, directory: &Path| history.commits(from, Some(claim.last_lsn()), directory);
    history.check_reach(draft.position.lsn, claim.last_lsn())?;
    match draft.replay(rest(draft.position, sidecar.parent())) {
        Err(error) if error.kind == ErrorKind::Trimmed => draft.load_latest(&history, rest),
        outcome => outcome,
    }?;
    draft.seal(&history)?;

    let shared = sidecar.map_shared()?;
    shared.boot.store(local::boot(), SeqCst);
    shared.is_rewriting.set(false);
    shared.set_progress(Progress::settled_at(draft.position, 0));
    shared.version.store(VERSION.into(), SeqCst);
    let (name, synced) = (log.name().into(), draft.position);
    sidecar.save_anchor(&Anchor { log: name, log_id: Nonce(log.id()), synced, is_replica: false })?;
    catalog.primary = sidecar.home()?;
    history.publish(&claim.0, &catalog)?;
    draft.install()
}

/// Makes `path` an ordinary database as it was at `point`. It changes nothing in the store.
pub fn copy(log: &Log, path: &Path, point: Point) -> Result<Restored> {
    let history = History::of(log.clone())?;
    let catalog = history.catalog()?;
    let plan = match point {
        Point::Latest => None,
        Point::Position(last) => Some(plan(&history, &catalog, last, None)?),
        Point::Time(time) if time > SystemTime::now() + CLOCK_SKEW_MAX => {
            return Err(Error::invalid("the time is in the future: check it, and its zone"));
        }
        Point::Time(time) => {
            Some(plan(&history, &catalog, log.seek(time + Duration::from_micros(1))? - 1, Some(time))?)
        }
    };
    let mut draft = Draft::begin(path)?;
    if draft.sidecar.anchor()?.is_some() {
        let problem = "would tie the copy to a log: name another file, or remove that directory";
        return Err(Error::new(ErrorKind::Conflict, format!("{} {problem}", draft.sidecar.directory.display())));
    }
    match plan {
        None => draft.load_latest(&history, |from, directory| history.commits(from, None, directory))?,
        Some((snapshot, last)) => {
            history.load(&snapshot, &mut draft.file)?;
            draft.position = snapshot.position;
            draft.replay(history.commits(snapshot.position, Some(last), draft.sidecar.parent()))?;
        }
    }
    draft.seal(&history)?;
    draft.install()
}

/// The snapshot from which the records up to `last` lead on. `time` is what that record was chosen by.
fn plan(history: &History, catalog: &Catalog, last: Lsn, time: Option<SystemTime>) -> Result<(Snapshot, Lsn)> {
    let is_kept = match (last > 0).then(|| history.log.read(last)) {
        Some(Ok(_)) => true,
        Some(Err(error)) if error.kind() == ErrorKind::NotFound => {
            let problem = format!("it has not reached position {last}: check that, and the log's name");
            return Err(history.refuse(ErrorKind::NotFound, problem));
        }
        Some(Err(error)) if error.kind() != ErrorKind::Trimmed => return Err(error.into()),
        _ => false,
    };
    // A record that has been trimmed may be from after that time.
    let is_in_time = |snapshot: &&Snapshot| is_kept || time.is_none_or(|time| snapshot.time() <= time);
    let snapshot = catalog.snapshots.iter().rfind(|it| it.position.lsn <= last).filter(is_in_time);
    snapshot.map(|snapshot| (*snapshot, last)).ok_or_else(|| {
        let oldest = &catalog.snapshots[0];
        let (position, time) = (oldest.position.lsn, humantime::format_rfc3339_micros(oldest.time()));
        let problem = format!("it reaches back only to position {position}, at {time}: choose a later point");
        history.refuse(ErrorKind::Trimmed, problem)
    })
}
