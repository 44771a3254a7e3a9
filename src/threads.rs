//! Sharing state between the daemon's threads, and keeping slow work off them or in another process.

use std::any::Any;
use std::collections::HashMap;
use std::hash::Hash;
use std::io;
use std::ops::Deref;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use futures_util::FutureExt;
use tokio::sync::OwnedMutexGuard;
use tokio::task::JoinHandle;
use tokio_util::task::TaskTracker;

use crate::api::{Error, Result};

/// No lock in the daemon guards an update that a panic could leave half done.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs disk work off the threads that serve calls.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let result = run_boxed(Box::new(|| Ok(Box::new(work()?)))).await?;
    result.downcast().map(|result| *result).map_err(|_| Error::internal("a task returned another type"))
}

type AnyResult = Result<Box<dyn Any + Send>>;

/// Tokio's task code is compiled anew for each type of closure and of result, so all callers share one of each.
async fn run_boxed(work: Box<dyn FnOnce() -> AnyResult + Send>) -> AnyResult {
    tokio::task::spawn_blocking(work).await.map_err(Error::internal)?
}

/// As `tokio::spawn`, but all futures with one type of result share one copy of Tokio's task code.
pub fn spawn<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
    tokio::spawn(work.boxed())
}

/// Tasks that the daemon waits for before it exits.
#[derive(Clone, Default)]
pub struct BackgroundTasks(TaskTracker);

impl BackgroundTasks {
    pub fn spawn<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
        spawn(self.0.track_future(work))
    }

    pub fn spawn_blocking(&self, work: impl FnOnce() + Send + 'static) {
        let token = self.0.token();
        tokio::task::spawn_blocking::<Box<dyn FnOnce() + Send>, ()>(Box::new(move || {
            work();
            drop(token);
        }));
    }
}

impl Deref for BackgroundTasks {
    type Target = TaskTracker;

    fn deref(&self) -> &TaskTracker {
        &self.0
    }
}

/// On Linux this very program, even if an upgrade has replaced its file since it started.
pub fn this_program() -> io::Result<Command> {
    let program = if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
    let mut command = Command::new(program);
    command.arg0("fumehood");
    Ok(command)
}

/// One lock for each key, kept only while it is held or awaited.
pub struct Turns<K>(Mutex<HashMap<K, Weak<tokio::sync::Mutex<()>>>>);

impl<K> Default for Turns<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq> Turns<K> {
    pub async fn take(&self, key: K) -> OwnedMutexGuard<()> {
        let turn = {
            let mut all = lock(&self.0);
            all.retain(|_, turn| turn.strong_count() > 0);
            let turn = all.get(&key).and_then(Weak::upgrade).unwrap_or_default();
            all.insert(key, Arc::downgrade(&turn));
            turn
        };
        turn.lock_owned().await
    }

    pub fn is_taken(&self, key: &K) -> bool {
        lock(&self.0).get(key).is_some_and(|turn| turn.strong_count() > 0)
    }
}
