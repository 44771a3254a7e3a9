//! The routes that answer at once: the tools, and a few more.

use axum::response::Response;
use schemars::JsonSchema;
use serde::Deserialize;

use super::route::Visit;
use crate::api::{
    self, Applied, ChangeList, Changes, Create, Destroy, Error, List, Operation, Pause, Reference, Result,
    UndoId, WorkTask,
};
use crate::daemon::Patience;
use crate::frontends::http::reply::{json, json_text};

pub const KEY: &str = "Idempotency-Key";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Target {
    pub sandbox_id: Reference,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Doomed {
    sandbox_id: Reference,
    /// Give up the work of a persistent one that cannot start.
    force: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DoomedSnapshot {
    snapshot_id: Reference,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Undo {
    undo_id: UndoId,
}

pub async fn tool<O: Operation>(Visit { tenant, .. }: Visit, request: O) -> Result<Response> {
    tenant.client.call_json(tenant.project(), request.into(), Patience::Usual, drop).await.map(json_text)
}

pub async fn create(visit: Visit, request: Create) -> Result<Response> {
    let Some(key) = visit.headers.get(KEY) else { return tool(visit, request).await };
    // Byte for character, so that no two keys become one.
    let key = String::from_iter(key.as_bytes().iter().map(|&byte| char::from(byte)));
    let (key, tenant) =
        (key.try_into().map_err(|cause| Error::invalid(format!("{KEY}: {cause}")))?, visit.tenant);
    tenant.client.create_once(tenant.project(), request, key).await.map(json_text)
}

pub async fn get(Visit { tenant, .. }: Visit, Target { sandbox_id }: Target) -> Result<Response> {
    let mut all = tenant.client.call(tenant.project(), List {}, drop).await?.sandboxes;
    all.retain(|info| info.answers_to(&sandbox_id));
    match (&all[..], api::abridged(&sandbox_id, 80)) {
        ([info], _) => json(info),
        ([], name) => Err(Error::not_found(format!(
            "there is no sandbox `{name}`. List the ones that exist, or create one"
        ))),
        (_, name) => Err(Error::conflict(format!("several projects have a `{name}`. Use its id"))),
    }
}

pub async fn destroy(visit: Visit, Doomed { sandbox_id, force }: Doomed) -> Result<Response> {
    tool(visit, Destroy { sandbox_id: Some(sandbox_id), snapshot_id: None, force }).await
}

pub async fn destroy_snapshot(
    visit: Visit,
    DoomedSnapshot { snapshot_id }: DoomedSnapshot,
) -> Result<Response> {
    tool(visit, Destroy { snapshot_id: Some(snapshot_id), ..Destroy::default() }).await
}

pub async fn pause<const IS_WANTED: bool>(
    Visit { tenant, .. }: Visit,
    Target { sandbox_id }: Target,
) -> Result<Response> {
    json(&tenant.client.pause(tenant.project(), Pause { sandbox_id, is_wanted: IS_WANTED }).await?)
}

pub async fn diff(Visit { tenant, .. }: Visit, Target { sandbox_id }: Target) -> Result<Response> {
    let task = WorkTask::Diff(Changes { sandbox_id, paths: None, page: None });
    json(&tenant.client.work::<ChangeList>(tenant.project(), task, drop).await?)
}

pub async fn undo(Visit { tenant, .. }: Visit, Undo { undo_id }: Undo) -> Result<Response> {
    json(&tenant.client.work::<Applied>(tenant.project(), WorkTask::Undo(Some(undo_id)), drop).await?)
}
