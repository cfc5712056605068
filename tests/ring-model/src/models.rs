//! A job's threads and a recorder, on one ring and two chunks of one record.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::Cell;
use loom::thread;

use super::handover::{Claims, Cursor, Pool, Slot};

const CHUNKS: usize = 2;

/// Its records are plain cells, so that loom reports any access that the cursors leave unordered.
#[derive(Default)]
struct Segment {
    rings: Claims<1>,
    cursor: Cursor,
    pool: Pool<1, 1>,
    records: [Cell<u32>; CHUNKS],
}

impl Segment {
    /// A thread's life, in which it writes until a record finds no room.
    fn write(&self, tid: u32, records: &[u32]) -> Option<()> {
        self.rings.claim(1)?;
        self.cursor.begin(tid);
        let mut last = None;
        for (record, written) in records.iter().zip(1..) {
            let Some(chunk) = self.pool.chunks.claim(CHUNKS) else {
                self.cursor.dropped().fetch_add(1, Relaxed);
                break;
            };
            self.pool.append(&self.cursor, last.replace(chunk), chunk);
            self.records[chunk].set(*record);
            self.cursor.publish(written);
        }
        self.cursor.end();
        Some(())
    }

    /// Adds each new record, with the owner that the recorder sees for it.
    fn drain(&self, taken: &mut Vec<(u32, u32)>) {
        let has_ended = self.cursor.has_ended();
        self.pool.take(&self.cursor, self.cursor.waiting(), |chunk, _| {
            taken.push((self.records[chunk].get(), self.cursor.owner()));
            Some(())
        });
        if has_ended {
            self.pool.clear(&self.cursor);
            self.rings.release(0);
        }
    }
}

/// Drains once beside the job, and once after it.
fn recorded(job: fn(&Segment) -> Option<()>) -> (Vec<(u32, u32)>, u64) {
    let (segment, mut taken) = (Rc::new(Segment::default()), Vec::new());
    let shared = segment.clone();
    let recorder = thread::spawn(move || {
        shared.drain(&mut taken);
        taken
    });
    job(&segment);
    let mut taken = recorder.join().unwrap();
    segment.drain(&mut taken);
    assert_eq!(segment.pool.chunks.claimed().count(), 0);
    (taken, segment.cursor.dropped().load(Relaxed))
}

pub fn a_ring_that_wraps() {
    let (taken, dropped) = recorded(|segment| segment.write(7, &[1, 2, 3]));
    assert_eq!(taken.len() as u64 + dropped, 3);
    assert!(taken.iter().zip(1..).all(|((record, _), expected)| *record == expected));
}

pub fn a_ring_with_two_owners() {
    let (taken, _) = recorded(|segment| segment.write(7, &[7]).and(segment.write(8, &[8])));
    assert!(!taken.is_empty() && taken.iter().all(|(writer, owner)| writer == owner));
}

pub fn a_slot_that_is_replaced() {
    let slot = Rc::new(Slot::<2>::default());
    slot.replace(1, 1, [1; 2]);
    let shared = slot.clone();
    let recorder = thread::spawn(move || shared.newer_than(0));
    slot.replace(2, 2, [2; 2]);
    if let Some((serial, stamp, words)) = recorder.join().unwrap() {
        assert_eq!((stamp, words), (serial, [serial; 2]));
    }
}
