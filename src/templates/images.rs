//! Makes images ready on a runtime, and frees the images that nothing needs.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::time::Instant;

use super::jobs::SharedJobs;
use super::resolve;
use crate::api::{Digest, Error, Result};
use crate::formats::devcontainer;
use crate::gate::{CallContext, Gate, Permit, Pull, RequestContext};
use crate::image::{Catalogue, Image, Library, ProgressMeter, Recipe, Source, archive, registry};
use crate::runtime::Runtime;
use crate::runtime::docker::Engine;
use crate::store::{SnapshotStore, StateFolder};
use crate::util::{BackgroundTasks, blocking};

/// Has the pulls and installs that are under way.
pub struct Images {
    state: StateFolder,
    gate: Arc<Gate>,
    store: SnapshotStore,
    pub jobs: Arc<SharedJobs<Arc<Image>>>,
}

impl Images {
    pub fn new(
        state: StateFolder,
        gate: Arc<Gate>,
        store: SnapshotStore,
        background: BackgroundTasks,
    ) -> Self {
        Self { state, gate, store, jobs: SharedJobs::new("the template", background) }
    }

    pub fn catalogue<'a>(&self, context: &'a CallContext) -> Result<Catalogue<'a>> {
        resolve::catalogue(context, &self.state)
    }

    /// Returns the `preferred` image if the library still has it, and otherwise the image that the recipe is pinned to.
    pub async fn find(
        &self,
        context: &CallContext,
        recipe: &Recipe,
        preferred: Option<&Digest>,
    ) -> Result<Option<Arc<Image>>> {
        let library = self.catalogue(context)?.library;
        match preferred.map(|id| library.image(id)).transpose()?.flatten() {
            None => check_access(context, recipe).await.and_then(|()| library.pinned(&recipe.pin())),
            preferred => Ok(preferred),
        }
    }

    /// Returns a recipe's pinned image. With no pin yet, it takes the runtime's own image of that name, or else the registry's.
    pub async fn obtain(
        &self,
        context: &CallContext,
        recipe: &Recipe,
        runtime: &Arc<dyn Runtime>,
        deadline: Option<Instant>,
    ) -> Result<Arc<Image>> {
        let library = self.catalogue(context)?.library;
        let pin = recipe.pin();
        if let Some(image) = library.pinned(&pin)? {
            return Ok(image);
        }
        let key = format!("{} {pin}", library.folder().display());
        let fetch = |meter| {
            let pull = Pull { is_chosen: true, ..plan_pull(context, recipe)? };
            let gate = self.gate.clone();
            let request_context = context.request.clone();
            let runtime = runtime.clone();
            Ok(async move {
                fetch(
                    library,
                    &request_context,
                    gate.admit(&request_context, None, pull).await?,
                    runtime,
                    meter,
                )
                .await
            })
        };
        self.jobs.join(key, &context.progress, deadline, fetch).await
    }

    /// Does a runtime's slow work for an image, unless that is done.
    pub async fn install(
        &self,
        context: &CallContext,
        image: Arc<Image>,
        runtime: &Arc<dyn Runtime>,
        deadline: Option<Instant>,
    ) -> Result<Arc<Image>> {
        if runtime.has(&image).await? {
            return Ok(image);
        }
        let key = format!("{} {} {}", image.library.folder().display(), image.id, runtime.image_store());
        let runtime = runtime.clone();
        let install = |meter| Ok(async move { runtime.install(&image, &meter).await.map(|()| image) });
        self.jobs.join(key, &context.progress, deadline, install).await
    }

    /// Frees the images that no pin, sandbox or snapshot needs, but for the `spared`, and the engine's copies of them.
    pub async fn remove_unused(&self, context: &CallContext, spared: Vec<crate::api::Digest>) -> Result<()> {
        let store = self.store.clone();
        let library = self.catalogue(context)?.library;
        let removed = blocking(move || library.collect_garbage(&[store.images()?, spared].concat())).await?;
        if !removed.is_empty()
            && let Ok(engine) = Engine::find(context.caller()).await
        {
            for image in &removed {
                engine.remove_copies(image).await;
            }
        }
        Ok(())
    }
}

/// The images of the operator's templates, and of the config's services, are for all users of a shared server.
async fn check_access(context: &CallContext, recipe: &Recipe) -> Result<()> {
    let Source::Registry { image, is_template: false } = &recipe.source else { return Ok(()) };
    let policy = &context.policy;
    if policy.is_default_image(image)
        || policy.services.values().any(|spec| spec.image.as_ref() == Some(image))
    {
        return Ok(());
    }
    registry::check_access(context, image, plan_pull(context, recipe)?.mirror).await
}

pub fn plan_pull(context: &CallContext, recipe: &Recipe) -> Result<Pull> {
    let name = &recipe.name;
    let (image, is_template) = match &recipe.source {
        Source::Registry { image, is_template } => (image.clone(), *is_template),
        Source::Host => return Err(Error::invalid("the `host` template has no image")),
        Source::Own(dockerfile) => {
            let verb = if dockerfile.is_some() { "build" } else { "import" };
            let name = if name.starts_with("devcontainer-") { devcontainer::NAME } else { name };
            return Err(Error::unavailable(format!(
                "the image of the template `{name}` comes from no registry. The user must run `fumehood template {verb} {name}`"
            )));
        }
    };
    let mirror = context.policy.images.mirror.clone().filter(|_| image.is_on_default_registry());
    Ok(Pull { image, is_chosen: is_template, mirror: mirror.map(|mirror| mirror.0) })
}

async fn fetch(
    library: Library,
    request_context: &RequestContext,
    permit: Permit<Pull>,
    runtime: Arc<dyn Runtime>,
    meter: ProgressMeter,
) -> Result<Arc<Image>> {
    let scratch = library.scratch()?;
    let image = permit.image.clone();
    let saved = scratch.path.join("saved");
    // An engine's copy cannot be checked against a registry's digest.
    if image.digest().is_none() && runtime.export(&image, &saved, &meter).await? {
        return import(&library, saved, image.to_string(), image.to_string(), &meter).await;
    }
    registry::pull(&library, request_context, permit, &meter).await
}

pub async fn import(
    library: &Library,
    file: PathBuf,
    origin: String,
    pin: String,
    meter: &ProgressMeter,
) -> Result<Arc<Image>> {
    let library = library.clone();
    let meter = meter.clone();
    blocking(move || archive::import(&library, &file, &origin, &pin, &meter)).await
}

/// Unpins the images that a template's earlier set-ups have made.
pub fn unpin_derived(library: &Library, recipe: &Recipe, except: Option<&str>) -> Result<()> {
    let earlier = library
        .pins()
        .into_iter()
        .filter(|pin| pin.name.starts_with(&recipe.derived_pins()) && Some(&*pin.name) != except);
    earlier.into_iter().try_for_each(|pin| library.unpin(&pin.name))
}
