//! Creates a container: checks the request, prepares its mounts and starts its sidecar.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use serde_json::json;
use tokio::sync::watch;

use super::container::{self, Container};
use super::engine::{Engine, MAX_CONTAINERS, NO_NETWORK};
use super::filters::Labels;
use super::http_io::{self, Call, Reply};
use super::mounts::{Mount, Source};
use super::settings::{Settings, check_name};
use super::{images, networks, volumes};
use crate::api::{self, Code, Env, Error, Result, SandboxId};
use crate::gate::DockerRequest;
use crate::guest_client::GuestClient;
use crate::image::{ConfiguredImage, Image, Recipe};
use crate::manager::services::STAND_IN_FOR_ROOT;
use crate::manager::{ContainerOptions, MachineOrigin, Purpose, StartRequest, StopOnDrop};
use crate::runtime::SharedPath;
use crate::sandbox::StopReason;
use crate::snapshots::volumes::copy_across;
use crate::templates::ResolvedSpec;
use crate::util::lock;
use crate::wire::{Area, Entry, EntryKind, ImportMode, Piece, Timestamp};
use crate::working_copy::InitialFiles;

/// A container's mounts, as its runtime can give them.
#[derive(Default)]
struct Mounts {
    shared: Vec<SharedPath>,
    /// The read-only binds that are copied.
    copied: Vec<(api::GuestPath, api::GuestPath)>,
    /// The folders that are simply the container's own.
    folders: Vec<String>,
    volumes: Vec<(String, bool)>,
}

