//! Describes the engine and its containers as Docker does.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use super::container::{Container, Phase, Status};
use super::engine::{Engine, seconds};
use super::filters::Filters;
use super::http_io::{API_VERSION, Call};
use super::mounts::{Mount, Source, VolumeKind};
use super::{networks, volumes};
use crate::api::Result;
use crate::image::ARCHITECTURE;
use crate::util::{lock, millis};
use crate::wire::HOSTNAME;

/// The version of Docker that has this version of the API. Clients choose their features by it.
const VERSION: &str = "27.5.0";
const NAME: &str = "Fumehood";

pub fn version() -> Value {
    json!({
        "Platform": {"Name": NAME}, "Version": VERSION, "ApiVersion": API_VERSION, "MinAPIVersion": "1.24", "Os": "linux", "Arch": ARCHITECTURE,
        "Components": [{"Name": NAME, "Version": env!("CARGO_PKG_VERSION")}],
    })
}

pub fn info(engine: &Engine) -> Value {
    let (all, limits) = (engine.containers(), engine.head.spec.limits);
    let running = all.iter().filter(|container| container.status().is_running()).count();
    json!({
        "ID": engine.head.id(), "Name": HOSTNAME, "ServerVersion": VERSION, "OperatingSystem": NAME, "OSType": "linux",
        "Architecture": std::env::consts::ARCH, "Driver": "fumehood", "LoggingDriver": "json-file", "Labels": [],
        "Containers": all.len(), "ContainersRunning": running, "ContainersPaused": 0, "ContainersStopped": all.len() - running,
        "Images": lock(&engine.state).images.len(), "MemTotal": limits.memory_mb.get() << 20,
        "NCPU": millis(limits.cpus.share_of(Duration::from_secs(1))).div_ceil(1000),
        "IndexServerAddress": "", "Swarm": {"LocalNodeState": "inactive"}, "Runtimes": {}, "SecurityOptions": [],
    })
}

pub fn precise(time: SystemTime) -> String {
    humantime::format_rfc3339_nanos(time).to_string()
}

fn or_never(time: Option<SystemTime>) -> String {
    time.map_or("0001-01-01T00:00:00Z".into(), precise)
}

/// A container has no address. It is reached by its names and its published ports.
fn networks_of(engine: &Engine, container: &Container) -> Value {
    let describe = |(name, names): (String, Vec<String>)| {
        let id = networks::find(engine, &name).map(|(_, network)| network.id).unwrap_or_default();
        (name, json!({"NetworkID": id, "Aliases": names, "DNSNames": names, "IPAddress": "", "Gateway": ""}))
    };
    container.addresses().networks.into_iter().map(describe).collect()
}

fn mounts_of(container: &Container) -> Vec<Value> {
    let describe = |Mount { source, target, is_read_only }: &Mount| {
        let (kind, name, source) = match source {
            Source::Path { path, .. } => ("bind", "", path.to_string()),
            Source::Volume { kind: VolumeKind::Temporary, .. } => return None,
            Source::Volume { name, .. } => ("volume", &**name, volumes::folder(name)),
        };
        Some(
            json!({"Type": kind, "Name": name, "Source": source, "Destination": target, "RW": !is_read_only}),
        )
    };
    container.settings.mounts.iter().filter_map(describe).collect()
}

/// Returns each exposed port of a running container, with the sandbox's ports that lead there.
fn ports_of(container: &Container) -> BTreeMap<u16, Vec<u16>> {
    let addresses = container.addresses();
    let leading_to = |own: u16| {
        (own, addresses.published.iter().filter(|pair| pair.1 == own).map(|pair| pair.0).collect())
    };
    addresses.declared_ports.iter().copied().filter(|_| addresses.is_running).map(leading_to).collect()
}

