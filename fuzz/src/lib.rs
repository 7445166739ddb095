//! What the fuzz targets share. The harnesses live with the tests of `btrlog-proto`, which run them too.

#[path = "../../crates/btrlog-proto/tests/formats/harness.rs"]
pub mod harness;
#[path = "../../crates/btrlog-proto/tests/formats/repair.rs"]
mod repair;
#[path = "../../crates/btrlog-proto/tests/formats/rig.rs"]
mod rig;
#[path = "../../crates/btrlog-proto/tests/formats/samples.rs"]
pub mod samples;

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Puts valid inputs into the target's default corpus, before libFuzzer reads it.
pub fn seed(target: &str, inputs: Vec<Vec<u8>>) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    fs::create_dir_all(&corpus).expect("the corpus can be created");
    for (index, input) in inputs.iter().enumerate() {
        fs::write(corpus.join(format!("sample-{index}")), input).expect("the corpus can be written");
    }
}

/// Room for the largest record in a buffer that doubles.
pub static ALLOCATION_SIZE_MAX: AtomicUsize = AtomicUsize::new(32 << 20);

/// Fails large allocations, which aborts. libFuzzer's own limit on them needs a sanitizer.
struct Limited;

// SAFETY: each call either goes to the system's allocator unchanged, or reports failure with a null pointer.
unsafe impl GlobalAlloc for Limited {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that `System` needs.
        if layout.size() > ALLOCATION_SIZE_MAX.load(Relaxed) {
            std::ptr::null_mut()
        } else {
            unsafe { System.alloc(layout) }
        }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the pointer came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Limited = Limited;
