//! A map that forgets its oldest entries.

use std::hash::Hash;

use rustc_hash::FxHashMap;

/// It keeps at least this many.
const GENERATION: usize = 1 << 14;

pub struct Latest<K, V>([FxHashMap<K, V>; 2]);

impl<K, V> Default for Latest<K, V> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<K: Hash + Eq, V> Latest<K, V> {
    pub fn insert(&mut self, key: K, value: V) {
        if self.0[0].len() == GENERATION {
            self.0.swap(0, 1);
            self.0[0].clear();
        }
        self.0[0].insert(key, value);
    }

    #[inline]
    pub fn get(&mut self, key: &K) -> Option<&mut V> {
        self.0.iter_mut().find_map(|generation| generation.get_mut(key))
    }
}
