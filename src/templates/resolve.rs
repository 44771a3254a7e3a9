//! Finds the recipe that a template's name stands for.

use crate::api::{Code, Create, Result, RuntimeChoice, WorkspaceMode};
use crate::gate::CallContext;
use crate::image::{self, Catalogue, Library, Recipe, host};
use crate::runtime::RuntimeRequest;
use crate::store::{Basis, SnapshotRecord, StateFolder};

/// Returns the templates that a caller has.
pub fn catalogue<'a>(context: &'a CallContext, state: &StateFolder) -> Result<Catalogue<'a>> {
    let caller = context.caller();
    Ok(Catalogue::new(caller, &context.policy, Library::of(caller, state)?))
}

/// Returns what a `create` asks of a runtime. A caller that leaves the choice open gets the user's choice.
pub fn runtime_request(context: &CallContext, request: &Create) -> RuntimeRequest {
    let named = request.runtime.filter(|&runtime| runtime != RuntimeChoice::Auto);
    RuntimeRequest {
        runtime: named.unwrap_or(context.policy.runtime),
        floor: context.policy.min_isolation,
        mounts: request.workspace_mode == Some(WorkspaceMode::Mount),
        is_privileged: false,
    }
}

pub fn default_template(context: &CallContext, wanted: RuntimeRequest) -> &str {
    context.policy.template.as_deref().unwrap_or(if wanted.admits_host() { host::NAME } else { image::BASE })
}

/// Returns a template's recipe. With a `basis` it has that user and those variables, though the template may have changed or gone since.
pub fn recipe_with_basis(catalogue: &Catalogue<'_>, name: &str, basis: Option<&Basis>) -> Result<Recipe> {
    let found = catalogue.find(name);
    let Some(Basis { user, env, .. }) = basis.cloned() else { return found };
    let recipe = match (found, name.parse()) {
        (Err(error), Ok(name)) if error.code == Code::NotFound => Recipe::own(&name),
        (found, _) => found?,
    };
    Ok(Recipe { user, env, ..recipe })
}

/// Returns the image that a snapshot lies over, if the snapshot was taken on this template.
pub fn basis_on<'a>(template: &str, snapshot: Option<&'a SnapshotRecord>) -> Option<&'a Basis> {
    snapshot.filter(|record| record.info.template == template)?.basis.as_ref()
}
