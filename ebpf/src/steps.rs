//! Bounded loops that a recent verifier looks at once, where an older one walks every turn.
//! That takes most of the time to load the program.

/// Nothing writes it, but the verifier cannot know that.
static mut ZERO: usize = 0;

pub struct Steps {
    next: usize,
    end: usize,
}

/// Counts from 0 to before `end`.
#[inline(always)]
pub fn steps(end: usize) -> Steps {
    // SAFETY: it is a plain number that is only read.
    let unknown = unsafe { (&raw const ZERO).read_volatile() };
    Steps { next: if crate::settings::is_recent() { unknown } else { 0 }, end }
}

impl Iterator for Steps {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        if !may_go_on(&mut self.next) || self.next >= self.end {
            return None;
        }
        self.next += 1;
        Some(self.next - 1)
    }
}

/// The jump is never taken. Where the kernel has `may_goto`, the agent puts that in its place.
/// The counter passes through, so that the compiler keeps its bounds check as it is.
#[cfg(target_arch = "bpf")]
#[inline(always)]
fn may_go_on(counter: &mut usize) -> bool {
    let goes_on: u64;
    // SAFETY: it writes only its own output.
    unsafe {
        core::arch::asm!(
            "{goes_on} = 0 /* {counter} */",
            "if {goes_on} == {mark} goto +1",
            "{goes_on} = 1",
            goes_on = out(reg) goes_on,
            counter = inout(reg) *counter,
            mark = const borehole_common::settings::LOOP_MARK,
            options(nomem, nostack),
        );
    }
    goes_on != 0
}

#[cfg(not(target_arch = "bpf"))]
fn may_go_on(_: &mut usize) -> bool {
    true
}
