//! A job's threads and a recorder, on a ring of two records.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::Cell;
use loom::thread;

use super::handover::{Cursor, Slot};

const CAPACITY: u64 = 2;

/// Its records are plain cells, so that loom reports any access that the cursors leave unordered.
#[derive(Default)]
struct Ring {
    cursor: Cursor,
    records: [Cell<u32>; CAPACITY as usize],
}

impl Ring {
    fn push(&self, record: u32) {
        let written = self.cursor.written();
        if written == self.cursor.room_until(CAPACITY) {
            self.cursor.dropped().fetch_add(1, Relaxed);
        } else {
            self.records[(written % CAPACITY) as usize].set(record);
            self.cursor.publish(written + 1);
        }
    }

    /// Adds each new record, with the owner that the recorder sees for it.
    fn drain(&self, taken: &mut Vec<(u32, u32)>) {
        let written = self.cursor.written();
        for position in taken.len() as u64..written {
            taken.push((self.records[(position % CAPACITY) as usize].get(), self.cursor.owner()));
        }
        self.cursor.take_until(written);
    }
}

/// Drains twice beside the job, and once after it.
fn recorded(job: fn(&Ring)) -> (Vec<(u32, u32)>, u64) {
    let (ring, mut taken) = (Rc::new(Ring::default()), Vec::new());
    let shared = ring.clone();
    let job = thread::spawn(move || job(&shared));
    (0..2).for_each(|_| ring.drain(&mut taken));
    job.join().unwrap();
    ring.drain(&mut taken);
    (taken, ring.cursor.dropped().load(Relaxed))
}

pub fn a_ring_that_wraps() {
    let (taken, dropped) = recorded(|ring| (1..=3).for_each(|record| ring.push(record)));
    assert_eq!(taken.len() as u64 + dropped, 3);
    assert!(taken.iter().zip(1..).all(|((record, _), expected)| *record == expected));
}

pub fn a_ring_with_two_owners() {
    let (taken, _) = recorded(|ring| {
        for tid in [7, 8] {
            if ring.cursor.is_free() {
                ring.cursor.claim(tid);
                ring.push(tid);
                ring.cursor.disown();
            }
        }
    });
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
