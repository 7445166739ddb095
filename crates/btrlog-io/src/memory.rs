//! Hints about memory. They change how long it takes to reach, and never what it holds.

use rustix::mm::{Advice, madvise};

pub(crate) const HUGE_PAGE_SIZE: usize = 2 << 20;

/// Asks for huge pages wherever a whole one fits into `memory`, which should not have been touched yet. Random reads
/// of it then seldom wait for the page tables.
pub fn prefer_huge_pages<T>(memory: &[T]) {
    let range = memory.as_ptr_range();
    let start = range.start.map_addr(|start| start.next_multiple_of(HUGE_PAGE_SIZE));
    let size = range.end.addr().saturating_sub(start.addr()) / HUGE_PAGE_SIZE * HUGE_PAGE_SIZE;
    if size > 0 {
        // SAFETY: the range is within `memory`, and this advice leaves its contents alone. Failure is harmless.
        let _ = unsafe { madvise(start.cast_mut().cast(), size, Advice::LinuxHugepage) };
    }
}

/// Begins to bring the memory at `address` into the processor's cache, and does not wait for it. Any is harmless.
#[inline]
pub fn prefetch(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every such processor has the instruction, which never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(std::ptr::without_provenance(address));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
