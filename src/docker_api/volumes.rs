//! Volumes. Each is a folder of the sandbox's, so it counts against the sandbox's disk and is part of its snapshots.

use bollard::models::VolumeCreateRequest;
use serde_json::{Value, json};

use super::engine::{Engine, Resource, check_room};
use super::filters::{Filters, Labels};
use super::http_io::{self, Call, Reply};
use super::settings::check_name;
use crate::api::{self, Error, Result};
use crate::util::{lock, timestamp};

pub fn folder(name: &str) -> String {
    format!("/var/tmp/.docker-volumes/{name}")
}

fn describe(name: &str, Resource { labels, created, .. }: &Resource) -> Value {
    json!({
        "Name": name, "Driver": "local", "Mountpoint": folder(name), "CreatedAt": timestamp(*created), "Labels": labels,
        "Scope": "local", "Options": null,
    })
}

/// Adds a volume unless it exists. Its folder is made when a container needs it.
pub fn add(engine: &Engine, name: &str, labels: Labels) -> Result<Value> {
    check_name(name)?;
    let volumes = &mut lock(&engine.state).volumes;
    if !volumes.contains_key(name) {
        check_room("volumes", volumes)?;
    }
    Ok(describe(name, volumes.entry(name.into()).or_insert(Resource::new(labels)?)))
}

pub async fn create(engine: &Engine, mut call: Call) -> Result<Reply> {
    let VolumeCreateRequest { name, driver, driver_opts, labels, .. } = call.json().await?;
    if !matches!(driver.as_deref(), None | Some("" | "local"))
        || driver_opts.is_some_and(|options| !options.is_empty())
    {
        return Err(Error::denied(
            "a volume has no other driver and no options. Use a bind mount, or the template `docker`",
        ));
    }
    let name = name.filter(|name| !name.is_empty()).map_or_else(api::random_secret, Ok)?;
    Ok(http_io::created(&add(engine, &name, labels.unwrap_or_default())?))
}

pub fn inspect(engine: &Engine, name: &str) -> Result<Value> {
    let found = lock(&engine.state).volumes.get(name).map(|volume| describe(name, volume));
    found.ok_or_else(|| Error::not_found(format!("get {}: no such volume", api::abridged(name, 200))))
}

fn is_used(engine: &Engine, name: &str) -> bool {
    engine.containers().iter().flat_map(|container| &container.volumes).any(|(used, _)| used == name)
}

pub fn list(engine: &Engine, call: &Call) -> Result<Reply> {
    let filters = Filters::of(call, &["name", "dangling"])?;
    let mut all = lock(&engine.state).volumes.clone();
    all.retain(|name, volume| {
        let is_as_wanted = |is_dangling: &str| ["true", "1"].contains(&is_dangling) != is_used(engine, name);
        filters.admits_name(name)
            && filters.admits_labels(&volume.labels)
            && filters.admits("dangling", is_as_wanted)
    });
    Ok(http_io::ok(
        json!({"Volumes": Vec::from_iter(all.iter().map(|(name, volume)| describe(name, volume))), "Warnings": []}),
    ))
}

pub async fn remove(engine: &Engine, name: &str) -> Result<Reply> {
    inspect(engine, name)?;
    if is_used(engine, name) {
        return Err(Error::conflict(format!("remove {name}: volume is in use")));
    }
    let line = format!("chmod -R u+rwX {0} 2>/dev/null; rm -rf {0}", api::shell_word(&folder(name)));
    let removed = engine.head.guest.run_internal(&line, "/", Vec::new()).await?;
    removed.ok_or_else(|| {
        Error::unavailable(format!("{} could not be removed. Remove it in the sandbox", folder(name)))
    })?;
    lock(&engine.state).volumes.remove(name);
    Ok(http_io::done())
}
