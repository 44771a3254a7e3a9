//! Creates a container: checks the request, and starts its sidecar.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use serde_json::json;
use tokio::sync::watch;

use super::container::{self, Container};
use super::engine::{Engine, MAX_CONTAINERS, NO_NETWORK};
use super::http_io::{self, Call, Reply};
use super::settings::{Settings, check_name};
use super::{images, networks, sidecar, volumes};
use crate::api::{self, Error, ImageRef, Result};
use crate::gate::DockerRequest;
use crate::image::{ConfiguredImage, Image, Recipe};
use crate::manager::services::STAND_IN_FOR_ROOT;
use crate::runtime::Runtime;
use crate::templates::ResolvedSpec;
use crate::util::lock;

pub async fn create(engine: &Engine, mut call: Call) -> Result<Reply> {
    let mut settings = match call.json().await.and_then(Settings::parse) {
        Ok(settings) => settings,
        Err(objection) => {
            let request = DockerRequest { objection: Some(objection.clone()), ..engine.request(&call, None) };
            return engine.admit(request).await.and(Err(objection));
        }
    };
    images::check_platform(&call)?;
    let (reference, image) =
        images::find(engine, settings.config.image.as_deref().unwrap_or_default()).await?;
    let slot = engine.slots.clone().try_acquire_owned().map_err(|_| {
        Error::limit(format!(
            "this sandbox has {MAX_CONTAINERS} containers, which is the most. Remove some with `docker rm -f`"
        ))
    })?;
    let permit = engine.admit(engine.request(&call, Some(reference.clone()))).await?;
    settings.complete(&image)?;
    if settings.arguments().is_empty() {
        return Err(Error::invalid("no command specified"));
    }
    let id = api::random_secret()?;
    let name = Some(call.text("name").trim_start_matches('/')).filter(|name| !name.is_empty());
    let name = name.map_or_else(|| format!("container_{}", &id[..8]), Into::into);
    check_free(&engine.containers(), &name)?;
    let mut joined = BTreeMap::<_, Vec<_>>::new();
    for (network, aliases) in &settings.networks {
        joined.entry(networks::find(engine, network)?.0).or_default().extend(aliases.iter().cloned());
    }

    let context = engine.context()?;
    let runtime = engine.runtime(&context).await?;
    let image = engine.resolver.images.install(&context, image, &runtime, None).await?;
    let (user, default_user) = choose_user(&settings, &reference, &image, &*runtime);
    let recipe = Recipe { user, ..Recipe::of_image(reference) };
    let spec =
        ResolvedSpec::on_image(permit.receipt(), runtime, image.clone(), &recipe, engine.head.spec.limits);
    let has_network = !joined.contains_key(NO_NETWORK) && settings.config.network_disabled != Some(true);
    let unpublished = match sidecar::start(engine, &spec, &settings, &id, has_network).await {
        Ok(started) => started,
        Err(error) => {
            volumes::remove_unnamed(engine, &settings.mounts, true).await;
            return Err(error);
        }
    };
    let sidecar = Mutex::new(Arc::clone(&unpublished.sandbox));

    let container = Arc::new(Container {
        id,
        name: Mutex::new(name),
        created: SystemTime::now(),
        image: ConfiguredImage::new(image, &recipe),
        settings,
        sidecar,
        default_user,
        spec,
        has_network,
        status: watch::Sender::default(),
        log: watch::Sender::default(),
        attached: Mutex::default(),
        input: Mutex::new(container::new_input()),
        changing: Default::default(),
        slot: Mutex::new(Some(slot)),
    });
    container.change_addresses(|addresses| {
        addresses.declared_ports = container.settings.exposed_ports();
        addresses.links = container.settings.links.clone();
    });
    joined.into_iter().for_each(|(network, aliases)| container.join(network, aliases));
    sidecar::name_itself(&container).await;
    {
        let containers = &mut lock(&engine.state).containers;
        check_free(containers, &container.name())?;
        containers.push(container.clone());
    }
    unpublished.keep();
    engine.announce(&container, "create");
    Ok(http_io::created(&json!({"Id": container.id, "Warnings": container.settings.warnings})))
}

pub fn check_free(containers: &[Arc<Container>], name: &str) -> Result<()> {
    check_name(name)?;
    match containers.iter().find(|other| other.name() == name) {
        Some(other) => Err(Error::conflict(format!(
            "Conflict. The container name \"/{name}\" is already in use by container \"{}\". Remove or rename that",
            other.id
        ))),
        None => Ok(()),
    }
}

/// Returns the sidecar's user, and that of an exec if it is another. Where there is only one user, an image that exposes a port is
/// taken for a server's, which would leave root and cannot. Its own user is usually named as the image or its command is.
fn choose_user(
    settings: &Settings,
    reference: &ImageRef,
    image: &Image,
    runtime: &dyn Runtime,
) -> (Option<String>, Option<String>) {
    let named = settings.config.user.clone().filter(|user| !user.is_empty());
    let is_root = matches!(image.user.split(':').next(), Some("" | "0" | "root"));
    if named.is_none() && runtime.has_one_user() && is_root && !image.startup.ports.is_empty() {
        let likely = reference
            .repository()
            .rsplit('/')
            .take(1)
            .chain(image.startup.arguments.first().map(String::as_str));
        let own = { likely }.find(|name| runtime.has_account(image, name));
        (Some(own.unwrap_or(STAND_IN_FOR_ROOT).into()), Some("root".into()))
    } else {
        (named, None)
    }
}
