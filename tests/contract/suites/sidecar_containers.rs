//! The Docker Engine API inside a sandbox on each runtime, with `curl` as its client.

use serde_json::json;

use crate::cases;
use crate::harness::{Image, Layer, Registry, World};

fn a_container_runs_and_publishes_a_port(world: &World) {
    let registry = Registry::start(world);
    let (image, _) = registry.add("box:1", &Image::of([Layer::applets()]));
    world.write("site/index.html", "hello\n");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    let config = json!({
        "Image": image, "Cmd": ["httpd", "-f", "-p", "8000", "-h", "/site"],
        "HostConfig": {"Binds": ["/workspace/site:/site:ro"], "PortBindings": {"8000/tcp": [{"HostPort": "9000"}]}},
    });
    let script = format!(
        "set -e; api() {{ curl -sS --fail-with-body -X $1 -d \"$3\" \"http://${{DOCKER_HOST#tcp://}}/$2\" >&2; }}
        api POST 'images/create?fromImage={image}'; api POST 'containers/create?name=web' '{config}'; api POST containers/web/start
        until curl -s localhost:9000; do sleep 0.1; done; api DELETE 'containers/web?force=1'"
    );
    assert_eq!(sandbox.sh(&script), "hello\n");
}

cases! {
    a_container_runs_and_publishes_a_port [Registry, Curl],
}
