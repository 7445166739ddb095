//! Backups, restores and prunes of made-up files, with no server.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use btrlog::blocking::Client;
use btrlog::{Document, ErrorKind, Nonce};
use btrlog_proto::Rng;
use tempfile::TempDir;

use super::attempt::{Attempt, Stored};
use super::base::Base;
use crate::archive::{Archive, Backup, CHUNK_SIZE, Catalog, Lease};
use crate::prune::forget;
use crate::restore::unpack::unpack_into;
use crate::server::BackupPart;
use crate::{Position, Result, Retention, Time, prune, verify};

const SEGMENT_SIZE: u64 = 1 << 20;
const HOUR: Duration = Duration::from_secs(3600);

type Data = BTreeMap<String, Vec<u8>>;

fn open(home: &Path) -> Client {
    Client::connect(home.join("store").to_str().unwrap()).unwrap()
}

/// A log with one timeline, and no backup.
fn archive() -> (TempDir, Archive) {
    // Syncs would take most of the time, and nothing here loses power.
    let home = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
    let archive = Archive::new(open(home.path()).create("db", Default::default()).unwrap()).unwrap();
    let mut catalog = Catalog::decode("catalog", include_bytes!("../archive/catalog-1.golden")).unwrap();
    catalog.timelines.truncate(1);
    (catalog.timelines[0].end, catalog.timelines[0].first_lsn) = (None, 1);
    archive.create_catalog(&Catalog { backups: Vec::new(), reservation: None, kept_from: None, ..catalog }).unwrap();
    (home, archive)
}

fn noise(rng: &mut Rng, size: usize) -> Vec<u8> {
    std::iter::repeat_with(|| rng.word().to_le_bytes()).flatten().take(size).collect()
}

fn files(rng: &mut Rng, count: usize, size: usize) -> Data {
    (0..count).map(|number| (format!("{number:090}"), noise(rng, size))).collect()
}

/// What a server would send, with the files in an order that depends on `start`.
fn parts(data: &Data, timeline: u32, start: Position) -> impl FnMut() -> Result<BackupPart> + use<> {
    let mut entries: Vec<_> = data.iter().map(|(name, bytes)| (&**name, &**bytes)).collect();
    entries.rotate_left((start.0 / SEGMENT_SIZE) as usize % data.len());
    let mut tar = tar::Builder::new(Vec::new());
    for (name, bytes) in entries.into_iter().chain([("global/pg_control", &b"control"[..])]) {
        let mut header = tar::Header::new_ustar();
        header.set_size(bytes.len() as u64);
        tar.append_data(&mut header, name, bytes).unwrap();
    }
    let mut parts = vec![BackupPart::Tar(None)];
    parts.extend(tar.into_inner().unwrap().chunks(30_001).map(|bytes| BackupPart::Bytes(bytes.to_vec().into())));
    parts.extend([BackupPart::Manifest, BackupPart::Bytes("{}".into()), BackupPart::End(timeline, start + 100)]);
    let mut parts = parts.into_iter();
    move || Ok(parts.next().unwrap())
}

fn start_in(segment: u64) -> Position {
    Position(segment * SEGMENT_SIZE + 0x200)
}

fn store(attempt: &Attempt<'_>, data: &Data, timeline: u32, start: Position) -> Stored {
    attempt.start_at(timeline, start).unwrap();
    attempt.store(attempt.load_base(&|_| ()).unwrap(), start, parts(data, timeline, start), &|_| ()).unwrap()
}

fn back_up(archive: &Archive, data: &Data, segment: u64) -> Backup {
    let attempt = Attempt::begin(archive, false, false).unwrap();
    let stored = store(&attempt, data, archive.catalog().unwrap().current().id, start_in(segment));
    attempt.publish(stored).unwrap()
}

fn restore(archive: &Archive, backup: &Backup) -> Result<Data> {
    let root = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
    assert_eq!(unpack_into(archive, backup.content.as_ref().unwrap(), &[root.path()], &|_| ())?, b"control");
    let read = |entry: fs::DirEntry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap());
    let mut data: Data = fs::read_dir(&root).unwrap().map(|entry| read(entry.unwrap())).collect();
    assert_eq!(data.remove("backup_manifest").unwrap(), b"{}");
    Ok(data)
}

/// The store's files below `folder`, in order.
fn objects(home: &TempDir, archive: &Archive, folder: &str) -> Vec<PathBuf> {
    let attachments = archive.log.attachments("pg");
    let names = attachments.list(folder, None, 1000).unwrap();
    names.iter().map(|name| home.path().join("store").join(attachments.key(name))).collect()
}

