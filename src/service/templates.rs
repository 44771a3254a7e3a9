//! From a template's name to something that a runtime can start, and the user's own work on templates.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::time::Instant;

use super::jobs::reporting;
use super::lookup::{self, Described};
use super::work::resolved;
use super::{Context, Service, derive, plan};
use crate::api::{Create, Digest, Env, Error, List, Name, Progress, Result, TemplateInfo, TemplateTask};
use crate::formats::devcontainer::{self, Origin};
use crate::gate::{Asker, Build, Equip, Import, Permit, Pull, Remove};
use crate::image::{Catalogue, Image, Library, Meter, Recipe, Source, archive, registry};
use crate::runtime::Runtime;
use crate::runtime::docker::Engine;
use crate::util::blocking;

impl Service {
    pub(super) fn catalogue<'a>(&self, context: &'a Context) -> Result<Catalogue<'a>> {
        let caller = context.caller();
        Ok(Catalogue::new(caller, &context.policy, Library::of(caller, &self.state)?))
    }

    /// A recipe's image, ready on this runtime: the `preferred` one if the library still has it, and else the pinned one.
    pub(super) async fn provide(
        self: &Arc<Self>,
        context: &Context,
        recipe: &Recipe,
        preferred: Option<&Digest>,
        runtime: &Arc<dyn Runtime>,
        deadline: Option<Instant>,
    ) -> Result<Arc<Image>> {
        let library = self.catalogue(context)?.library;
        let known = match preferred.map(|id| library.image(id)).transpose()?.flatten() {
            None => check_access(context, recipe).await.and_then(|()| library.pinned(&recipe.pin()))?,
            preferred => preferred,
        };
        let image = match known {
            Some(image) => image,
            None if recipe.setup.is_empty() => self.obtain(context, recipe, runtime, deadline).await?,
            None => {
                let base = self.obtain(context, &recipe.base(), runtime, deadline).await?;
                let base = self.install(context, base, runtime, deadline).await?;
                self.derive(context, recipe, base, runtime, deadline).await?
            }
        };
        self.install(context, image, runtime, deadline).await
    }

    /// With no pin yet it is the runtime's own image of that name, or else the registry's.
    async fn obtain(
        &self,
        context: &Context,
        recipe: &Recipe,
        runtime: &Arc<dyn Runtime>,
        deadline: Option<Instant>,
    ) -> Result<Arc<Image>> {
        let (library, pin) = (self.catalogue(context)?.library, recipe.pin());
        if let Some(image) = library.pinned(&pin)? {
            return Ok(image);
        }
        let key = format!("{} {pin}", library.folder().display());
        let fetch = |meter| {
            let pull = Pull { is_chosen: true, ..plan_pull(context, recipe)? };
            let (gate, asker, runtime) = (self.gate.clone(), context.asker.clone(), runtime.clone());
            Ok(
                async move { fetch(library, &asker, gate.admit(&asker, None, pull).await?, runtime, meter).await },
            )
        };
        self.images.join(key, &context.progress, deadline, fetch).await
    }

    async fn install(
        &self,
        context: &Context,
        image: Arc<Image>,
        runtime: &Arc<dyn Runtime>,
        deadline: Option<Instant>,
    ) -> Result<Arc<Image>> {
        if runtime.has(&image).await? {
            return Ok(image);
        }
        let key = format!("{} {} {}", image.library.folder().display(), image.id, runtime.shelf());
        let runtime = runtime.clone();
        let install = |meter| Ok(async move { runtime.install(&image, &meter).await.map(|()| image) });
        self.images.join(key, &context.progress, deadline, install).await
    }

    pub async fn template_task(
        self: &Arc<Self>,
        context: &Context,
        task: TemplateTask,
    ) -> Result<Vec<TemplateInfo>> {
        context.insist_on_user()?;
        let (catalogue, meter) = (self.catalogue(context)?, Meter::new("starting"));
        let (library, _stop_with_this_call) = (&catalogue.library, meter.stop_on_drop());
        let recipe = match task {
            TemplateTask::List => {
                return self.gate.admit(context, None, List {}).await.map(|_| catalogue.list(true));
            }
            TemplateTask::Remove(template) => return self.remove(context, &catalogue, &template).await,
            TemplateTask::Pull(template) => {
                let recipe = catalogue.find(&template)?;
                let permit = self.gate.admit(context, None, plan_pull(context, &recipe)?).await?;
                let pull = registry::pull(library, context, permit, &meter);
                let base = reporting(&meter, &context.progress, pull).await?;
                if !recipe.setup.is_empty() {
                    let chosen =
                        self.runtimes.choose(context, plan::wish(context, &Create::default()), false).await?;
                    let base = self.install(context, base, &chosen.runtime, None).await?;
                    self.derive(context, &recipe, base, &chosen.runtime, None).await?;
                }
                recipe
            }
            TemplateTask::Import { name, archive } => {
                let recipe = own_recipe(&catalogue, &name)?;
                let Import { archive, .. } =
                    self.gate.admit(context, None, Import { name, archive }).await?.into_inner();
                let origin = archive.display().to_string();
                reporting(
                    &meter,
                    &context.progress,
                    import(library, archive, origin, recipe.base().pin(), &meter),
                )
                .await?;
                derive::unpin(library, &recipe, None)?;
                recipe
            }
            TemplateTask::Build { name, context: folder, dockerfile } => {
                let wanted = if folder.is_none() && dockerfile.is_none() { &*name } else { "" };
                let (recipe, plan) = match self.described(context, wanted, ".", &Env::default()).await? {
                    Some(described) => plan_devcontainer(name, described)?,
                    None => {
                        let recipe = own_recipe(&catalogue, &name)?;
                        plan_build(&recipe, name, folder, dockerfile).map(|plan| (recipe, plan))?
                    }
                };
                build(context, library, self.gate.admit(context, None, plan).await?, &recipe, &meter).await?;
                derive::unpin(library, &recipe, None)?;
                recipe
            }
            TemplateTask::Prepare { template, runtime, kernel } => {
                let request = Create { template, runtime: Some(runtime), ..Create::default() };
                self.prepare(context, request, Equip { runtime, kernel }, &meter).await?
            }
        };
        // The pin may have left an older image behind, and a spare may run on that, or on an older kernel.
        self.pool.empty(None).await;
        self.collect(context).await?;
        Ok(vec![catalogue.describe(&recipe)])
    }

    /// A new kernel stays only if a sandbox runs on it.
    async fn prepare(
        self: &Arc<Self>,
        context: &Context,
        request: Create,
        equip: Equip,
        meter: &Meter,
    ) -> Result<Recipe> {
        let wish = plan::wish(context, &request);
        let name = request.template.as_deref().unwrap_or(lookup::default_template(context, wish));
        let recipe = match self.described(context, name, ".", &Env::default()).await? {
            Some(described) => described.recipe,
            None => self.catalogue(context)?.find(name)?,
        };
        let Equip { kernel, .. } = self.gate.admit(context, None, equip).await?.into_inner();
        let runtime = self.runtimes.choose(context, wish, recipe.source == Source::Host).await?.runtime;
        let probation = reporting(meter, &context.progress, runtime.equip(kernel, meter)).await?;
        let created = self.trial(context, request).await?;
        probation.into_iter().for_each(|change| change.pass());
        let verdict =
            format!("ran a command on the {} runtime, with {} isolation", created.runtime, created.isolation);
        for line in created.warnings.into_iter().chain([verdict]) {
            let _ = context.progress.send(Progress::Line(line)).await;
        }
        Ok(recipe)
    }

    async fn remove(
        &self,
        context: &Context,
        catalogue: &Catalogue<'_>,
        template: &str,
    ) -> Result<Vec<TemplateInfo>> {
        let recipe = catalogue.find(template)?;
        let removed = catalogue.describe(&recipe);
        if removed.digest.is_none() {
            return Err(Error::not_found(format!(
                "`{template}` has no image on this machine. See `fumehood template ls`"
            )));
        }
        let Remove { pin } = self.gate.admit(context, None, Remove { pin: recipe.pin() }).await?.into_inner();
        catalogue.library.unpin(&pin)?;
        self.pool.empty(None).await;
        self.collect(context).await.map(|()| vec![removed])
    }

    /// Frees the images that no pin, sandbox or snapshot needs, and the engine's copies of them.
    pub(super) async fn collect(&self, context: &Context) -> Result<()> {
        let (store, library) = (self.store.clone(), self.catalogue(context)?.library);
        let removed = blocking(move || library.collect(&store.images()?)).await?;
        if !removed.is_empty()
            && let Ok(engine) = Engine::find(context.caller()).await
        {
            for image in &removed {
                engine.forget(image).await;
            }
        }
        Ok(())
    }
}

