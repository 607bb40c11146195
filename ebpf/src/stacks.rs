//! Takes the stack of a goroutine, by its frame pointers. The kernel's own walk makes two checked
//! reads of each frame. This copies a stretch of the stack at once, of which only addresses leave.

use aya_ebpf::{EbpfContext, bindings::BPF_F_USER_STACK, helpers::generated::bpf_get_stack};
use bytemuck::{Pod, Zeroable};

use crate::{
    memory::{copy_user, fresh, kernel, user},
    processes::user_registers,
    settings::{is_recent, setting},
    steps::steps,
};

const WINDOW: usize = 8192;
/// The caller's frame pointer, and the return address.
const LINK: usize = 16;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Walk {
    // The state lives here, where the verifier does not track it.
    frame: u64,
    /// The bounds of the goroutine's stack. The first frames can be on the system's.
    low: u64,
    high: u64,
    /// Where the window is from, and how many places in it hold a whole link.
    start: u64,
    places: u64,
    window: [u8; WINDOW + LINK],
}

/// Fills `into` with `address` and the callers of `frame`, a read at a time. Returns the bytes.
#[inline(always)]
pub fn chain<const FRAMES: usize>(
    address: u64,
    mut frame: u64,
    into: &mut [[u8; 8]; FRAMES],
) -> u64 {
    let (mut length, mut returns_to) = (8, address);
    into[0] = returns_to.to_ne_bytes();
    for count in steps(FRAMES - 1).map(|callers| callers + 1) {
        if frame == 0 {
            break;
        }
        [frame, returns_to] = user(frame);
        into[count] = returns_to.to_ne_bytes();
        length += 8;
    }
    length
}

/// The instruction and the frame pointer at which the thread entered the kernel.
#[inline(always)]
pub fn innermost() -> [u64; 2] {
    let registers = user_registers();
    [setting!(registers.instruction), setting!(registers.frame_pointer)]
        .map(|offset| kernel(registers + offset))
}

impl Walk {
    /// For a probe on the system's stack. The goroutine's can lie below that, and arm64's kernel
    /// ends its walk at a frame that is lower than the last.
    #[inline(always)]
    pub fn take_across<const FRAMES: usize>(
        &mut self,
        g: u64,
        into: &mut [[u8; 8]; FRAMES],
    ) -> u64 {
        if is_recent() {
            return self.follow(g, into);
        }
        let [address, frame] = innermost();
        chain(address, frame, into)
    }

    /// Fills `into` with return addresses, and returns how many bytes that took.
    #[inline(always)]
    pub fn take<const FRAMES: usize>(
        &mut self,
        context: &impl EbpfContext,
        g: u64,
        into: &mut [[u8; 8]; FRAMES],
    ) -> u64 {
        // An older verifier would take too long over the loop.
        if !is_recent() {
            let (buffer, size) = (into.as_mut_ptr().cast(), size_of_val(into) as u32);
            // SAFETY: the helper writes no more than the array's size.
            let length =
                unsafe { bpf_get_stack(context.as_ptr(), buffer, size, BPF_F_USER_STACK.into()) };
            return length.max(0) as u64;
        }
        self.follow(g, into)
    }

    #[inline(never)]
    fn follow<const FRAMES: usize>(&mut self, g: u64, into: &mut [[u8; 8]; FRAMES]) -> u64 {
        let [address, frame] = innermost();
        (into[0], self.frame) = (address.to_ne_bytes(), frame);
        ([self.low, self.high], self.places) = (user(g), 0);
        self.start = 0;
        for count in steps(FRAMES - 1).map(|callers| callers + 1) {
            if fresh(&self.frame).wrapping_sub(fresh(&self.start)) >= fresh(&self.places) {
                self.move_window();
                if fresh(&self.places) == 0 {
                    return count as u64 * 8;
                }
            }
            let at = fresh(&self.frame).wrapping_sub(fresh(&self.start)) as usize % WINDOW;
            // SAFETY: the window has room for a link at any such place.
            let [caller, returns_to] =
                unsafe { self.window.as_ptr().add(at & !7).cast::<[u64; 2]>().read() };
            (self.frame, into[count]) = (caller, returns_to.to_ne_bytes());
        }
        FRAMES as u64 * 8
    }

    #[inline(never)]
    fn move_window(&mut self) {
        (self.start, self.places) = (self.frame, 0);
        if self.frame == 0 || !self.frame.is_multiple_of(8) {
            return;
        }
        let is_inside = self.low <= self.frame && self.frame + LINK as u64 <= self.high;
        if is_inside {
            self.places = (self.high - self.frame - LINK as u64 + 1).min(WINDOW as u64);
            let last = (fresh(&self.places) as usize).wrapping_sub(1) % WINDOW;
            if copy_user(&mut self.window[..last + LINK], self.start) {
                return;
            }
        }
        // A page that the goroutine has not touched yet fails the whole copy.
        self.places = copy_user(&mut self.window[..LINK], self.start).into();
    }
}
