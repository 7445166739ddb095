//! Choosing a driver.

use std::time::Duration;

use btrlog_io::{BLOCK_SIZE, Disk, DriverKind, Trial, UringObstacle};

use crate::support::*;

#[test]
#[ignore = "needs io_uring"]
fn auto_prefers_uring() {
    assert_eq!(Node::open(DriverKind::Auto, None).driver.kind(), DriverKind::Uring);
}

#[test]
fn a_blocked_uring_is_refused_and_auto_falls_back() {
    let blocks = [
        (libc::SYS_io_uring_setup, libc::EPERM),
        (libc::SYS_io_uring_setup, libc::ENOSYS),
        // How an old kernel answers flags that it doesn't know.
        (libc::SYS_io_uring_setup, libc::EINVAL),
        (libc::SYS_io_uring_register, libc::EPERM),
        (libc::SYS_io_uring_enter, libc::EPERM),
    ];
    for (call, errno) in blocks {
        on_own_thread(|| {
            block_calls(&[call], errno);
            assert_uring_is_refused();
            match UringObstacle::find().unwrap().0 {
                // The machine's own setting comes first.
                UringObstacle::Sysctl(_) => {}
                UringObstacle::Kernel => assert_eq!(errno, libc::EINVAL),
                obstacle => assert_eq!(obstacle, UringObstacle::Seccomp),
            }
            let (_directory, path) = scratch_path();
            let mut node = Node::open(DriverKind::Auto, Some(Disk::open(&path).unwrap()));
            assert_eq!(node.driver.kind(), DriverKind::Portable);
            loopback().0.send(b"x", &[(node.address, 1)]);
            assert_eq!(node.receive(1), [b"x"]);
            node.write(0, BLOCK_SIZE, 1).unwrap();
        });
    }
}

#[test]
fn kinds_have_names() {
    for (name, kind) in [("auto", DriverKind::Auto), ("uring", DriverKind::Uring), ("portable", DriverKind::Portable)] {
        assert_eq!((name.parse(), kind.to_string()), (Ok(kind), name.to_owned()));
    }
    assert!("epoll".parse::<DriverKind>().unwrap_err().contains("auto, uring or portable"));
}

#[test]
#[ignore = "needs io_uring"]
fn a_trial_writes_only_its_block() {
    let (_directory, path) = scratch_path();
    let disk = std::sync::Arc::new(Disk::open(&path).unwrap());
    disk.prewrite(0..3 * BLOCK).unwrap();

    let before = std::fs::read(&path).unwrap();
    Trial::run(Some((&disk, BLOCK))).unwrap();
    let after = std::fs::read(&path).unwrap();
    let changed = before.chunks(BLOCK as usize).zip(after.chunks(BLOCK as usize)).map(|(old, new)| old != new);
    assert!(changed.eq([false, true, false]));
}

#[test]
fn a_trial_fails_without_uring() {
    on_own_thread(|| {
        block_calls(&[libc::SYS_io_uring_setup], libc::EPERM);
        assert!(Trial::run(None).is_err());
    });
}

#[test]
fn uring_wins_a_near_tie() {
    let winner = |uring| Trial { uring: Duration::from_micros(uring), portable: Duration::from_micros(100) }.winner();
    assert_eq!([90, 110, 120].map(winner), [DriverKind::Uring, DriverKind::Uring, DriverKind::Portable]);
}
