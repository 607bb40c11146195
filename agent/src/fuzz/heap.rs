//! Ends a fuzzer whose parser asks for too much memory, even if it never touches it.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

static IN_USE: AtomicUsize = AtomicUsize::new(0);
static MAX_COUNT: AtomicUsize = AtomicUsize::new(usize::MAX);

struct Limited;

#[cfg_attr(fuzzing, global_allocator)]
#[cfg_attr(not(fuzzing), expect(dead_code))]
static ALLOCATOR: Limited = Limited;

pub fn limit(bytes: usize) {
    MAX_COUNT.store(bytes, Relaxed);
}

// SAFETY: the system's allocator does the work, and null is a valid refusal.
unsafe impl GlobalAlloc for Limited {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if IN_USE.fetch_add(layout.size(), Relaxed) + layout.size() > MAX_COUNT.load(Relaxed) {
            // The report needs memory too.
            limit(usize::MAX);
            return std::ptr::null_mut();
        }
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        IN_USE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: it came from `alloc`, and so from the system.
        unsafe { System.dealloc(pointer, layout) }
    }
}
