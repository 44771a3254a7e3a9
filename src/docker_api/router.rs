//! Hands each request to its handler. Whatever changes something, or is not served, passes the gate first.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use http::{Request, StatusCode};
use http_body_util::Full;
use hyper::body::Incoming;
use serde_json::json;
use tokio::sync::oneshot;

use super::container::Container;
use super::engine::Engine;
use super::filters::Filters;
use super::http_io::{self, Call, Reply, done, ok};
use super::{archive, create, describe, execs, images, life, networks, streams, volumes};
use crate::api::{Error, Result, Signal, abridged};
use crate::egress::relay;
use crate::gate::DockerRequest;
use crate::util::lock;

/// The handler is not cancelled with its client, so that it leaves nothing half done.
pub async fn answer(engine: Arc<Engine>, request: Request<Incoming>) -> Reply {
    let (done, reply) = oneshot::channel();
    engine.clone().spawn(async move { done.send(route(&engine, Call::new(request)).await) });
    let reply = reply.await.unwrap_or_else(|_| Err(Error::unavailable("the sandbox is ending")));
    reply.unwrap_or_else(|error| http_io::failure(&error))
}

fn route(engine: &Arc<Engine>, call: Call) -> BoxFuture<'_, Result<Reply>> {
    Box::pin(async move {
        let (method, path) = (call.method.clone(), call.path.clone());
        let parts = Vec::from_iter(path.trim_matches('/').split('/'));
        match (method.as_str(), &parts[..]) {
            // These two bring their image to the gate.
            ("POST", ["containers", "create"]) => return create::create(engine, call).await,
            ("POST", ["images", "create"]) if call.text("fromSrc").is_empty() => {
                return images::pull(engine, call).await;
            }
            ("GET" | "HEAD", _) => {}
            _ => drop(engine.admit(engine.request(&call, None)).await?),
        }
        if parts[0] == "volumes" {
            volumes::load(engine).await?;
        }
        match (method.as_str(), &parts[..]) {
            ("GET" | "HEAD", ["_ping"]) => {
                Ok(http_io::with_body(StatusCode::OK, "text/plain", relay::boxed(Full::from("OK"))))
            }
            ("GET", ["version"]) => Ok(ok(describe::version())),
            ("GET", ["info"]) => Ok(ok(describe::info(engine))),
            ("GET", ["events"]) => streams::events(engine, &call),

            ("GET", ["containers", "json"]) => describe::list(engine, &call).map(ok),
            ("POST", ["containers", "prune"]) => prune(engine, Filters::of(&call, &[])?).await,
            (_, ["containers", name, rest @ ..]) => {
                of_container(engine, engine.container(name)?, rest, call).await
            }
            ("POST", ["exec", id, "start"]) => execs::start(engine, execs::find(engine, id)?, call).await,
            ("POST", ["exec", id, "resize"]) => streams::resize(&execs::find(engine, id)?.input, &call),
            ("GET", ["exec", id, "json"]) => Ok(ok(execs::describe(&*execs::find(engine, id)?))),

            ("GET", ["images", "json"]) => images::list(engine, &call),
            ("GET", ["images", name @ .., "json"]) => images::inspect(engine, &name.join("/")).await,
            ("DELETE", ["images", name @ ..]) => images::forget(engine, &name.join("/")).await,

            // No image dangles, and nothing has been built.
            ("POST", ["images" | "build", "prune"]) => Ok(ok(json!({"SpaceReclaimed": 0}))),

            ("GET", ["networks"]) => networks::list(engine, &call),
            ("POST", ["networks", "create"]) => networks::create(engine, call).await,
            ("POST", ["networks", "prune"]) => networks::prune(engine, &call),
            ("GET", ["networks", name]) => Ok(ok(networks::describe(engine, &networks::find(engine, name)?))),
            ("DELETE", ["networks", name]) => networks::remove(engine, name),
            ("POST", ["networks", name, "connect"]) => networks::connect(engine, name, call).await,
            ("POST", ["networks", name, "disconnect"]) => networks::disconnect(engine, name, call).await,

            ("GET", ["volumes"]) => volumes::list(engine, &call),
            ("POST", ["volumes", "create"]) => volumes::create(engine, call).await,
            ("POST", ["volumes", "prune"]) => volumes::prune(engine, Filters::of(&call, &["all"])?).await,
            ("GET", ["volumes", name]) => volumes::inspect(engine, name).map(ok),
            ("DELETE", ["volumes", name]) => volumes::remove(engine, name).await,
            _ => refuse(engine, call).await,
        }
    })
}