fn packs(home: &TempDir, archive: &Archive) -> Vec<PathBuf> {
    objects(home, archive, "chunks/").into_iter().filter(|path| path.to_str().unwrap().contains("/pack-")).collect()
}

#[test]
fn only_changed_chunks_are_uploaded_however_long_the_lists_are() {
    let ((home, archive), rng) = (archive(), &mut Rng::from_seed(1));
    let mut data = files(rng, 7000, 10);
    let sizes = [("empty", 0), ("even", 2 * CHUNK_SIZE), ("shrinks", 2 * CHUNK_SIZE), ("large", 36 * CHUNK_SIZE + 1)];
    data.extend(sizes.map(|(name, size)| (name.into(), noise(rng, size))));
    let first = back_up(&archive, &data, 1);
    assert_eq!((first.content.as_ref().unwrap().file_parts, packs(&home, &archive).len()), (2, 2));
    assert!(restore(&archive, &first).unwrap() == data);

    data.get_mut("large").unwrap()[7 * CHUNK_SIZE] ^= 1;
    data.get_mut("shrinks").unwrap().truncate(CHUNK_SIZE + 1000);
    data.get_mut("even").unwrap().extend(noise(rng, 1000));
    data.pop_first();
    let second = back_up(&archive, &data, 3333);
    let added = packs(&home, &archive)[2].metadata().unwrap().len() as usize;
    assert!((CHUNK_SIZE + 2000..CHUNK_SIZE + 2100).contains(&added), "{added}");
    assert_eq!(prune(&archive, Retention::default(), &|_| ()).unwrap().removed, 1);
    assert!(restore(&archive, &second).unwrap() == data);
}

#[test]
fn a_pack_that_is_mostly_dead_goes() {
    let ((home, archive), rng) = (archive(), &mut Rng::from_seed(2));
    let mut data = files(rng, 10, 1000);
    back_up(&archive, &data, 1);
    let first = packs(&home, &archive).remove(0);
    data.extend(files(rng, 6, 1000));
    for (segment, stays) in [(2, true), (3, false)] {
        let backup = back_up(&archive, &data, segment);
        prune(&archive, Retention::default(), &|_| ()).unwrap();
        assert!(first.exists() == stays && restore(&archive, &backup).unwrap() == data);
    }
}

#[test]
fn no_backup_relies_on_what_is_missing_or_known_to_be_damaged() {
    let ((home, archive), rng) = (archive(), &mut Rng::from_seed(3));
    let data = files(rng, 10, 1000);
    let mut last = back_up(&archive, &data, 1);
    let damage = |path: &Path| fs::write(path, vec![0; path.metadata().unwrap().len() as usize]).unwrap();
    let cut = |path: &Path| fs::write(path, "x").unwrap();
    let remove = |path: &Path| fs::remove_file(path).unwrap();
    let raise_version = |path: &Path| fs::write(path, b"btrpgobj\x42\0\0\0").unwrap();
    let faults: [&dyn Fn(&Path); 4] = [&damage, &cut, &remove, &raise_version];
    for (fault, kind) in faults.into_iter().flat_map(|fault| ["/pack-", "/files-", "/needs-"].map(|it| (fault, it))) {
        let running = Attempt::begin(&archive, false, false).unwrap();
        let stored = store(&running, &data, 2, last.start + SEGMENT_SIZE);
        fault(objects(&home, &archive, "chunks/").iter().find(|it| it.to_str().unwrap().contains(kind)).unwrap());
        let found = archive.check_presence(&last).and_then(|()| restore(&archive, &last));
        assert_eq!(found.unwrap_err().kind, ErrorKind::Corrupt);
        // A backup that has read its base needs only the packs, and a prune must not take them for unused.
        prune(&archive, Retention::default(), &|_| ()).unwrap();
        match running.check_presence(&stored).and_then(|()| running.publish(stored)) {
            Ok(backup) => assert!(kind != "/pack-" && restore(&archive, &backup).unwrap() == data),
            Err(error) => assert!(kind == "/pack-" && error.message.contains("try again"), "{error}"),
        }
        prune(&archive, Retention::default(), &|_| ()).unwrap();
        last = back_up(&archive, &data, last.start.0 / SEGMENT_SIZE + 2);
        prune(&archive, Retention::default(), &|_| ()).unwrap();
        if kind != "/pack-" {
            fault(objects(&home, &archive, "chunks/").iter().find(|it| it.to_str().unwrap().contains(kind)).unwrap());
            last = back_up(&archive, &data, last.start.0 / SEGMENT_SIZE + 1);
            prune(&archive, Retention::default(), &|_| ()).unwrap();
        }
        assert!(restore(&archive, &last).unwrap() == data && objects(&home, &archive, "chunks/").len() == 3);
    }
}

