//! What only the Docker runtime has, and the choice between it and the others.

use serde_json::{Value, json};

use crate::harness::{Mcp, World, docker, setting};
use crate::{assert_mentions, cases};

fn on_auto(world: &World) -> std::process::Command {
    let mut command = world.fumehood();
    command.arg("mcp").env("FUMEHOOD_RUNTIME", "auto");
    command
}

fn a_container_is_gvisor_and_has_nothing_of_the_host(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    assert_eq!([&sandbox.created["runtime"], &sandbox.created["isolation"]], ["docker", "user-kernel"]);
    assert_ne!(sandbox.sh("uname -r"), world.sh("uname -r"));
    let name = format!("fumehood-{}", sandbox.id);
    let found = docker(&setting("DOCKER").unwrap(), &["inspect", "--format", "{{json .}}", &name]);
    let found: Value = serde_json::from_str(&found).unwrap();
    let expected = json!({
        "Runtime": "runsc", "NetworkMode": "none", "Privileged": false, "CapDrop": ["ALL"], "Binds": null,
        "SecurityOpt": ["no-new-privileges"], "AutoRemove": true, "PidMode": "",
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&found["HostConfig"][key], value, "{key}");
    }
    assert_eq!(found["Mounts"], json!([]));
    assert_eq!(found["Config"]["Labels"]["fumehood.sandbox"], sandbox.id);
}

fn auto_takes_the_strongest_that_is_ready_and_never_goes_below_the_floor(world: &World) {
    let mcp = Mcp::start(&mut on_auto(world));
    let engineless =
        Mcp::start(on_auto(world).env("DOCKER_HOST", format!("unix://{}/absent", world.home.display())));
    let runtime = |mcp: &Mcp, arguments| mcp.call("create", arguments)["runtime"].clone();
    assert_eq!(runtime(&mcp, json!({})), "docker");
    assert_eq!(runtime(&mcp, json!({"template": "host"})), "embedded");
    assert_mentions!(
        engineless.call("create", json!({})),
        r#""runtime":"embedded""#,
        "has no gVisor",
        "/absent"
    );
    assert_eq!(mcp.call("create", json!({"runtime": "docker-runc"}))["isolation"], "shared-kernel");

    world.configure("min_isolation = 'user-kernel'");
    assert_eq!(runtime(&mcp, json!({})), "docker");
    mcp.refusal("denied", "create", json!({"runtime": "docker-runc"}));
    mcp.refusal("unavailable", "create", json!({"template": "host"}));
    assert_mentions!(engineless.refusal("unavailable", "create", json!({})), "/absent", "start Docker");
}

fn a_snapshot_moves_between_runtimes(world: &World) {
    let mcp = Mcp::start(&mut on_auto(world));
    let hop = |from: &crate::harness::Sandbox<'_>, mut to: Value| {
        to["from_snapshot"] = from.call("snapshot", json!({}))["snapshot_id"].clone();
        mcp.create(to)
    };
    let host = mcp.create(json!({"template": "host"}));
    host.sh("echo work >w; chmod 750 w; ln -s w link; echo home >~/h");
    let gvisor = hop(&host, json!({"runtime": "docker"}));
    gvisor.sh("echo system >/opt/s; rm /etc/issue");
    let embedded = hop(&gvisor, json!({"runtime": "embedded"}));
    assert_eq!(embedded.sh("test ! -e /etc/issue && cat link ~/h /opt/s"), "work\nhome\nsystem\n");
    let back = hop(&embedded, json!({"template": "host"}));
    assert_mentions!(back.created["warnings"], "another image");
    assert_eq!(back.sh("cat link ~/h; stat -c %a w"), "work\nhome\n750\n");
}

fn a_container_that_someone_removes_is_reported(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let waiting = mcp.begin_call("exec", sandbox.with(json!({"command": "sleep 300"})));
    crate::harness::eventually("the command runs", || sandbox.sleepers(300) == 1);
    docker(&setting("DOCKER").unwrap(), &["rm", "--force", &format!("fumehood-{}", sandbox.id)]);
    assert_mentions!(mcp.finish_call(waiting).unwrap_err(), "container stopped");
    sandbox.refusal("not_found", "exec", json!({"command": "true"}));
}

fn doctor_starts_gvisor_for_real(world: &World) {
    assert_mentions!(world.cli_ok(&["doctor"]), "found gVisor as its kernel");
}

cases! {
    a_container_is_gvisor_and_has_nothing_of_the_host,
    auto_takes_the_strongest_that_is_ready_and_never_goes_below_the_floor,
    a_snapshot_moves_between_runtimes,
    a_container_that_someone_removes_is_reported,
    doctor_starts_gvisor_for_real,
}
