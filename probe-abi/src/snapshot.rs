//! What the kernel's programs tell the stack sampler of one thread.

/// Of a running thread's stack. What lies further out is read from its memory afterwards.
pub const COPIED_BYTES: usize = 16 << 10;
/// It is copied in pieces, each of which fails as a whole.
pub const PIECE_BYTES: usize = 1024;

plain! {
    struct Snapshot[96] {
        time: u64,
        tid: u32,
        /// The kernel's `TASK_…` bits.
        state: u32,
        on_cpu: u32,
        cpu: u32,
        /// How often it has left a CPU.
        switches: u64,
        /// These four are stale while it has a CPU, unless it was interrupted.
        pc: u64,
        sp: u64,
        fp: u64,
        lr: u64,
        /// Negative outside a system call.
        syscall: i32,
        /// That call's first argument is zero.
        has_null_argument: u32,
        /// Where glibc keeps its id, which is inside its `pthread_t`.
        tid_address: u64,
        /// The return address that its innermost return probe has replaced, or 0.
        probed_return: u64,
        copied_bytes: u64,
    }

    struct Interrupted { thread: Snapshot, stack: [u8; COPIED_BYTES] }
}

impl Snapshot {
    /// Where the copy of its stack begins. No piece may span two pages: the outer one may be
    /// unmapped, as by NUMA balancing, while the thread is busy in the inner one.
    #[inline(always)]
    pub fn copied_from(&self) -> u64 {
        self.sp & !(PIECE_BYTES as u64 - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Plain;

    #[test]
    fn the_piece_with_the_innermost_frame_lies_in_one_page() {
        for sp in (1 << 40..).step_by(8).take(1024) {
            let first = Snapshot { sp, ..Snapshot::zeroed() }.copied_from();
            let last = first + PIECE_BYTES as u64 - 1;
            assert!((first..=last).contains(&sp) && first / 4096 == last / 4096, "{sp:x}");
        }
    }
}