#[test]
fn a_check_goes_on_after_a_fault_so_that_the_next_backup_is_sound() {
    let damage = |path: &Path| fs::write(path, "x").unwrap();
    // The file is listed, and cannot be read.
    let block = |path: &Path| fs::remove_file(path).and_then(|()| std::os::unix::fs::symlink(path, path)).unwrap();
    for fault in [&damage as &dyn Fn(&Path), &block] {
        let (home, archive) = archive();
        let data = files(&mut Rng::from_seed(5), 3, 3 << 20);
        back_up(&archive, &data, 1);
        let [first, second] = &packs(&home, &archive)[..] else { panic!("not two packs") };
        fs::remove_file(first).unwrap();
        fault(second);
        assert!(verify(&archive.log).unwrap().unwrap().problems[0].contains("pack-00000000 is missing"));
        assert!(archive.catalog().unwrap().trusted_from > 0);
        assert!(restore(&archive, &back_up(&archive, &data, 2)).unwrap() == data);
    }
}

#[test]
fn a_full_backup_is_the_next_base_though_another_has_overlapped_it() {
    let ((_home, archive), data) = (archive(), files(&mut Rng::from_seed(6), 3, 1000));
    back_up(&archive, &data, 1);
    let attempt = Attempt::begin(&archive, true, false).unwrap();
    let stored = store(&attempt, &data, 2, start_in(2));
    back_up(&archive, &data, 3);
    let full = attempt.publish(stored).unwrap();
    assert_eq!(back_up(&archive, &data, 4).content.unwrap().base, Some(full.id));
}

#[test]
fn a_backup_of_the_release_is_checked_and_pruned_beside_new_ones() {
    let home = tempfile::tempdir().unwrap();
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/../../compatibility/fixtures/0.1.0/postgres.tar.gz");
    assert!(std::process::Command::new("tar").args(["xzf", fixture]).current_dir(&home).status().unwrap().success());
    let archive = Archive::new(open(home.path()).log("main").unwrap()).unwrap();
    let data = files(&mut Rng::from_seed(4), 3, 1000);
    let new = back_up(&archive, &data, 9);
    let check = |backups| {
        let verified = verify(&archive.log).unwrap().unwrap();
        assert_eq!((verified.backups, verified.problems), (backups, Vec::new()));
    };
    prune(&archive, Retention { count: 2.try_into().ok(), ..Default::default() }, &|_| ()).unwrap();
    check(2);
    assert_eq!(prune(&archive, Retention::default(), &|_| ()).unwrap().removed, 1);
    check(1);
    assert!(objects(&home, &archive, "backup/").is_empty() && restore(&archive, &new).unwrap() == data);
}

