//! Watches and interrupts requests at their syncs, which lie between all the steps that other processes can see.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use rustix::io::Errno;

use super::{Directory, explain};
use crate::{FailureKind, Outcome, Request, Response, Version};

type Hook = Box<dyn FnMut(&File, bool) -> io::Result<()>>;

thread_local!(static HOOK: RefCell<Option<Hook>> = const { RefCell::new(None) });

/// Called before and after each sync. Requests that the hook makes are not watched.
pub(super) fn step(file: &File, synced: bool) -> io::Result<()> {
    let Some(mut hook) = HOOK.take() else { return Ok(()) };
    let result = hook(file, synced);
    HOOK.set(Some(hook));
    result
}

/// Holds `request` at a step while `meanwhile` runs. `None` if the request has fewer steps.
fn paused(
    root: &Path,
    request: Request,
    step: usize,
    meanwhile: impl FnOnce(&Path) -> io::Result<()> + 'static,
) -> Option<Outcome> {
    let store = open(root);
    let root = root.to_owned();
    let meanwhile = Rc::new(RefCell::new(Some(meanwhile)));
    let (pending, mut steps) = (Rc::clone(&meanwhile), 0..);
    HOOK.set(Some(Box::new(move |_, _| match steps.next() == Some(step) {
        true => pending.take().unwrap()(&root),
        false => Ok(()),
    })));
    let outcome = store.perform(request);
    HOOK.take();
    meanwhile.take().is_none().then_some(outcome)
}

/// The inodes that `request` syncs, in order.
fn synced(store: &Directory, request: Request) -> Vec<u64> {
    let inodes = Rc::new(RefCell::new(Vec::new()));
    let record = Rc::clone(&inodes);
    HOOK.set(Some(Box::new(move |file, synced| {
        record.borrow_mut().extend(synced.then_some(file.metadata()?.ino()));
        Ok(())
    })));
    store.perform(request).unwrap();
    HOOK.take();
    inodes.take()
}

fn open(root: &Path) -> Directory {
    Directory::open(root).unwrap().0
}

fn swap(expected: Option<Version>, body: &'static str) -> Request {
    Request::Swap { key: "a/m".into(), expected, body: body.into() }
}

fn create(key: &str) -> Request {
    Request::Create { key: key.into(), body: vec!["x".into()] }
}

fn load(root: &Path) -> Option<(Bytes, Version)> {
    match open(root).perform(Request::Load { key: "a/m".into() }).unwrap() {
        Response::Document { body, version } => Some((body, version)),
        Response::Missing => None,
        other => panic!("{other:?}"),
    }
}

fn advance(root: &Path, body: &'static str) -> Version {
    match open(root).perform(swap(load(root).map(|(_, version)| version), body)).unwrap() {
        Response::Swapped(version) => version,
        other => panic!("{other:?}"),
    }
}

fn count(path: &Path) -> usize {
    fs::read_dir(path).unwrap().count()
}

#[test]
fn a_swapper_paused_at_any_step_blocks_nobody_and_wins_only_if_it_was_seen() {
    for (creating, rivals) in [(true, 1), (true, 4), (false, 1), (false, 4)] {
        let mut verdicts = Vec::new();
        for step in 0.. {
            let temp = tempfile::tempdir().unwrap();
            let root = temp.path();
            let expected = (!creating).then(|| advance(root, "old"));
            let seen = Rc::new(RefCell::new(false));
            let note = Rc::clone(&seen);
            let Some(outcome) = paused(root, swap(expected, "sleeper"), step, move |root| {
                note.replace(load(root).is_some_and(|(body, _)| body == "sleeper"));
                (0..rivals).for_each(|_| drop(advance(root, "rival")));
                Ok(())
            }) else {
                break;
            };
            let won = outcome.unwrap() != Response::Conflict;
            assert_eq!(won, seen.take(), "step {step}");
            assert_eq!(load(root).unwrap().0, "rival");
            assert_eq!((count(&root.join("a/.m.doc")), count(&root.join(".tmp"))), (2, 0));
            verdicts.push(won);
        }
        assert!(verdicts.is_sorted() && verdicts.contains(&true) && verdicts.contains(&false), "{verdicts:?}");
    }
}

