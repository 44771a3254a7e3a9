//! Sharing state between the daemon's threads, and keeping slow work off them.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::api::{Error, Result};

/// No lock in the daemon guards an update that a panic could leave half done.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs disk work off the threads that serve calls.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::internal)?
}
