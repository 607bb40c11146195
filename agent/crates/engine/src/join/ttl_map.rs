//! A table that forgets its entries after a while, and its oldest when it is full.

use std::{
    collections::{HashMap, VecDeque},
    hash::Hash,
    time::Duration,
};

use borehole_model::time::KernelTime;

pub struct TtlMap<K, V> {
    entries: HashMap<K, (KernelTime, V)>,
    /// With the keys that have been taken since, until they reach the front.
    order: VecDeque<(KernelTime, K)>,
    most: usize,
}

impl<K: Copy + Eq + Hash, V> TtlMap<K, V> {
    pub fn new(most: usize) -> Self {
        Self { entries: HashMap::new(), order: VecDeque::new(), most }
    }

    pub fn insert(&mut self, key: K, value: V, now: KernelTime) {
        self.entries.insert(key, (now, value));
        self.order.push_back((now, key));
        if self.order.len() > self.most {
            self.drop_oldest();
        }
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.entries.get(key).map(|(_, value)| value)
    }

    pub fn take(&mut self, key: &K) -> Option<V> {
        self.entries.remove(key).map(|(_, value)| value)
    }

    pub fn expire(&mut self, now: KernelTime, age: Duration) {
        while self.order.front().is_some_and(|(since, _)| now.since(*since) > age) {
            self.drop_oldest();
        }
    }

    fn drop_oldest(&mut self) {
        if let Some((since, key)) = self.order.pop_front()
            && self.entries.get(&key).is_some_and(|(own, _)| *own == since)
        {
            self.entries.remove(&key);
        }
    }
}