#[test]
fn a_full_disk_at_any_step_leaves_a_whole_version() {
    for step in 0..6 {
        let temp = tempfile::tempdir().unwrap();
        let request = swap(Some(advance(temp.path(), "old")), "new");
        let outcome = paused(temp.path(), request, step, |_| Err(Errno::NOSPC.into())).unwrap();
        // Before the rename it starts over with room from the reserve. After it, a failed sync must be reported.
        assert_eq!(outcome.err().map(|failure| failure.kind), (step >= 4).then_some(FailureKind::Transient));
        assert_eq!(load(temp.path()).unwrap().0, "new");
        advance(temp.path(), "next");
        assert_eq!(count(&temp.path().join("a/.m.doc")), 2);
    }
}

#[test]
fn a_create_survives_losing_its_folder_at_any_step() {
    for step in 0..8 {
        let temp = tempfile::tempdir().unwrap();
        let outcome = paused(temp.path(), create("a/b/mine"), step, |root| {
            open(root).perform(create("a/b/other")).unwrap();
            open(root).perform(Request::Delete { key: "a/b/other".into() }).unwrap();
            Ok(())
        });
        assert_eq!(outcome, Some(Ok(Response::Created)), "step {step}");
        assert_eq!(fs::read(temp.path().join("a/b/mine")).unwrap(), b"x");
    }
}

#[test]
fn abandoned_drafts_are_swept_and_a_late_owner_publishes_nothing() {
    let document_steps = (0..6).map(|step| (swap(None, "late"), step));
    for (request, step) in document_steps.chain([(create("a/late"), 1)]) {
        let temp = tempfile::tempdir().unwrap();
        let outcome = paused(temp.path(), request, step, |root| {
            let scratch = root.join(".tmp");
            open(root).perform(create("first")).unwrap();
            assert_eq!(count(&scratch), 1, "a fresh draft stays");
            fs::write(scratch.join("not ours"), "")?;
            for entry in fs::read_dir(&scratch)? {
                File::open(entry?.path())?.set_modified(SystemTime::now() - Duration::from_secs(7200))?;
            }
            open(root).perform(create("second")).unwrap();
            assert!(count(&scratch) == 1 && scratch.join("not ours").exists());
            Ok(())
        });
        assert_eq!(outcome.unwrap().unwrap_err().kind, FailureKind::Transient);
        assert!(load(temp.path()).is_none() && !temp.path().join("a/late").exists());
    }
}

#[test]
fn writes_sync_what_they_depend_on_and_no_more() {
    let temp = tempfile::tempdir().unwrap();
    let (root, store) = (temp.path(), open(temp.path()));
    let inodes =
        |paths: &[&str]| paths.iter().map(|path| root.join(path).metadata().unwrap().ino()).collect::<Vec<_>>();
    // As if another process had made it and not yet synced.
    fs::create_dir(root.join("a")).unwrap();
    assert_eq!(synced(&store, create("a/b/1")), inodes(&["a/b/1", "", "a", "a/b"]));
    assert_eq!(synced(&store, create("a/b/2")), inodes(&["a/b/2", "a/b"]));

    let file = |kind: &str| format!("a/.m.doc/{kind}-{}", load(root).unwrap().1.0);
    assert_eq!(synced(&store, swap(None, "1")), inodes(&[&file("body"), &file("head"), "a/.m.doc", "a"]));
    let second = swap(Some(load(root).unwrap().1), "2");
    assert_eq!(synced(&store, second), inodes(&[&file("body"), "a/.m.doc", "a/.m.doc"]));
}

#[test]
fn reads_sync_what_they_show() {
    let temp = tempfile::tempdir().unwrap();
    let (root, store) = (temp.path(), open(temp.path()));
    let inode = |path: &str| [root.join(path).metadata().unwrap().ino()];
    open(root).perform(create("a/b/1")).unwrap();
    assert_eq!(synced(&store, Request::get("a/b/1".into())), inode("a/b"));
    assert_eq!(synced(&store, create("a/b/1")), inode("a/b"));
    assert_eq!(synced(&store, Request::List { prefix: "a/".into(), after: None, limit: 1 }), inode("a/b"));
    assert_eq!(synced(&store, Request::Folders { prefix: "a/".into() }), inode("a"));

    let load = || synced(&store, Request::Load { key: "a/m".into() });
    advance(root, "1");
    assert_eq!(load(), inode("a"));
    advance(root, "2");
    assert_eq!(load(), inode("a/.m.doc"));
    assert!(load().is_empty());
}

#[test]
fn errors_say_whether_to_try_again() {
    use FailureKind::{Broken, Denied, Transient};
    for (errno, kind) in
        [(Errno::DQUOT, Transient), (Errno::MFILE, Transient), (Errno::ACCESS, Denied), (Errno::IO, Broken)]
    {
        assert_eq!(explain(errno.into()).kind, kind);
    }
}