/// A process, before its next step.
enum Process<'a> {
    Loading(Attempt<'a>),
    Starting(Attempt<'a>, Base, Position),
    Storing(Attempt<'a>, Base, Position),
    Publishing(Attempt<'a>, Stored),
    Sweeping(Catalog),
    Restoring(Lease, Backup),
}

struct World<'a> {
    archive: &'a Archive,
    rng: Rng,
    data: Data,
    segment: u64,
    saved: Vec<(Nonce, Data)>,
    published: usize,
}

impl<'a> World<'a> {
    fn begin(&mut self) -> Option<Process<'a>> {
        let archive = self.archive;
        match self.rng.below(5) {
            0 | 1 => Some(Process::Loading(Attempt::begin(archive, self.rng.below(8) == 0, false).unwrap())),
            2 => {
                let backup = archive.catalog().unwrap().backups.first()?.clone();
                Some(Process::Restoring(archive.pin(|_, _| Ok((Some(backup.id), None))).unwrap().0, backup))
            }
            _ => {
                // Now and then its clock is so far ahead that all pins have expired.
                let now = Time::now() + if self.rng.below(6) == 0 { HOUR } else { Duration::ZERO };
                let retention =
                    Retention { count: (1 + self.rng.below(2) as usize).try_into().ok(), ..Default::default() };
                Some(Process::Sweeping(archive.update(|it| forget(archive, it, retention, now).map(drop)).unwrap()))
            }
        }
    }

    fn step(&mut self, process: Process<'a>) -> Result<Option<Process<'a>>> {
        Ok(match process {
            Process::Loading(attempt) => {
                self.segment += 1;
                let base = attempt.load_base(&|_| ())?;
                Some(Process::Starting(attempt, base, start_in(self.segment)))
            }
            Process::Starting(attempt, base, start) => {
                attempt.start_at(2, start)?;
                Some(Process::Storing(attempt, base, start))
            }
            Process::Storing(attempt, base, start) => {
                for bytes in self.data.values_mut() {
                    bytes[0] = bytes[0].wrapping_add((self.rng.below(5) == 0).into());
                }
                self.saved.push((attempt.lease.id, self.data.clone()));
                let stored = attempt.store(base, start, parts(&self.data, 2, start), &|_| ())?;
                Some(Process::Publishing(attempt, stored))
            }
            Process::Publishing(attempt, stored) => {
                attempt.publish(stored)?;
                self.published += 1;
                None
            }
            Process::Sweeping(catalog) => {
                self.archive.clean(&catalog)?;
                self.archive.sweep_chunks(&catalog, &|_| ()).map(|()| None)?
            }
            Process::Restoring(_lease, backup) => self.check(&backup).map(|()| None)?,
        })
    }

    fn check(&self, backup: &Backup) -> Result<()> {
        assert!(restore(self.archive, backup)? == self.saved.iter().find(|it| it.0 == backup.id).unwrap().1);
        self.archive.catalog()?.first_needed(backup.order()).map(drop).ok_or_else(|| crate::Error::invalid("no WAL"))
    }
}

impl Process<'_> {
    fn lease(&self) -> Option<&Lease> {
        match self {
            Process::Loading(it)
            | Process::Starting(it, ..)
            | Process::Storing(it, ..)
            | Process::Publishing(it, _) => Some(&it.lease),
            Process::Restoring(lease, _) => Some(lease),
            Process::Sweeping(_) => None,
        }
    }

    fn kill(self) {
        _ = match self {
            Process::Loading(it)
            | Process::Starting(it, ..)
            | Process::Storing(it, ..)
            | Process::Publishing(it, _) => it.lease.leave_for(HOUR / 2),
            Process::Restoring(lease, _) => lease.leave_for(HOUR / 2),
            Process::Sweeping(_) => Ok(()),
        }
    }
}

#[test]
fn no_interleaving_of_backups_prunes_and_crashes_loses_a_piece_or_leaks_one() {
    let first: u64 = std::env::var("BTRLOG_SEED").map_or(0, |seed| seed.parse().unwrap());
    for seed in first..first + 4 {
        println!("seed {seed}");
        let ((home, archive), mut rng) = (archive(), Rng::from_seed(seed));
        let data = files(&mut rng, 8, 100);
        let mut world = World { archive: &archive, rng, data, segment: 1, saved: Vec::new(), published: 0 };
        let mut running: Vec<Process<'_>> = Vec::new();
        for _ in 0..300 {
            let index = world.rng.below(4) as usize;
            if index >= running.len() {
                running.extend(world.begin());
            } else if world.rng.below(20) == 0 {
                running.swap_remove(index).kill();
            } else {
                let (process, pins) = (running.swap_remove(index), archive.catalog().unwrap().pins);
                let may_fail = process.lease().is_some_and(|lease| pins.iter().all(|pin| pin.id != lease.id));
                let is_check_due = matches!(process, Process::Sweeping(_) | Process::Publishing(..));
                match world.step(process) {
                    Ok(next) => running.extend(next),
                    Err(error) => assert!(may_fail, "{error}"),
                }
                for backup in archive.catalog().unwrap().backups.iter().filter(|_| is_check_due) {
                    world.check(backup).unwrap();
                }
            }
        }
        running.into_iter().for_each(Process::kill);
        let later = Time::now() + HOUR;
        let catalog = archive.update(|it| forget(&archive, it, Retention::default(), later).map(drop)).unwrap();
        archive.sweep_chunks(&catalog, &|_| ()).unwrap();
        let [last] = &catalog.backups[..] else { panic!("{catalog:?}") };
        world.check(last).unwrap();
        assert!(world.published > 5 && catalog.timelines[0].start == last.start.floor(SEGMENT_SIZE));
        let needed = archive.needs(last.content.as_ref().unwrap()).unwrap().len();
        assert_eq!(objects(&home, &archive, "chunks/").len(), needed + 2);
    }
}
