//! Gathers one process's samples, with each frame and each stack once.

use std::rc::Rc;

use commprobe_trace::{Frame, Sample, Stacks};
use rustc_hash::FxHashMap;

const MAX_FRAMES: usize = 2048;
const MAX_SAMPLES: usize = 1024;

#[derive(Default)]
pub struct Batch {
    note: Stacks,
    frames: FxHashMap<Rc<Frame>, u16>,
    stacks: FxHashMap<Vec<u16>, u16>,
}

impl Batch {
    pub fn has_room(&self) -> bool {
        self.frames.len() < MAX_FRAMES && self.note.samples.len() < MAX_SAMPLES
    }

    pub fn add(&mut self, sample: Sample, frames: &[Rc<Frame>]) {
        let places = frames.iter().map(|frame| {
            *self.frames.entry(frame.clone()).or_insert_with(|| {
                self.note.frames.push(Frame::clone(frame));
                (self.note.frames.len() - 1) as u16
            })
        });
        let stack = *self.stacks.entry(places.collect()).or_insert_with_key(|places| {
            self.note.stacks.push(places.clone());
            (self.note.stacks.len() - 1) as u16
        });
        self.note.samples.push(Sample { stack, ..sample });
    }

    pub fn count_torn(&mut self) {
        self.note.torn += 1;
    }

    pub fn take(&mut self) -> Stacks {
        std::mem::take(self).note
    }
}