async fn of_container(
    engine: &Arc<Engine>,
    container: Arc<Container>,
    rest: &[&str],
    call: Call,
) -> Result<Reply> {
    let changed = |has_changed| {
        http_io::status(if has_changed { StatusCode::NO_CONTENT } else { StatusCode::NOT_MODIFIED })
    };
    let (method, signal, seconds) =
        (call.method.clone(), call.text("signal").to_owned(), call.text("t").parse().ok());
    match (method.as_str(), rest) {
        ("GET", ["json"]) => Ok(ok(describe::container(engine, &container))),
        ("GET", ["logs"]) => Ok(streams::logs(&container, &call)),
        ("POST", ["attach"]) => streams::attach(engine, &container, call),
        ("POST", ["wait"]) => Ok(streams::wait(container, &call)),
        ("POST", ["resize"]) => streams::resize(&lock(&container.input).0, &call),
        ("POST", ["exec"]) => execs::create(engine, &container, call).await,
        ("PUT", ["archive"]) => archive::put(engine, &container, call).await,
        ("HEAD", ["archive"]) => archive::head(engine, &container, call.text("path").into()).await,
        ("GET", ["archive"]) => archive::get(engine, &container, call.text("path").into()).await,
        ("POST", ["start"]) => life::start(engine, &container).await.map(changed),
        ("POST", ["stop"]) => life::stop(engine, &container, &signal, seconds).await.map(changed),
        ("POST", ["restart"]) => life::restart(engine, &container, &signal, seconds).await.map(|()| done()),
        ("POST", ["kill"]) => {
            let number =
                if signal.is_empty() { Signal::KILL.number() } else { life::signal_number(&signal)? };
            life::signal(engine, &container, number).await.map(|()| done())
        }
        ("POST", [action @ ("pause" | "unpause")]) => {
            life::set_paused(engine, &container, *action == "pause").await.map(|()| done())
        }
        ("POST", ["rename"]) => {
            rename(engine, &container, call.text("name").trim_start_matches('/')).map(|()| done())
        }
        ("DELETE", []) => {
            let (is_forced, with_volumes) = (call.flag("force"), call.flag("v"));
            life::remove(engine, &container, is_forced, with_volumes).await.map(|()| done())
        }
        _ => refuse(engine, call).await,
    }
}

fn rename(engine: &Engine, container: &Container, name: &str) -> Result<()> {
    let state = lock(&engine.state);
    create::check_free(&state.containers, name)?;
    let old = std::mem::replace(&mut *lock(&container.name), name.into());
    container.change_addresses(|addresses| {
        addresses
            .networks
            .values_mut()
            .flatten()
            .filter(|known| **known == old)
            .for_each(|known| *known = name.into());
    });
    Ok(())
}

async fn prune(engine: &Engine, filters: Filters) -> Result<Reply> {
    let mut removed = Vec::new();
    for container in engine.containers() {
        if filters.admits_labels(&container.settings.labels)
            && life::remove(engine, &container, false, false).await.is_ok()
        {
            removed.push(container.id.clone());
        }
    }
    Ok(ok(json!({"ContainersDeleted": removed, "SpaceReclaimed": 0})))
}

async fn refuse(engine: &Engine, call: Call) -> Result<Reply> {
    let objection = Error::denied(format!(
        "{} {} is not served: this sandbox's engine only pulls and runs images. For a real engine, create a sandbox with the template `docker`",
        abridged(call.method.as_str(), 20),
        abridged(&call.path, 200)
    ));
    let request = DockerRequest { objection: Some(objection.clone()), ..engine.request(&call, None) };
    relay::drain(call.body).await;
    engine.admit(request).await.and(Err(objection))
}