pub fn container(engine: &Engine, container: &Container) -> Value {
    let (status, settings, arguments) =
        (container.status(), &container.settings, container.settings.arguments());
    let mut state = json!({
        "Status": status.word(), "Running": status.is_running(), "Paused": status.phase == Phase::Paused,
        "Restarting": status.phase == Phase::Restarting, "OOMKilled": status.was_out_of_memory, "Dead": false,
        "Pid": if status.is_running() { status.pid } else { 0 }, "ExitCode": status.exit_code, "Error": "",
        "StartedAt": or_never(status.started_at), "FinishedAt": or_never(status.finished_at),
    });
    if let Some(health) = &status.health {
        state["Health"] = json!({"Status": health.status, "FailingStreak": health.failures, "Log": Vec::from_iter(&health.latest)});
    }
    let env = BTreeMap::from_iter(container.image().env.iter().cloned().chain(settings.env.iter()));
    let mut config = json!(settings.config);
    config["Env"] = env.iter().map(|(name, value)| format!("{name}={value}")).collect();
    (config["Tty"], config["Labels"], config["Hostname"]) =
        (settings.has_tty().into(), json!(settings.labels), container.hostname().into());
    let mut host = json!(settings.host);
    host["NetworkMode"] = settings.host.network_mode.as_deref().unwrap_or("default").into();
    let bindings = |(own, outer): (u16, Vec<u16>)| {
        let bindings = Vec::from_iter(
            outer.iter().map(|outer| json!({"HostIp": "0.0.0.0", "HostPort": outer.to_string()})),
        );
        (format!("{own}/tcp"), json!(Some(bindings).filter(|bindings| !bindings.is_empty())))
    };
    let ports = Value::from_iter(ports_of(container).into_iter().map(bindings));
    json!({
        "Id": container.id, "Name": format!("/{}", container.name()), "Created": precise(container.created), "Image": container.image().id,
        "Path": arguments.first(), "Args": arguments.get(1..), "State": state, "RestartCount": status.restarts, "Platform": "linux",
        "Config": config, "HostConfig": host, "Mounts": mounts_of(container),
        "NetworkSettings": {"Ports": ports, "IPAddress": "", "Networks": networks_of(engine, container)},
    })
}

fn summary(status: &Status) -> String {
    let since =
        |time: Option<SystemTime>| time.and_then(|time| time.elapsed().ok()).unwrap_or_default().as_secs();
    let (up, down) = (since(status.started_at), since(status.finished_at));
    match (status.phase, &status.health) {
        (Phase::Created, _) => "Created".into(),
        (Phase::Paused, _) => format!("Up {up} seconds (Paused)"),
        (Phase::Running, Some(health)) => {
            format!("Up {up} seconds ({})", health.status.replace("starting", "health: starting"))
        }
        (Phase::Running, None) => format!("Up {up} seconds"),
        (Phase::Restarting, _) => format!("Restarting ({}) {down} seconds ago", status.exit_code),
        (Phase::Exited | Phase::Removed, _) => format!("Exited ({}) {down} seconds ago", status.exit_code),
    }
}

pub fn list(engine: &Engine, call: &Call) -> Result<Vec<Value>> {
    let filters = Filters::of(call, &["name", "id", "status", "ancestor", "network", "health"])?;
    let limit = call.text("limit").parse().ok().filter(|limit| *limit > 0);
    let is_listed = |container: &&std::sync::Arc<Container>| {
        let (status, settings) = (container.status(), &container.settings);
        (call.flag("all")
            || limit.is_some()
            || filters.has("status")
            || status.is_running()
            || status.phase == Phase::Restarting)
            && filters.admits_labels(&settings.labels)
            && filters.admits_name(&container.name())
            && filters.admits("id", |id| container.id.starts_with(id))
            && filters.admits("status", |word| word == status.word())
            && filters.admits("health", |word| {
                word == status.health.as_ref().map_or("none", |health| health.status)
            })
            && filters.admits("ancestor", |image| settings.config.image.as_deref() == Some(image))
            && filters.admits("network", |network| {
                networks::find(engine, network)
                    .is_ok_and(|(name, _)| container.addresses().networks.contains_key(&name))
            })
    };
    let describe = |container: &std::sync::Arc<Container>| {
        let (status, settings) = (container.status(), &container.settings);
        let ports = ports_of(container).into_iter().flat_map(|(own, outer)| {
            let unpublished = outer.is_empty().then(|| json!({"PrivatePort": own, "Type": "tcp"}));
            outer.into_iter().map(move |outer| json!({"IP": "0.0.0.0", "PrivatePort": own, "PublicPort": outer, "Type": "tcp"})).chain(unpublished)
        });
        json!({
            "Id": container.id, "Names": [format!("/{}", container.name())], "Image": settings.config.image, "ImageID": container.image().id,
            "Command": settings.arguments().join(" "), "Created": seconds(container.created), "Ports": Vec::from_iter(ports),
            "Labels": settings.labels, "State": status.word(), "Status": summary(&status), "Mounts": mounts_of(container),
            "HostConfig": {"NetworkMode": settings.host.network_mode}, "NetworkSettings": {"Networks": networks_of(engine, container)},
        })
    };
    Ok(engine
        .containers()
        .iter()
        .rev()
        .filter(is_listed)
        .take(limit.unwrap_or(usize::MAX))
        .map(describe)
        .collect())
}
