//! Locks for state that the daemon's threads share.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Mutex, MutexGuard, PoisonError, Weak};

use tokio::sync::OwnedMutexGuard;

/// Locks a mutex even if it is poisoned. No lock in the daemon guards an update that a panic could leave half done.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One mutex for each key. A key's mutex exists only while it is held or awaited.
pub struct KeyedMutex<K>(Mutex<HashMap<K, Weak<tokio::sync::Mutex<()>>>>);

impl<K> Default for KeyedMutex<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq> KeyedMutex<K> {
    pub async fn lock(&self, key: K) -> OwnedMutexGuard<()> {
        let mutex = {
            let mut all = lock(&self.0);
            all.retain(|_, mutex| mutex.strong_count() > 0);
            let mutex = all.get(&key).and_then(Weak::upgrade).unwrap_or_default();
            all.insert(key, std::sync::Arc::downgrade(&mutex));
            mutex
        };
        mutex.lock_owned().await
    }

    pub fn is_locked(&self, key: &K) -> bool {
        lock(&self.0).get(key).is_some_and(|mutex| mutex.strong_count() > 0)
    }
}
