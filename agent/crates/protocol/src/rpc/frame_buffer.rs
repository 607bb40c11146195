//! Gathers the start of a frame that has its length before it, and counts the rest.

use borehole_model::time::KernelTime;

use super::connection::Traffic;

#[derive(Default)]
pub struct FrameBuffer {
    pub is_in_step: bool,
    pub kept: Vec<u8>,
    /// How many of the frame's bytes have gone by, kept or not.
    pub taken: u64,
    pub start: KernelTime,
}

impl FrameBuffer {
    pub fn has_kept_all(&self) -> bool {
        self.taken == self.kept.len() as u64
    }

    /// Takes bytes until `end` of the frame have gone by. Nothing after a gap is kept.
    pub fn take_until(&mut self, end: u64, max_kept: usize, traffic: &mut Traffic) {
        if self.taken == 0 {
            self.start = traffic.time;
        }
        let piece = traffic.bytes.take(end - self.taken);
        if self.has_kept_all() {
            self.kept.extend(piece.seen.iter().take(max_kept - self.kept.len()));
        }
        self.taken += piece.len();
    }

    /// Hands over the frame, and goes on to the next.
    pub fn finish(&mut self) -> Self {
        std::mem::replace(self, Self { is_in_step: true, ..Self::default() })
    }
}
