//! Runs work in other tasks, and keeps slow work off the threads that serve calls.

use std::any::Any;
use std::ops::Deref;

use futures_util::FutureExt;
use tokio::task::JoinHandle;
use tokio_util::task::TaskTracker;

use crate::api::{Error, Result};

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
