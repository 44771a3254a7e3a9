//! Engines that are set up wrongly, restart, or hold other containers.

use serde_json::{Value, json};

use crate::harness::{Image, Mcp, OwnEngine, Registry, World, docker, eventually, setting};
use crate::{assert_mentions, cases};

fn small_image(registry: &Registry) -> Value {
    json!({"template": registry.add("small:1", &Image::of([])).0})
}

fn gvisor() -> Value {
    json!({"runsc": {"path": "/usr/bin/runsc", "runtimeArgs": ["--network=none"]}})
}

fn an_engine_without_gvisor_is_refused_with_the_steps(world: &World) {
    let engine = OwnEngine::start(world, json!({}));
    let steps = ["apt-get install runsc", "runsc install"];
    assert_mentions!(engine.mcp(world).refusal("unavailable", "create", json!({})), steps[0], steps[1]);
    let report = engine.fumehood(world).arg("doctor").output().unwrap();
    assert_mentions!(String::from_utf8_lossy(&report.stdout), steps[0], steps[1]);
    assert!(!report.status.success());
}

fn runc_under_gvisors_name_is_found_out(world: &World) {
    let (registry, engine) =
        (Registry::start(world), OwnEngine::start(world, json!({"runsc": {"path": "runc"}})));
    assert_mentions!(
        engine.mcp(world).refusal("unavailable", "create", small_image(&registry)),
        "gVisor",
        "on Linux"
    );
    assert_eq!(engine.containers(), "");
}

fn a_restart_in_mid_command_is_reported_and_leaves_nothing(world: &World) {
    let (registry, mut engine) = (Registry::start(world), OwnEngine::start(world, gvisor()));
    let mcp = engine.mcp(world);
    let sandbox = mcp.create(small_image(&registry));
    let waiting = mcp.begin_call("exec", sandbox.with(json!({"command": "touch started; sleep 300"})));
    eventually("the command runs", || sandbox.sh("ls") == "started\n");
    engine.restart();
    assert_mentions!(mcp.finish_call(waiting).unwrap_err(), "unavailable: ", "the engine restarted");
    eventually("nothing is left", || {
        engine.containers().is_empty() && world.traces_of(&sandbox.id).is_empty()
    });
    assert_eq!(mcp.create(small_image(&registry)).sh("echo again"), "again\n");
}

fn the_next_daemon_removes_our_orphans_and_no_other_container(world: &World) {
    let (registry, socket) = (Registry::start(world), setting("DOCKER").unwrap());
    let mcp = world.mcp();
    let id = mcp.create(small_image(&registry)).id;
    let name = format!("fumehood-{id}");
    let image = docker(&socket, &["inspect", "--format", "{{.Image}}", &name]);
    let labels = ["--label", "fumehood.state=/another", "--label", &format!("fumehood.sandbox={id}")];
    let neighbour = docker(&socket, &[&["create"], &labels[..], &[&image, "sh"]].concat());
    // A paused guest cannot exit when its daemon dies.
    docker(&socket, &["pause", &name]);
    world.kill_daemon();
    eventually("the daemon is gone", || world.daemon().is_none());
    assert!(!world.traces_of(&id).is_empty());
    world.cli_ok(&["ls"]);
    eventually("the orphan is gone", || world.traces_of(&id).is_empty());
    assert_eq!(docker(&socket, &["rm", &neighbour]), neighbour);
}

fn an_image_that_only_the_engine_has_is_taken_from_there(world: &World) {
    let (registry, socket) = (Registry::start(world), setting("DOCKER").unwrap());
    let (image, _) = registry.add("local:1", &Image::marked("from the engine"));
    docker(&socket, &["pull", &image]);
    drop(registry);
    assert_eq!(world.mcp().create(json!({"template": image})).sh("cat /mark"), "from the engine");
    world.cli_ok(&["shutdown"]);
    world.cli_ok(&["template", "rm", &image]);
    assert_eq!(docker(&socket, &["rmi", &image]).lines().next(), Some(&*format!("Untagged: {image}")));
}

fn a_socket_that_is_dead_or_forbidden_is_explained(world: &World) {
    let socket = world.home.join("engine.sock");
    drop(std::os::unix::net::UnixListener::bind(&socket).unwrap());
    // Root may open any socket, unless it gives up that power.
    let is_root = rustix::process::geteuid().is_root();
    let mut command = world.command("setpriv");
    command.args(is_root.then_some("--bounding-set=-dac_override")).arg(crate::harness::binary()).arg("mcp");
    let mcp = Mcp::start(command.env("DOCKER_HOST", format!("unix://{}", socket.display())));
    assert_mentions!(mcp.refusal("unavailable", "create", json!({})), "engine.sock", "start Docker");
    world.sh("chmod 0 ../engine.sock");
    assert_mentions!(mcp.refusal("unavailable", "create", json!({})), "may not use its socket", "usermod");
}

cases! {
    an_engine_without_gvisor_is_refused_with_the_steps [OwnEngine],
    runc_under_gvisors_name_is_found_out [OwnEngine, Registry],
    a_restart_in_mid_command_is_reported_and_leaves_nothing [OwnEngine, Registry],
    the_next_daemon_removes_our_orphans_and_no_other_container [Registry],
    an_image_that_only_the_engine_has_is_taken_from_there [Registry],
    a_socket_that_is_dead_or_forbidden_is_explained,
}
