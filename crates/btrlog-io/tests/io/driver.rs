//! One suite, run on both drivers.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use btrlog_io::{BLOCK_SIZE, Disk, DriverKind, Socket};

use crate::allocations::steady_state_allocates_nothing;
use crate::disk::read;
use crate::support::*;

macro_rules! on_both_drivers {
    ($($test:ident),* $(,)?) => {
        mod portable {
            $(#[test] fn $test() { super::$test(btrlog_io::DriverKind::Portable) })*
        }
        mod uring {
            $(#[test] #[ignore = "needs io_uring"] fn $test() { super::$test(btrlog_io::DriverKind::Uring) })*
        }
    };
}

on_both_drivers!(
    batches_are_split_and_echoed,
    both_families_reach_a_dual_stack_node,
    a_reply_leaves_from_the_address_that_was_asked,
    a_flood_arrives_whole_and_in_bounded_turns,
    polling_delivers_datagrams_and_results,
    wait_ends_on_a_wake_or_a_timeout,
    writes_land_among_datagrams,
    failed_writes_are_reported,
    there_is_no_write_buffer_without_a_disk,
    a_second_outstanding_write_panics,
    dropping_finishes_the_write_and_frees_the_disk,
    dropping_after_a_panic_in_the_handler_ends,
    steady_state_allocates_nothing,
);

fn batches_are_split_and_echoed(kind: DriverKind) {
    let (mut node, (client, from)) = (Node::open(kind, None), loopback());
    for sent in [payloads(crate::socket::mixed_lengths()), payloads([65_507]), payloads([0])] {
        assert_eq!(send_all(&client, node.address, &sent).dropped, 0);
        assert_eq!(node.receive(sent.len()), sent);
        let replies: Vec<_> = sent.iter().map(|payload| (from, payload.len())).collect();
        assert_eq!(node.driver.send(&sent.concat(), &replies).dropped, 0);
        assert_eq!(receive(&client, sent.len()).1, sent);
    }
    assert!(node.senders.iter().all(|sender| *sender == from));
}

fn both_families_reach_a_dual_stack_node(kind: DriverKind) {
    let (mut node, client) = (Node::open_at(kind, "[::]:0", None), Socket::client().unwrap());
    for ip in [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()] {
        let sent = payloads([80, 80, 3]);
        send_all(&client, SocketAddr::new(ip, node.address.port()), &sent);
        assert_eq!(node.receive(3), sent);
        let from = SocketAddr::new(ip, client.local_address().unwrap().port());
        assert_eq!(std::mem::take(&mut node.senders), [from; 3]);
    }
}

fn a_reply_leaves_from_the_address_that_was_asked(kind: DriverKind) {
    for wildcard in ["0.0.0.0:0", "[::]:0"] {
        let (mut node, clients) = (Node::open_at(kind, wildcard, None), [loopback(), loopback()]);
        for (hosts, sent) in [([2, 3], payloads([80, 80, 3])), ([4, 1], payloads([9]))] {
            let asked = hosts.map(|host| SocketAddr::from(([127, 0, 0, host], node.address.port())));
            clients.iter().zip(asked).for_each(|((client, _), to)| _ = send_all(client, to, &sent));
            node.receive(2 * sent.len());
            for ((client, address), asked) in clients.iter().zip(asked) {
                let replies: Vec<_> = sent.iter().map(|payload| (*address, payload.len())).collect();
                assert_eq!(node.driver.send(&sent.concat(), &replies).dropped, 0);
                assert_eq!(receive(client, sent.len()), (vec![asked; sent.len()], sent.clone()));
            }
        }
    }
}

fn a_flood_arrives_whole_and_in_bounded_turns(kind: DriverKind) {
    let (mut node, (client, _)) = (Node::open(kind, None), loopback());
    // Separate sends never batch. 300 is more than a driver's 256 buffers, and fits a default socket buffer.
    let sent = payloads((0..300).map(|index| 1 + index / 2));
    // Enough rounds for the buffer ring's 16-bit tail to wrap.
    for _ in 0..220 {
        for payload in &sent {
            assert_eq!(client.send(payload, &[(node.address, payload.len())]).dropped, 0);
        }
        node.wait(Some(PATIENCE));
        assert!(node.payloads.len() <= 256);
        assert_eq!(node.receive(sent.len()), sent);
    }
}

fn polling_delivers_datagrams_and_results(kind: DriverKind) {
    let (_directory, path) = scratch_path();
    let (mut node, (client, _)) = (Node::open(kind, Some(Disk::open(&path).unwrap())), loopback());
    node.wait(Some(Duration::ZERO));
    client.send(b"x", &[(node.address, 1)]);
    node.driver.start_write(0, BLOCK_SIZE);
    node.wait_until(Duration::ZERO, |node| !node.payloads.is_empty() && !node.written.is_empty());
    assert_eq!(node.payloads, [b"x"]);
    assert!(matches!(node.written[..], [Ok(())]));
}

fn wait_ends_on_a_wake_or_a_timeout(kind: DriverKind) {
    let mut node = Node::open(kind, None);
    crate::waker::check_sleeping(&node.waker.clone(), |timeout| node.wait(timeout));
    assert!(node.payloads.is_empty() && node.written.is_empty());
}

fn writes_land_among_datagrams(kind: DriverKind) {
    let (_directory, path) = scratch_path();
    let (mut node, (client, _)) = (Node::open(kind, Some(Disk::open(&path).unwrap())), loopback());
    assert_eq!(node.driver.write_buffer().unwrap().len(), WRITE_SIZE_MAX);
    let mut expected = Vec::new();
    for (length, fill) in [(BLOCK_SIZE, 1), (WRITE_SIZE_MAX, 2), (0, 3), (3 * BLOCK_SIZE, 4)] {
        client.send(&[fill], &[(node.address, 1)]);
        node.write(expected.len() as u64, length, fill).unwrap();
        expected.resize(expected.len() + length, fill);
    }
    assert_eq!(node.receive(4), [[1], [2], [3], [4]]);
    drop(node);
    assert!(std::fs::read(&path).unwrap() == expected);
}

fn failed_writes_are_reported(kind: DriverKind) {
    let (_directory, path) = scratch_path();
    let mut node = Node::open(kind, Some(Disk::open(&path).unwrap()));
    let past_any_file = (1 << 63) - BLOCK;
    assert!(node.write(past_any_file, 2 * BLOCK_SIZE, 1).unwrap_err().raw_os_error().is_some());
    // To io_uring, an offset of all ones would mean the file position.
    for (offset, length) in [(512, BLOCK_SIZE), (u64::MAX, BLOCK_SIZE), (0, 512), (0, WRITE_SIZE_MAX + BLOCK_SIZE)] {
        assert_eq!(node.write(offset, length, 1).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    assert_eq!(std::fs::metadata(&path).unwrap().len(), 0);
    node.write(0, BLOCK_SIZE, 1).unwrap();
}

fn there_is_no_write_buffer_without_a_disk(kind: DriverKind) {
    assert!(Node::open(kind, None).driver.write_buffer().is_none());
}

fn a_second_outstanding_write_panics(kind: DriverKind) {
    let (_directory, path) = scratch_path();
    let mut node = Node::open(kind, Some(Disk::open(&path).unwrap()));
    node.driver.start_write(0, BLOCK_SIZE);
    assert!(catch_unwind(AssertUnwindSafe(|| node.driver.start_write(BLOCK, BLOCK_SIZE))).is_err());
}

fn dropping_finishes_the_write_and_frees_the_disk(kind: DriverKind) {
    let ((_directory, path), (client, _)) = (scratch_path(), loopback());
    for round in 1..=12 {
        let mut node = Node::open(kind, Some(Disk::open(&path).unwrap()));
        assert_eq!(Disk::open(&path).unwrap_err().kind(), ErrorKind::ResourceBusy);
        node.driver.write_buffer().unwrap().fill(round);
        node.driver.start_write(0, WRITE_SIZE_MAX);
        if round % 2 == 0 {
            node.wait(Some(Duration::ZERO));
        }
        send_all(&client, node.address, &payloads(1..100));
        drop(node);
        assert!(read(&Disk::open(&path).unwrap(), 0, WRITE_SIZE_MAX) == vec![round; WRITE_SIZE_MAX]);
    }
}

fn dropping_after_a_panic_in_the_handler_ends(kind: DriverKind) {
    let ((_directory, path), (client, _)) = (scratch_path(), loopback());
    let mut node = Node::open(kind, Some(Disk::open(&path).unwrap()));
    send_all(&client, node.address, &payloads([1, 2, 3]));
    let outcome = catch_unwind(AssertUnwindSafe(move || {
        (0..3).try_for_each(|_| node.driver.wait(Some(PATIENCE), &mut |_| panic!("in the handler")))
    }));
    assert!(outcome.is_err());
    Disk::open(&path).unwrap();
}

#[test]
fn portable_delivers_a_result_without_a_system_call() {
    on_own_thread(|| {
        let (_directory, path) = scratch_path();
        let mut node = Node::open(DriverKind::Portable, Some(Disk::open(&path).unwrap()));
        loopback().0.send(b"x", &[(node.address, 1)]);
        node.driver.start_write(0, BLOCK_SIZE);
        block_calls(&[libc::SYS_ppoll, libc::SYS_recvmmsg, libc::SYS_pwrite64], libc::EPERM);
        node.wait(None);
        assert!(matches!(node.written[..], [Ok(())]) && node.payloads.is_empty());
    });
}

#[test]
#[ignore = "needs io_uring"]
fn uring_receives_again_after_its_buffers_ran_out() {
    let mut node = Node::open(DriverKind::Uring, None);
    let (client, _) = loopback();
    // A panic keeps the buffer from going back, which empties the ring whatever the kernel's batch size.
    // One of the 64 is left.
    for _ in 0..63 {
        client.send(b"x", &[(node.address, 1)]);
        let mut wait = || node.driver.wait(Some(PATIENCE), &mut |_| std::panic::resume_unwind(Box::new(())));
        assert!((0..3).any(|_| catch_unwind(AssertUnwindSafe(&mut wait)).is_err()));
    }
    let sent = payloads(1..50);
    send_all(&client, node.address, &sent);
    node.wait(Some(PATIENCE));
    assert_eq!(node.payloads.len(), 1);
    assert_eq!(node.receive(sent.len()), sent);
}

#[test]
#[ignore = "needs io_uring"]
fn uring_submits_again_what_the_kernel_had_no_room_for() {
    for errno in [libc::EAGAIN, libc::EBUSY] {
        on_own_thread(|| {
            let (_directory, path) = scratch_path();
            let mut node = Node::open(DriverKind::Uring, Some(Disk::open(&path).unwrap()));
            block_waits_for_uring(errno);
            loopback().0.send(b"x", &[(node.address, 1)]);
            node.driver.write_buffer().unwrap().fill(7);
            node.driver.start_write(0, BLOCK_SIZE);
            (0..20).for_each(|_| node.wait(Some(PATIENCE)));
            assert!(node.payloads.is_empty() && node.written.is_empty());

            node.wait_until(Duration::ZERO, |node| !node.payloads.is_empty() && !node.written.is_empty());
            assert!(matches!(node.written[..], [Ok(())]));
            assert!(std::fs::read(&path).unwrap() == [7; BLOCK_SIZE]);
            // It has to end, though its cancellations are never taken.
            drop(node);
        });
    }
}