pub async fn create(engine: &Engine, mut call: Call) -> Result<Reply> {
    let mut settings = match call.json().await.and_then(Settings::parse) {
        Ok(settings) => settings,
        Err(objection) => {
            let request = DockerRequest { objection: Some(objection.clone()), ..engine.request(&call, None) };
            return engine.admit(request).await.and(Err(objection));
        }
    };
    let (reference, image) =
        images::find(engine, settings.config.image.as_deref().unwrap_or_default()).await?;
    let slot = engine.slots.clone().try_acquire_owned().map_err(|_| {
        Error::limit(format!(
            "this sandbox has {MAX_CONTAINERS} containers, which is the most. Remove some with `docker rm -f`"
        ))
    })?;
    let permit = engine.admit(engine.request(&call, Some(reference.clone()))).await?;
    settings.complete(&image);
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
    let (user, default_user) = choose_user(&settings, &image, runtime.has_one_user());
    let recipe = Recipe { user, ..Recipe::of_image(reference) };
    let spec =
        ResolvedSpec::on_image(permit.receipt(), runtime, image.clone(), &recipe, engine.head.spec.limits);
    let Mounts { shared, copied, folders, volumes } = prepare_mounts(engine, &mut settings).await?;
    let has_network = !joined.contains_key(NO_NETWORK) && settings.config.network_disabled != Some(true);
    let request = StartRequest {
        id: SandboxId::random()?,
        spec: &spec,
        files: &InitialFiles::default(),
        env: Env::default(),
        origin: MachineOrigin::New,
        purpose: Purpose::Container {
            head: engine.head.clone(),
            options: ContainerOptions { shared, has_network },
        },
    };
    let unpublished =
        StopOnDrop::new(engine.resolver.launcher.start(&context, request).await?.0, StopReason::CreateFailed);
    let sidecar = Arc::clone(&unpublished.sandbox);
    let folders = folders.into_iter().chain([settings.folder().into()]).filter(|folder| folder != "/");
    make_folders(&sidecar.guest, folders.collect()).await?;
    for (from, to) in &copied {
        copy_across(&engine.head.guest, from, &sidecar.guest, to).await?;
    }

    let container = Arc::new(Container {
        id,
        name: Mutex::new(name),
        created: SystemTime::now(),
        image: ConfiguredImage::new(image, &recipe),
        settings,
        sidecar,
        default_user,
        volumes,
        status: watch::Sender::default(),
        log: watch::Sender::default(),
        attached: Mutex::default(),
        input: Mutex::new(container::new_input()),
        changing: Default::default(),
        slot: Mutex::new(Some(slot)),
    });
    container.change_addresses(|addresses| addresses.declared_ports = container.settings.exposed_ports());
    joined.into_iter().for_each(|(network, aliases)| container.join(network, aliases));
    name_itself(&container).await;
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
/// taken for a server's, which would leave root and cannot.
fn choose_user(settings: &Settings, image: &Image, has_one_user: bool) -> (Option<String>, Option<String>) {
    let named = settings.config.user.clone().filter(|user| !user.is_empty());
    let is_root = matches!(image.user.split(':').next(), Some("" | "0" | "root"));
    if named.is_none() && has_one_user && is_root && !image.startup.ports.is_empty() {
        (Some(STAND_IN_FOR_ROOT.into()), Some("root".into()))
    } else {
        (named, None)
    }
}

async fn prepare_mounts(engine: &Engine, settings: &mut Settings) -> Result<Mounts> {
    let guest = &engine.head.guest;
    let can_share = guest.machine().jail().is_some();
    let (mut mounts, mut to_make) = (Mounts::default(), Vec::new());
    for Mount { source, target, is_read_only } in settings.mounts.clone() {
        let is_covering =
            mounts.shared.iter().any(|above| std::path::Path::new(&*target).starts_with(&above.target));
        let share =
            |source, is_filled| SharedPath { source, target: target.to_string(), is_read_only, is_filled };
        let (volume, is_anonymous) = match source {
            Source::Path { path, is_made } => {
                if guest.is_folder(&path).await?.is_none() {
                    let missing =
                        || Error::invalid(format!("bind source path does not exist in the sandbox: {path}"));
                    make_folders(guest, vec![is_made.then(|| path.to_string()).ok_or_else(missing)?]).await?;
                }
                match (can_share, is_read_only) {
                    (true, _) => mounts.shared.push(share(path.to_string(), false)),
                    (_, true) => mounts.copied.push((path, target)),
                    _ => {
                        return Err(Error::denied(format!(
                            "only the embedded runtime lets a container write to {path}. Mount it with `:ro`, which makes a copy, and use `docker cp`"
                        )));
                    }
                }
                continue;
            }
            Source::Volume(name) => (name, false),
            Source::Private if is_covering => (api::random_secret()?, true),
            Source::Private => {
                mounts.folders.push(target.to_string());
                continue;
            }
        };
        volumes::add(engine, &volume, Labels::new())?;
        if can_share {
            to_make.push(volumes::folder(&volume));
            mounts.shared.push(share(volumes::folder(&volume), true));
        } else {
            settings.warnings.push(format!("the volume {volume} is this container's own, and ends with it: only the embedded runtime shares one"));
            mounts.folders.push(target.to_string());
        }
        mounts.volumes.push((volume, is_anonymous));
    }
    make_folders(guest, to_make).await.map(|()| mounts)
}

/// Makes each folder that is missing.
async fn make_folders(guest: &GuestClient, folders: Vec<String>) -> Result<()> {
    if folders.is_empty() {
        return Ok(());
    }
    let entry = |folder: String| {
        let (area, kind, modified) = (Area::System, EntryKind::Folder, Timestamp::now());
        Piece::Entry(Entry {
            area,
            path: folder.trim_start_matches('/').into(),
            kind,
            mode: 0o755,
            owner: None,
            modified,
        })
    };
    let made = guest
        .import(ImportMode::KeepExisting, move |send| folders.into_iter().map(entry).try_for_each(send))
        .await;
    // A client takes a 404 here for a missing image.
    made.map_err(|error| if error.code == Code::NotFound { Error::invalid(error.message) } else { error })
}

/// Has the container's own names lead to its loopback, since a server may bind to one, and adds its extra hosts.
async fn name_itself(container: &Container) {
    let names = Vec::from_iter(
        container.addresses().networks.into_values().flatten().filter(|name| check_name(name).is_ok()),
    );
    let extra = container.settings.host.extra_hosts.iter().flatten().filter_map(|entry| {
        let (name, address) = entry.split_once([':', '='])?;
        check_name(name)
            .ok()
            .and(address.parse::<std::net::IpAddr>().ok())
            .map(|address| format!("{address} {name}\n"))
    });
    let lines = String::from_iter([format!("127.0.0.1 {}\n", names.join(" "))].into_iter().chain(extra));
    // A pod's file is the kubelet's.
    container.sidecar.guest.write_as(Some("root"), "/etc/hosts", lines.into(), true).await.ok();
}
