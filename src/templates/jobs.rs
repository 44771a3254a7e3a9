//! Pulls and set-ups: work that outlives the call that asked for it, and that later calls join.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::api::{Error, Progress, Result};
use crate::image::ProgressMeter;
use crate::util::{BackgroundTasks, lock};

const REPORT_INTERVAL: Duration = Duration::from_millis(100);
/// How long a failure waits for a caller that was told to try again.
const FAILURE_KEPT: Duration = Duration::from_secs(300);

pub struct SharedJobs<T> {
    /// What a job makes, such as "the template".
    subject: &'static str,
    by_key: Mutex<HashMap<String, Job<T>>>,
    background: BackgroundTasks,
}

#[derive(Clone)]
struct Job<T> {
    meter: ProgressMeter,
    /// The result, and the time at which the job ended.
    outcome: Shared<BoxFuture<'static, (Result<T>, Instant)>>,
}

impl<T: Clone + Send + Sync + 'static> SharedJobs<T> {
    pub fn new(subject: &'static str, background: BackgroundTasks) -> Arc<Self> {
        Arc::new(Self { subject, by_key: Mutex::default(), background })
    }

    /// Waits for the job with this key, which `start` begins unless it is under way. If the deadline comes
    /// first, the job goes on, and the error says so.
    pub async fn join<F: Future<Output = Result<T>> + Send + 'static>(
        self: &Arc<Self>,
        key: String,
        progress: &mpsc::Sender<Progress>,
        deadline: Option<Instant>,
        start: impl FnOnce(ProgressMeter) -> Result<F>,
    ) -> Result<T> {
        let job = {
            let mut by_key = lock(&self.by_key);
            by_key.retain(|_, job| {
                job.outcome.clone().now_or_never().is_none_or(|(_, at)| at.elapsed() < FAILURE_KEPT)
            });
            match by_key.get(&key) {
                Some(job) => job.clone(),
                None => {
                    let meter = ProgressMeter::new(format!("preparing {}", self.subject));
                    let job = self.spawn(key.clone(), start(meter.clone())?, meter);
                    by_key.entry(key.clone()).insert_entry(job).get().clone()
                }
            }
        };
        let waiting = report_progress(&job.meter, progress, job.outcome.clone());
        let timeout = deadline.map_or(Duration::MAX, |deadline| deadline - Instant::now());
        let (outcome, _) = tokio::time::timeout(timeout, waiting).await.map_err(|_| {
            Error::unavailable(format!(
                "{} is not ready yet ({}). That goes on in the background, and is needed only once: make the same call again",
                self.subject,
                job.meter.progress()
            ))
        })?;
        lock(&self.by_key).retain(|_, other| !other.meter.is(&job.meter));
        outcome
    }

    fn spawn(
        self: &Arc<Self>,
        key: String,
        work: impl Future<Output = Result<T>> + Send + 'static,
        meter: ProgressMeter,
    ) -> Job<T> {
        let jobs = self.clone();
        let task = self.background.spawn(async move {
            let outcome = work.await;
            // A success is there for any later call to find.
            if outcome.is_ok() {
                lock(&jobs.by_key).remove(&key);
            }
            (outcome, Instant::now())
        });
        let outcome =
            task.map(|ended| ended.unwrap_or_else(|panic| (Err(Error::internal(panic)), Instant::now())));
        Job { meter, outcome: outcome.boxed().shared() }
    }
}

/// Passes the meter's readings on, for as long as `work` takes.
pub async fn report_progress<T>(
    meter: &ProgressMeter,
    progress: &mpsc::Sender<Progress>,
    work: impl Future<Output = T>,
) -> T {
    let report = async {
        let mut last = None;
        loop {
            tokio::time::sleep(REPORT_INTERVAL).await;
            let reading = meter.progress();
            if last.replace(reading.clone()).as_ref() != Some(&reading) {
                // A caller that is behind gets a later reading.
                progress.try_send(reading).ok();
            }
        }
    };
    crate::wire::with_background(work, report).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Code;

    /// Joins, for 40 s, a job that takes 100 s.
    async fn join(jobs: &Arc<SharedJobs<u8>>, outcome: Result<u8>) -> Result<u8> {
        let start = |meter: ProgressMeter| {
            Ok(async move {
                meter.begin("pulling", 3 << 20);
                tokio::time::sleep(Duration::from_secs(100)).await;
                outcome
            })
        };
        jobs.join("key".into(), &mpsc::channel(1).0, Some(Instant::now() + Duration::from_secs(40)), start)
            .await
    }

    #[tokio::test(start_paused = true)]
    async fn an_impatient_caller_comes_back_to_the_same_job() {
        let jobs = SharedJobs::new("it", BackgroundTasks::default());
        assert!(join(&jobs, Ok(1)).await.unwrap_err().message.contains("pulling, 0 of 3 MB"));
        assert!(join(&jobs, Ok(2)).await.is_err());
        assert_eq!(join(&jobs, Ok(3)).await, Ok(1));
    }

    #[tokio::test(start_paused = true)]
    async fn a_failure_that_nobody_saw_is_told_once() {
        let jobs = SharedJobs::new("it", BackgroundTasks::default());
        assert_eq!(join(&jobs, Err(Error::not_found(""))).await.unwrap_err().code, Code::Unavailable);
        tokio::time::sleep(Duration::from_secs(90)).await;
        assert_eq!(join(&jobs, Ok(1)).await.unwrap_err().code, Code::NotFound);
        assert_eq!(join(&jobs, Ok(1)).await.unwrap_err().code, Code::Unavailable);
    }
}
