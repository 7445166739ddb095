//! Counts the allocations of a whole process that holds a client and three nodes. So it is a test binary of its own,
//! with one test.

use std::alloc::{GlobalAlloc, Layout, System};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use btrlog::{ClientOptions, LogOptions};

#[allow(dead_code, reason = "it is shared with the other tests")]
#[path = "client/cluster.rs"]
mod cluster;

use cluster::OneLog;

const SEGMENT_SIZE: usize = 2 << 20;
/// Several fit in a segment, and so between two uploads, which do allocate.
const STRETCH_SIZE: usize = SEGMENT_SIZE / 8;
const STRETCHES_MAX: usize = 400;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[allow(unsafe_code)]
// SAFETY: both methods pass their arguments on to the system allocator. The provided ones call `alloc`.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Repeats `round`, which appends `size` bytes to each of its logs, until a whole stretch allocates nothing. That
/// takes until the first segments are archived, and every buffer has reached its size.
fn settles(what: &str, size: usize, mut round: impl FnMut()) {
    let mut counts = Vec::with_capacity(STRETCHES_MAX);
    while counts.len() < STRETCHES_MAX && counts.last() != Some(&0) {
        let before = ALLOCATIONS.load(Relaxed);
        (0..STRETCH_SIZE / size).for_each(|_| round());
        counts.push(ALLOCATIONS.load(Relaxed) - before);
    }
    println!("{what}: {counts:?}");
    assert!(counts[0] > 0, "the counter is not counting");
    assert_eq!(counts.last(), Some(&0), "{what}");
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Has 16 futures waiting at once. They are on the stack, because boxes would be counted.
fn await_all<F: Future<Output = btrlog::Result<()>>>(waker: &Waker, future: impl Fn(usize) -> F) {
    macro_rules! pinned {
        ($($index:literal)*) => { [$((pin!(future($index)), false)),*] };
    }
    let mut futures = pinned!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    loop {
        for (future, is_done) in futures.iter_mut().filter(|(_, is_done)| !is_done) {
            *is_done = future.as_mut().poll(&mut Context::from_waker(waker)).map(Result::unwrap).is_ready();
        }
        if futures.iter().all(|(_, is_done)| *is_done) {
            return;
        }
        thread::park();
    }
}

#[test]
fn appends_allocate_nothing_in_the_steady_state() {
    let cluster = cluster::Cluster::start().unwrap();
    let options = ClientOptions::default().datagram_size_max(1472);
    let log_options = LogOptions::default().segment_size(SEGMENT_SIZE as u64);
    let client = cluster.client_with(options.clone());
    let open = |name: &str| client.create(name, log_options.clone()).unwrap().open().unwrap();

    for (size, in_flight) in [(128, 8), (3000, 1), (50_000, 1)] {
        let (writer, record) = (open(&format!("size {size}")), vec![7; size]);
        settles(&format!("{size} bytes"), size * in_flight, || {
            let last = (0..in_flight).fold(0, |_, _| writer.append(&record).unwrap());
            writer.sync_timeout(last, Duration::from_micros(50)).unwrap();
            writer.sync(last).unwrap();
        });
        writer.close().unwrap();
    }

    let client = pollster::block_on(btrlog::Client::connect_with(cluster.store(), options)).unwrap();
    let writers: [_; 16] = std::array::from_fn(|index| {
        let log = pollster::block_on(client.create(&format!("async {index}"), log_options.clone())).unwrap();
        pollster::block_on(log.open()).unwrap()
    });
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    settles("16 logs, async", 1000, || {
        let lsns = writers.each_ref().map(|writer| writer.try_append(&[7; 1000]).unwrap().unwrap());
        await_all(&waker, |index| writers[index].sync(lsns[index]));
    });
}
