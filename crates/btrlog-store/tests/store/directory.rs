//! What is particular to the directory store.

use std::fs;
use std::path::Path;

use btrlog_store::FailureKind;

use crate::*;

fn names(path: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(path).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn every_spelling_opens_the_same_directory() {
    let home = tempfile::tempdir().unwrap();
    let home = home.path().canonicalize().unwrap().display().to_string();
    let up = "../".repeat(std::env::current_dir().unwrap().components().count());
    for url in ["~/new/my wal/".into(), format!("file://{home}/new/my%20wal"), format!("{up}{home}/new/./my wal")] {
        let store = Store::open_with(&url, [("HOME".into(), home.clone())]).unwrap();
        assert_eq!(store.url(), format!("{home}/new/my wal"));
    }
}

#[test]
fn objects_are_plain_files_and_nothing_else_stays() {
    let (root, store) = temporary();
    store.execute(create("a/b/c", "content")).unwrap();
    assert_eq!(fs::read(root.path().join("a/b/c")).unwrap(), b"content");
    store.execute(delete("a/b/c")).unwrap();
    swapped(&store, swap("c/d/m", None, "x"));
    store.purge("c/d/", PATIENCE).unwrap();
    assert_eq!(names(root.path()), [".reserve", ".tmp"]);
    assert!(names(&root.path().join(".tmp")).is_empty());
}

#[test]
fn a_load_during_swaps_never_misses_or_goes_back() {
    let (root, store) = temporary();
    let mut version = swapped(&store, swap("m", None, "0"));
    let writer = store.clone();
    let writer = std::thread::spawn(move || {
        for number in 1..=1000 {
            version = swapped(&writer, swap("m", Some(&version), number.to_string()));
        }
    });
    let mut last = 0;
    while !writer.is_finished() {
        let number: u32 = str::from_utf8(&loaded(&store, "m").0).unwrap().parse().unwrap();
        assert!(number >= last);
        last = number;
    }
    writer.join().unwrap();
    assert_eq!(names(&root.path().join(".m.doc")).len(), 2);
    assert!(listed(&store, list("m/", None, 9)).is_empty());
}

#[test]
fn creates_and_listings_survive_deletes_that_remove_their_folder() {
    let (_root, store) = temporary();
    std::thread::scope(|scope| {
        for key in ["a/b/c/1", "a/b/c/2", "a/b/3"] {
            let store = &store;
            scope.spawn(move || {
                for _ in 0..150 {
                    assert_eq!(store.execute(create(key, "x")), Ok(Response::Created));
                    assert!(listed(store, list("a/", None, 9)).contains(&key.into()));
                    assert_eq!(store.execute(delete(key)), Ok(Response::Deleted));
                }
            });
        }
    });
}

#[test]
fn damage_is_broken_and_never_missing() {
    let (root, store) = temporary();
    let assert_broken = |request| assert_eq!(store.execute(request).unwrap_err().kind, FailureKind::Broken);
    store.execute(create("a/file", "x")).unwrap();
    assert_eq!(Store::open(&format!("{}/a/file", store.url())).unwrap_err().kind, FailureKind::Broken);
    [create("a/file/x", "x"), create("a", "x"), load("a/file/m")].into_iter().for_each(assert_broken);

    let version = swapped(&store, swap("m", None, "x"));
    for file in ["body", "head"] {
        fs::remove_file(root.path().join(format!(".m.doc/{file}-{}", version.0))).unwrap();
        assert_broken(load("m"));
    }

    root.close().unwrap();
    [load("m"), get("a/file"), create("b", "x"), list("a/", None, 1)].into_iter().for_each(assert_broken);
}

#[test]
fn a_directory_that_takes_the_stores_place_is_not_the_store() {
    let parent = tempfile::tempdir().unwrap();
    let (path, aside) = (parent.path().join("store"), parent.path().join("aside"));
    let store = Store::open(path.to_str().unwrap()).unwrap();
    fs::rename(&path, &aside).unwrap();
    fs::create_dir(&path).unwrap();
    for request in [create("a", "x"), load("m"), list("a/", None, 1)] {
        assert_eq!(store.execute(request).unwrap_err().kind, FailureKind::Broken);
    }
    assert!(!path.join("a").exists());

    fs::remove_dir_all(&path).unwrap();
    fs::rename(&aside, &path).unwrap();
    store.execute(create("a", "x")).unwrap();
}
