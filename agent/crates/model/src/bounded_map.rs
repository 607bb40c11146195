//! A hash map with a limit on its entries. When it is full, a new entry evicts the one that was
//! written longest ago, and that is counted as a loss.

use std::{borrow::Borrow, hash::Hash};

use hashlink::LinkedHashMap;

use crate::loss::{Loss, Losses};

pub struct BoundedMap<K, V, const MAX_ENTRIES: usize>(
    LinkedHashMap<K, V, foldhash::fast::RandomState>,
);

impl<K, V, const MAX_ENTRIES: usize> Default for BoundedMap<K, V, MAX_ENTRIES> {
    fn default() -> Self {
        Self(LinkedHashMap::default())
    }
}

impl<K: Hash + Eq, V, const MAX_ENTRIES: usize> BoundedMap<K, V, MAX_ENTRIES> {
    pub fn insert(&mut self, key: K, value: V, losses: &Losses) {
        self.make_room_for(&key, losses);
        self.0.insert(key, value);
    }

    /// Inserts into a table whose entries are mostly never needed, so that an eviction is no loss.
    pub fn insert_uncounted(&mut self, key: K, value: V) {
        self.0.insert(key, value);
        if self.0.len() > MAX_ENTRIES {
            self.0.pop_front();
        }
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.0.keys()
    }

    /// Returns the value for `key`, which starts as the default.
    pub fn entry(&mut self, key: K, losses: &Losses) -> &mut V
    where
        V: Default,
    {
        self.make_room_for(&key, losses);
        self.0.entry(key).or_insert_with(V::default)
    }

    pub fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        self.0.get(key)
    }

    pub fn get_mut<Q: Hash + Eq + ?Sized>(&mut self, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        self.0.get_mut(key)
    }

    pub fn remove<Q: Hash + Eq + ?Sized>(&mut self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        self.0.remove(key)
    }

    /// Drops the oldest entries for as long as `is_expired` holds. These are not counted.
    pub fn expire(&mut self, is_expired: impl Fn(&V) -> bool) {
        while self.0.front().is_some_and(|(_, value)| is_expired(value)) {
            self.0.pop_front();
        }
    }

    fn make_room_for(&mut self, key: &K, losses: &Losses) {
        if self.0.len() >= MAX_ENTRIES && !self.0.contains_key(key) {
            self.0.pop_front();
            losses.add(Loss::TableEvicted, 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_map_evicts_only_the_entry_that_was_written_longest_ago_and_counts_it() {
        let (mut map, losses) = (BoundedMap::<u8, u8, 3>::default(), Losses::default());
        (1..=3).for_each(|key| map.insert(key, key, &losses));
        *map.entry(1, &losses) += 10;
        assert_eq!(losses.get(Loss::TableEvicted), 0);
        map.insert(4, 4, &losses);
        assert_eq!(
            [1, 2, 3, 4].map(|key| map.get(&key).copied()),
            [Some(11), None, Some(3), Some(4)]
        );
        assert_eq!(losses.get(Loss::TableEvicted), 1);
    }

    #[test]
    fn an_uncounted_insert_keeps_the_bound_and_the_most_recent_entries() {
        let mut map = BoundedMap::<u8, (), 2>::default();
        [1, 2, 1, 3].into_iter().for_each(|key| map.insert_uncounted(key, ()));
        assert!(map.keys().eq(&[1, 3]));
    }
}