/// The images of the operator's templates, and of the config's services, are for all users of a shared server.
async fn check_access(context: &Context, recipe: &Recipe) -> Result<()> {
    let Source::Registry { image, is_template: false } = &recipe.source else { return Ok(()) };
    let policy = &context.policy;
    if policy.is_default_image(image)
        || policy.services.values().any(|spec| spec.image.as_ref() == Some(image))
    {
        return Ok(());
    }
    registry::check_access(context, image, plan_pull(context, recipe)?.mirror).await
}

fn plan_pull(context: &Context, recipe: &Recipe) -> Result<Pull> {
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
    asker: &Asker,
    permit: Permit<Pull>,
    runtime: Arc<dyn Runtime>,
    meter: Meter,
) -> Result<Arc<Image>> {
    let (scratch, image) = (library.scratch()?, permit.image.clone());
    let saved = scratch.path.join("saved");
    // An engine's copy cannot be checked against a registry's digest.
    if image.digest().is_none() && runtime.export(&image, &saved, &meter).await? {
        return import(&library, saved, image.to_string(), image.to_string(), &meter).await;
    }
    registry::pull(&library, asker, permit, &meter).await
}

async fn import(
    library: &Library,
    file: PathBuf,
    origin: String,
    pin: String,
    meter: &Meter,
) -> Result<Arc<Image>> {
    let (library, meter) = (library.clone(), meter.clone());
    blocking(move || archive::import(&library, &file, &origin, &pin, &meter)).await
}

