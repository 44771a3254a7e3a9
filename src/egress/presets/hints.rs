//! Learns which preset a refused destination belongs to, so that the refusal can name it.
//!
//! The package managers are asked at a sandbox's first refusal, so `create` never waits for them. A hint allows
//! nothing, and no request is sent to learn one.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OnceCell, watch};

use super::resolver::RegistryFinder;
use crate::egress::admission::Admission;
use crate::egress::relay::Tasks;
use crate::policy::network::{Attempt, TrafficKind};

/// How long a refusal waits for the package managers. A name look-up gives up after five seconds.
const LEARNING_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Hints {
    admission: Arc<Admission>,
    finder: Arc<dyn RegistryFinder>,
    tasks: Tasks,
    /// This is set when the learning begins, and its channel closes when the learning ends.
    learning: OnceCell<watch::Receiver<()>>,
}

impl Hints {
    pub fn new(admission: Arc<Admission>, finder: Arc<dyn RegistryFinder>, tasks: Tasks) -> Self {
        Self { admission, finder, tasks, learning: OnceCell::new() }
    }

    /// Waits a while for the hints if the attempt is about to be refused. The first such attempt starts the learning.
    pub async fn learn_for(&self, attempt: &Attempt) {
        let is_learnt = self.learning.get().is_some_and(|learning| learning.has_changed().is_err());
        let is_upload = matches!(&attempt.kind, TrafficKind::Http(request) if !request.is_download());
        if is_learnt || is_upload || !self.admission.is_unlisted(attempt) {
            return;
        }
        let begin = async || {
            let (running, learning) = watch::channel(());
            let admission = self.admission.clone();
            let finder = self.finder.clone();
            // The task goes on if the program gives up on its request.
            self.tasks.spawn(async move {
                let hints = finder.hints().await;
                admission.base_reach.add_hints(hints);
                drop(running);
            });
            learning
        };
        let mut learning = self.learning.get_or_init(begin).await.clone();
        // After a timeout the refusal only lacks its hint.
        let _ = tokio::time::timeout(LEARNING_TIMEOUT, learning.changed()).await;
    }
}
