//! Learning which preset a refused destination belongs to, so that the refusal can name it.
//!
//! The package managers are asked at a sandbox's first refusal, so `create` never waits for them. A hint allows
//! nothing, and no request is sent to learn one.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, header};
use tokio::sync::{OnceCell, watch};

use super::managers;
use crate::api::Destination;
use crate::egress::Egress;
use crate::policy::network::{Attempt, PresetHint, Use};
use crate::util::lock;

/// How long a refusal waits for the package managers. A name look-up gives up after five seconds.
const LEARNING_TIMEOUT: Duration = Duration::from_secs(4);
/// The most destinations for which a `User-Agent` is remembered.
const MAX_GUESSES: usize = 64;

/// It is set when the learning begins, and its channel closes when the learning ends.
#[derive(Default)]
pub struct Hints(OnceCell<watch::Receiver<()>>);

impl Egress {
    pub(super) async fn learn_hints_for(self: &Arc<Self>, attempt: &Attempt) {
        let is_learnt = self.hints.0.get().is_some_and(|learning| learning.has_changed().is_err());
        let is_upload = matches!(&attempt.kind, Use::Http(request) if !request.is_download());
        if is_learnt || is_upload || !self.is_unlisted(attempt) {
            return;
        }
        let begin = async || {
            let (running, learning) = watch::channel(());
            let egress = self.clone();
            // It goes on if the program gives up on its request.
            self.tasks.spawn(async move {
                let hints = egress.finder.hints().await;
                Arc::make_mut(&mut lock(&egress.reach)).hints.extend(hints);
                drop(running);
            });
            learning
        };
        let mut learning = self.hints.0.get_or_init(begin).await.clone();
        let _ = tokio::time::timeout(LEARNING_TIMEOUT, learning.changed()).await;
    }

    /// With a lock file, a package manager goes straight to the host of the files, which no setting names. Then only
    /// its `User-Agent` tells the preset.
    pub(in crate::egress) fn guess_preset(&self, to: &Destination, headers: &HeaderMap) {
        let user_agent = headers.get(header::USER_AGENT).and_then(|value| value.to_str().ok());
        let Some(preset) = user_agent.and_then(managers::of_user_agent) else { return };
        let guess = PresetHint { preset, at: to.clone(), is_certain: false };
        let mut reach = lock(&self.reach);
        let guesses = reach.hints.iter().filter(|hint| !hint.is_certain).count();
        if guesses < MAX_GUESSES && !reach.hints.contains(&guess) {
            Arc::make_mut(&mut reach).hints.push(guess);
        }
    }
}
