//! Services that each have an image, and a sandbox of their own.

use serde_json::{Value, json};

use crate::harness::{Image, Layer, Mcp, Registry, Sandbox, World, eventually, text};
use crate::{assert_mentions, cases};

const COMPOSE: &str = r#"
services:
  web:
    image: {web}
    environment: ["GREETING=${WORD:-hello}"]
    volumes: [./site:/var/www/site, data:/data]
    ports: ["9000:8080"]
    restart: always
  checker:
    image: {plain}
    command: sh -c 'wget -qO /tmp/seen http://web:8080/greeting && exec sleep 300'
    healthcheck: {test: [CMD, grep, -q, ., /tmp/seen]}
    depends_on: [web]
volumes: {data: }
"#;
/// As databases' images do, it prepares its files at the first start and then runs its arguments.
const ENTRY_POINT: &str = "mkdir -p /tmp/www; cd /tmp/www; test -e greeting || echo $GREETING >greeting; ln -sf /var/www/site .; exec \"$@\"";

/// The arguments of a `create` that takes the project's compose file.
fn set_up(world: &World, registry: &Registry) -> Value {
    let settings = json!({
        "Entrypoint": ["sh", "/enter"], "Cmd": ["httpd", "-f", "-p", "8080"], "ExposedPorts": {"8080/tcp": {}},
    });
    let (web, _) = registry
        .add("web:1", &Image { settings, ..Image::of([Layer::default().file("enter", ENTRY_POINT)]) });
    let (plain, _) = registry.add("plain:1", &Image::of([]));
    world.write("compose.yaml", COMPOSE.replace("{web}", &web).replace("{plain}", &plain));
    world.write("site/page", "from the project\n");
    json!({"workspace": ".", "compose": "compose.yaml", "template": plain, "name": "dev"})
}

fn get(sandbox: &Sandbox<'_>, place: &str) -> String {
    sandbox.sh(&format!("wget -Y off -qO- http://{place}"))
}

fn web_of<'a>(mcp: &'a Mcp, sandbox: &Sandbox<'_>) -> Sandbox<'a> {
    Sandbox::called(mcp, text(&sandbox.created["services"][1]["sandbox_id"]))
}

fn each_is_reached_by_name_from_its_own_sandbox_alone(world: &World) {
    let registry = Registry::start(world);
    let (request, mcp) = (set_up(world, &registry), world.mcp());
    let sandbox = mcp.create(request.clone());
    assert_mentions!(sandbox.created["warnings"], "services.web.restart");
    assert_eq!(sandbox.created["services"][1]["addresses"], json!(["web:8080", "localhost:9000"]));
    assert_eq!(
        get(&sandbox, "web:8080/greeting") + &get(&sandbox, "127.0.0.1:9000/site/page"),
        "hello\nfrom the project\n"
    );
    assert_mentions!(sandbox.sh("echo $no_proxy"), ",web");
    let exposed = sandbox.call("expose", json!({"port": 9000}));
    assert!(exposed["notes"].is_null(), "{exposed}");
    let url = exposed["url"].clone();
    assert_eq!(world.sh(&format!("curl -sf {}/greeting", text(&url))), "hello\n");

    let stranger = mcp.create(json!({"template": request["template"]}));
    stranger.fails("wget -Y off -T 5 -qO- http://web:8080/greeting");
    let web = web_of(&mcp, &sandbox);
    assert_eq!(web.listed()["service_of"], sandbox.id);
    assert_eq!(web.sh("ls /workspace; echo before >/tmp/www/greeting"), "");

    sandbox.call("snapshot", json!({"name": "one"}));
    let fork = mcp.create(json!({"from_snapshot": "one"}));
    web.sh("echo after >/tmp/www/greeting");
    assert_eq!([&sandbox, &fork].map(|one| get(one, "web:8080/greeting")), ["after\n", "before\n"]);
    sandbox.call("destroy", json!({}));
    assert_eq!(world.traces_of(&web.id), Vec::<String>::new());
}

fn their_files_last_with_a_persistent_sandbox(world: &World) {
    let registry = Registry::start(world);
    let (mut request, mcp) = (set_up(world, &registry), world.mcp());
    request["persistent"] = true.into();
    let sandbox = mcp.create(request);
    web_of(&mcp, &sandbox).sh("echo stored >/tmp/www/greeting");
    world.cli_ok(&["shutdown"]);
    world.cli_ok(&["template", "rm", &format!("{}/web:1", registry.host)]);
    drop(registry);
    assert_eq!(get(&sandbox, "web:8080/greeting"), "stored\n");
    sandbox.call("destroy", json!({}));
    assert_eq!(world.sh("ls ~/.local/state/fumehood/persistent/v1 2>/dev/null || true"), "");
}

fn the_file_gets_no_more_than_a_caller_would(world: &World) {
    let registry = Registry::start(world);
    let (request, mcp) = (set_up(world, &registry), world.mcp());
    let refusal = |code, service: &str| {
        world.write("compose.yaml", format!("services: {{a: {{{service}}}}}"));
        mcp.refusal(code, "create", request.clone())
    };
    let image = format!("image: '{}/plain:1'", registry.host);
    assert_mentions!(
        refusal("denied", &format!("{image}, privileged: true, volumes: ['~/.ssh:/s']")),
        "a.privileged",
        "~/.ssh"
    );
    assert_mentions!(refusal("invalid_argument", "image: ["), "compose.yaml", "line 1");
    assert_mentions!(refusal("approval_pending", "image: '127.0.0.1:1/other:1'"), "127.0.0.1:1/other:1");

    world.write(".env", "TOKEN=canary");
    world.write("../outside.env", "TOKEN=canary");
    let peek = format!(
        "{image}, env_file: [.env, ../outside.env], command: [sh, -c, 'echo \"[$$TOKEN${{HOME}}]\"; false']"
    );
    assert_mentions!(refusal("unavailable", &peek), "Its log ended:\n[]");
    eventually("none is left", || mcp.call("list", json!({}))["sandboxes"] == json!([]));
}

cases! {
    each_is_reached_by_name_from_its_own_sandbox_alone [Registry],
    their_files_last_with_a_persistent_sandbox [Registry],
    the_file_gets_no_more_than_a_caller_would [Registry],
}
