//! A `create` that may be repeated: one key makes one sandbox, for as long as that runs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::{Context, Service, json};
use crate::api::{Create, Digest, Error, IdempotencyKey, Result, SandboxId};
use crate::util::lock;

/// Held while its sandbox is being made. A call that fails or is cancelled leaves none, and no entry.
type Entry = Arc<tokio::sync::Mutex<Option<Made>>>;

/// By project and key.
#[derive(Default)]
pub struct Keys(Mutex<HashMap<(String, IdempotencyKey), Entry>>);

struct Made {
    request: Digest,
    id: SandboxId,
    result: String,
}

impl Service {
    pub async fn create_once(
        self: &Arc<Self>,
        context: &Context,
        request: Create,
        key: IdempotencyKey,
    ) -> Result<String> {
        context.insist_on_runner()?;
        let stands =
            |made: &Made| self.registry.get(&made.id).is_some_and(|live| live.cause_of_end().is_none());
        let entry = {
            let mut keys = lock(&self.keys.0);
            let has_sandbox =
                |entry: &Entry| entry.try_lock().is_ok_and(|made| made.as_ref().is_some_and(stands));
            keys.retain(|_, entry| Arc::strong_count(entry) > 1 || has_sandbox(entry));
            keys.entry((context.project_name(), key)).or_default().clone()
        };
        let (mut made, digest) = (entry.lock().await, Digest::of(json(&request)?.as_bytes()));
        match made.as_ref().filter(|made| stands(made)) {
            Some(made) if made.request == digest => return Ok(made.result.clone()),
            Some(Made { id, .. }) => {
                return Err(Error::conflict(format!(
                    "this key made {id}, from other arguments. Use another key"
                )));
            }
            None => {}
        }
        let created =
            self.with_questions(context, None, Box::pin(self.create(context, request, false))).await?;
        let result = json(&created)?;
        *made = Some(Made { request: digest, id: created.sandbox_id, result: result.clone() });
        Ok(result)
    }
}
