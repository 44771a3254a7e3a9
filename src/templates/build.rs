//! Builds an image from a Dockerfile, with the user's own engine.

use std::path::{Path, PathBuf};

use super::images::import;
use super::jobs::report_progress;
use super::project_files::DevContainerTemplate;
use crate::api::{Error, Name, Result};
use crate::formats::devcontainer::ImageSource;
use crate::gate::{Build, CallContext, Permit};
use crate::image::{Catalogue, Library, ProgressMeter, Recipe, Source};
use crate::runtime::docker::Engine;
use crate::util::resolve_links;

/// Returns the recipe that an image built or imported under this name will have. It may replace a built-in template.
pub fn own_recipe(catalogue: &Catalogue<'_>, name: &Name) -> Result<Recipe> {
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

pub fn plan_build(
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

pub fn plan_devcontainer(
    name: Name,
    DevContainerTemplate { recipe, folder, file }: DevContainerTemplate,
) -> Result<(Recipe, Build)> {
    let ImageSource::Dockerfile { file, context, options } = file.origin else {
        return Err(Error::invalid("the devcontainer names an image, and needs no build"));
    };
    let [dockerfile, context] = [file, context].map(|path| resolve_links(&folder.join(path)));
    if !dockerfile.starts_with(&folder) || !context.starts_with(&folder) {
        return Err(Error::denied("a link leads the devcontainer's build out of the project. Correct that"));
    }
    Ok((recipe, Build { name, context, dockerfile, options }))
}

pub async fn run(
    context: &CallContext,
    library: &Library,
    permit: Permit<Build>,
    recipe: &Recipe,
    meter: &ProgressMeter,
) -> Result<()> {
    let engine = Engine::find(context.caller()).await?;
    let scratch = library.scratch()?;
    let tag = engine.build(context.caller(), permit, &context.progress).await?;
    let bring = async {
        let saved = scratch.path.join("saved");
        let copied = engine.save(&tag, &saved, meter).await;
        engine.untag(&tag).await;
        copied?;
        import(library, saved, format!("the image `{}`", recipe.name), recipe.base().pin(), meter).await
    };
    report_progress(meter, &context.progress, bring).await.map(drop)
}
