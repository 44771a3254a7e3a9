//! Networks. Each is only a set of containers that know each other by name.

use bollard::models::{NetworkConnectRequest, NetworkCreateRequest, NetworkDisconnectRequest};
use http::StatusCode;
use serde_json::{Value, json};

use super::engine::{Engine, NO_NETWORK, Network, check_room};
use super::filters::Filters;
use super::http_io::{self, Call, Reply};
use super::settings::{self, DEFAULT_NETWORK, check_name};
use crate::api::{Error, Result, abridged};
use crate::util::{lock, timestamp};

/// Finds a network by its name, or by the start of its id.
pub fn find(engine: &Engine, wanted: &str) -> Result<(String, Network)> {
    let networks = &lock(&engine.state).networks;
    let by_id = || networks.iter().find(|(_, network)| wanted.len() >= 6 && network.id.starts_with(wanted));
    let found =
        networks.get_key_value(wanted).or_else(by_id).map(|(name, network)| (name.clone(), network.clone()));
    found.ok_or_else(|| Error::not_found(format!("network {} not found", abridged(wanted, 200))))
}

fn members(engine: &Engine, name: &str) -> Vec<(String, Value)> {
    let joined = engine.containers().into_iter().filter(|container| {
        let addresses = container.addresses();
        addresses.is_running && addresses.networks.contains_key(name)
    });
    joined.map(|container| (container.id.clone(), json!({"Name": container.name()}))).collect()
}

pub fn describe(engine: &Engine, (name, Network { id, labels, created }): &(String, Network)) -> Value {
    json!({
        "Name": name, "Id": id, "Created": timestamp(*created), "Scope": "local", "Labels": labels, "Options": {},
        "Driver": if name == NO_NETWORK { "null" } else { "bridge" }, "IPAM": {"Driver": "default", "Config": []},
        "Containers": Value::from_iter(members(engine, name)),
    })
}

pub fn list(engine: &Engine, call: &Call) -> Result<Reply> {
    let filters = Filters::of(call, &["name", "id"])?;
    let mut all = Vec::from_iter(lock(&engine.state).networks.clone());
    all.retain(|(name, network)| {
        filters.admits_name(name)
            && filters.admits_labels(&network.labels)
            && filters.admits("id", |id| network.id.starts_with(id))
    });
    Ok(http_io::ok(Vec::from_iter(all.iter().map(|network| describe(engine, network)))))
}

pub async fn create(engine: &Engine, mut call: Call) -> Result<Reply> {
    let NetworkCreateRequest { name, driver, labels, internal, .. } = call.json().await?;
    check_name(&name)?;
    if !matches!(driver.as_deref(), None | Some("" | "bridge")) {
        return Err(Error::denied("a network's driver is `bridge`. For another, use the template `docker`"));
    }
    let networks = &mut lock(&engine.state).networks;
    check_room("networks", networks)?;
    if networks.contains_key(&name) {
        return Err(Error::conflict(format!("network with name {name} already exists")));
    }
    let id = &networks.entry(name).or_insert(Network::new(labels.unwrap_or_default())?).id;
    let warning =
        if internal == Some(true) { "an internal network reaches what the sandbox may reach" } else { "" };
    Ok(http_io::created(&json!({"Id": id, "Warning": warning})))
}

pub fn remove(engine: &Engine, wanted: &str) -> Result<Reply> {
    let (name, _) = find(engine, wanted)?;
    if [DEFAULT_NETWORK, NO_NETWORK].contains(&&*name) || !members(engine, &name).is_empty() {
        return Err(Error::denied(format!("network {name} is built in, or has active endpoints")));
    }
    lock(&engine.state).networks.remove(&name);
    Ok(http_io::done())
}

pub fn prune(engine: &Engine, call: &Call) -> Result<Reply> {
    let filters = Filters::of(call, &[])?;
    let mut all = Vec::from_iter(lock(&engine.state).networks.clone());
    all.retain(|(name, network)| filters.admits_labels(&network.labels) && remove(engine, name).is_ok());
    Ok(http_io::ok(json!({"NetworksDeleted": Vec::from_iter(all.into_iter().map(|(name, _)| name))})))
}

pub async fn connect(engine: &Engine, wanted: &str, mut call: Call) -> Result<Reply> {
    let NetworkConnectRequest { container, endpoint_config } = call.json().await?;
    let container = engine.container(&container)?;
    if container.addresses().networks.contains_key(NO_NETWORK) {
        return Err(Error::invalid(
            "a container that was made without a network can join none. Make another",
        ));
    }
    container.join(
        find(engine, wanted)?.0,
        settings::aliases(endpoint_config.and_then(|endpoint| endpoint.aliases))?,
    );
    Ok(http_io::status(StatusCode::OK))
}

pub async fn disconnect(engine: &Engine, wanted: &str, mut call: Call) -> Result<Reply> {
    let NetworkDisconnectRequest { container, .. } = call.json().await?;
    let (name, _) = find(engine, wanted)?;
    engine.container(&container)?.change_addresses(|addresses| drop(addresses.networks.remove(&name)));
    Ok(http_io::status(StatusCode::OK))
}
