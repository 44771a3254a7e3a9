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

fn a_volume_passes_from_one_container_to_the_next(world: &World) {
    let registry = Registry::start(world);
    let (image, _) = registry.add("box:1", &Image::of([Layer::applets()]));
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let config = |line: &str| json!({"Image": image, "Cmd": ["sh", "-c", line], "Tty": true, "HostConfig": {"Binds": ["v:/data"]}});
    let script = format!(
        r#"set -e; api() {{ curl -sS --fail-with-body -X $1 -d "$3" "http://${{DOCKER_HOST#tcp://}}/$2"; }}
        run() {{ api POST containers/$1/start; api POST containers/$1/wait >&2; }}
        {{ api POST 'images/create?fromImage={image}'; api POST containers/create?name=a '{}'; api POST containers/create?name=b '{}'; }} >&2
        run a; run b; run a; api GET containers/a/logs?stdout=1; api GET containers/b/logs?stdout=1"#,
        config("echo a: /data/*; touch /data/a"),
        config("echo b: /data/*; mv /data/a /data/b"),
    );
    assert_eq!(sandbox.sh(&script), "a: /data/*\r\na: /data/b\r\nb: /data/a\r\n");
}

cases! {
    a_volume_passes_from_one_container_to_the_next [Registry, Curl],
    a_container_runs_and_publishes_a_port [Registry, Curl],
}
