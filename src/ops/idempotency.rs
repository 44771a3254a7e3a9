//! A `create` that may be repeated: one key makes one sandbox, for as long as that sandbox runs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crate::api::{CreateOnce, Created, Digest, Error, IdempotencyKey, Result};
use crate::gate::CallContext;
use crate::manager::{CreateMode, Creator};
use crate::util::lock;

/// It is locked while its sandbox is being made. A call that fails or is cancelled leaves no sandbox, and no entry.
type Entry = Arc<tokio::sync::Mutex<Option<Made>>>;

/// Has an entry for each project and key.
#[derive(Default)]
pub struct IdempotencyKeys(Mutex<HashMap<(String, IdempotencyKey), Entry>>);

struct Made {
    request: Digest,
    created: Created,
}

impl IdempotencyKeys {
    pub async fn create_once(
        &self,
        creator: &Creator,
        context: &CallContext,
        CreateOnce { request, key }: CreateOnce,
    ) -> Result<Created> {
        let is_live = |made: &Made| creator.resolver.launcher.registry.is_live(&made.created.sandbox_id);
        let entry = {
            let mut keys = lock(&self.0);
            let has_sandbox =
                |entry: &Entry| entry.try_lock().is_ok_and(|made| made.as_ref().is_some_and(is_live));
            keys.retain(|_, entry| Arc::strong_count(entry) > 1 || has_sandbox(entry));
            keys.entry((context.project_name(), key)).or_default().clone()
        };
        let mut made = entry.lock().await;
        let digest = Digest::of(&serde_json::to_vec(&request).map_err(Error::internal)?);
        match made.as_ref().filter(|made| is_live(made)) {
            Some(made) if made.request == digest => Ok(made.created.clone()),
            Some(Made { created, .. }) => Err(Error::conflict(format!(
                "this key made {}, from other arguments. Use another key",
                created.sandbox_id
            ))),
            None => {
                let created = creator.create(context, request, CreateMode::Full).await?;
                *made = Some(Made { request: digest, created: created.clone() });
                Ok(created)
            }
        }
    }
}
