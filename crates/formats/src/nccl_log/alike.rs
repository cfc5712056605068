//! One copy of each thing that a job's processes all say alike, so that a large job's log fits in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::message::Mask;
use super::{Affinity, Call};

/// By NCCL's index, the names of a device's ports or parts.
pub type Devices = BTreeMap<u32, Vec<String>>;
pub type Variables = BTreeMap<String, String>;

#[derive(Default)]
pub struct Alike {
    pub devices: Copies<Devices>,
    pub variables: Copies<Variables>,
    pub masks: Copies<Mask>,
    pub affinities: Copies<Affinity>,
    pub calls: Copies<Call>,
}

pub struct Copies<T>(BTreeSet<Rc<T>>);

impl<T> Default for Copies<T> {
    fn default() -> Self {
        Self(BTreeSet::new())
    }
}

impl<T: Ord + Clone> Copies<T> {
    pub fn of(&mut self, value: T) -> Rc<T> {
        self.0.get(&value).cloned().unwrap_or_else(|| {
            let new = Rc::new(value);
            self.0.insert(Rc::clone(&new));
            new
        })
    }

    pub fn change(&mut self, held: &mut Rc<T>, change: impl FnOnce(&mut T)) {
        // Its only holders may be the caller and this set.
        if Rc::strong_count(held) == 2 {
            self.0.remove(held);
        }
        change(Rc::make_mut(held));
        match self.0.get(held) {
            Some(known) => *held = Rc::clone(known),
            None => _ = self.0.insert(Rc::clone(held)),
        }
    }
}