/// The recipe that an image built or imported under this name will have. It may replace a built-in one.
fn own_recipe(catalogue: &Catalogue<'_>, name: &Name) -> Result<Recipe> {
    let file = catalogue.folder().join(format!("{name}.toml"));
    match catalogue.named(name)? {
        Some(recipe @ Recipe { source: Source::Own(_), .. }) => Ok(recipe),
        Some(Recipe { source: Source::Host, .. }) => {
            Err(Error::conflict("the name `host` is taken. Choose another"))
        }
        Some(_) if file.exists() => Err(Error::conflict(format!(
            "{} names an image to pull. Take `image` out of it, or choose another name",
            file.display()
        ))),
        _ => Ok(Recipe::own(name)),
    }
}

fn plan_build(
    recipe: &Recipe,
    name: Name,
    context: Option<PathBuf>,
    dockerfile: Option<PathBuf>,
) -> Result<Build> {
    let on_file = if let Source::Own(dockerfile) = &recipe.source { dockerfile.clone() } else { None };
    let dockerfile = dockerfile.or(context.as_ref().map(|folder| folder.join("Dockerfile"))).or(on_file);
    let dockerfile = dockerfile.ok_or_else(|| {
        Error::invalid(format!(
            "the template `{name}` names no Dockerfile. Give its folder: fumehood template build {name} DIR"
        ))
    })?;
    if !dockerfile.is_file() {
        return Err(Error::not_found(format!("{} is not a file. Check its path", dockerfile.display())));
    }
    let context = context.or(dockerfile.parent().map(Path::to_owned)).unwrap_or_default();
    Ok(Build { name, context, dockerfile, options: Vec::new() })
}

fn plan_devcontainer(name: Name, Described { recipe, folder, file }: Described) -> Result<(Recipe, Build)> {
    let Origin::Dockerfile { file, context, options } = file.origin else {
        return Err(Error::invalid("the devcontainer names an image, and needs no build"));
    };
    let [dockerfile, context] = [file, context].map(|path| resolved(&folder.join(path)));
    match [&dockerfile, &context].iter().all(|path| path.starts_with(&folder)) {
        true => Ok((recipe, Build { name, context, dockerfile, options })),
        false => Err(Error::denied("a link leads the devcontainer's build out of the project. Correct that")),
    }
}

async fn build(
    context: &Context,
    library: &Library,
    permit: Permit<Build>,
    recipe: &Recipe,
    meter: &Meter,
) -> Result<()> {
    let (engine, scratch) = (Engine::find(context.caller()).await?, library.scratch()?);
    let tag = engine.build(context.caller(), permit, &context.progress).await?;
    let bring = async {
        let saved = scratch.path.join("saved");
        let copied = engine.save(&tag, &saved, meter).await;
        engine.untag(&tag).await;
        copied?;
        import(library, saved, format!("the image `{}`", recipe.name), recipe.base().pin(), meter).await
    };
    reporting(meter, &context.progress, bring).await.map(drop)
}
