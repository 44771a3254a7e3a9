//! Uploads by real package managers, and other writes in the user's name.

use serde_json::json;

use crate::harness::{Image, Mcp, Registry, Sandbox, Site, World, rust_toolchain};
use crate::{assert_mentions, cases};

const REGISTRY: &str = "https://registry.example.test:{https}";

fn open(world: &World, config: &str) -> Site {
    let site = Site::start(world);
    site.configure(world, &format!("network.allow = ['*.example.test:{{https}}']\n{config}"));
    site
}

fn writes(site: &Site) -> usize {
    site.seen().iter().filter(|request| request["method"] != "GET" && request["method"] != "HEAD").count()
}

/// What the user is shown of a command's one write, which leaves only once they have approved it.
#[track_caller]
fn approved(world: &World, site: &Site, sandbox: &Sandbox<'_>, command: &str) -> String {
    let (before, call) = (writes(site), sandbox.begin(&site.fill(command)));
    world.request();
    assert_eq!(writes(site), before);
    let (shown, result) = (world.answer("approve"), sandbox.finish(call));
    assert_eq!((&result["exit_code"], writes(site)), (&json!(0), before + 1), "{result}");
    shown
}

fn npm_publish_asks(world: &World) {
    let (site, mcp) = (open(world, ""), world.mcp());
    world.write("package.json", r#"{"name": "@team/greeter", "version": "1.2.3"}"#);
    let publish = format!("npm publish --registry {REGISTRY}/npm/ --{}/npm/:_authToken=own", &REGISTRY[6..]);
    assert_mentions!(
        approved(world, &site, &mcp.create(json!({"workspace": "."})), &publish),
        "npm package `@team/greeter` `1.2.3`",
        "greeter-1.2.3.tgz"
    );
}

fn twine_upload_asks_and_its_second_try_is_the_same_upload(world: &World) {
    let (site, mcp) = (open(world, "approvals.wait_seconds = 0"), world.mcp());
    super::registries::publish_wheel(world, &site);
    world.sh("cp ../site/*.whl .");
    let sandbox = mcp.create(json!({"workspace": "."}));
    let upload = site.fill(&format!("twine upload -u a -p b --repository-url {REGISTRY}/legacy/ *.whl"));
    sandbox.fails(&upload);
    assert_eq!(writes(&site), 0);
    assert_mentions!(world.answer("approve"), "pypi package `greeter` `1`", "greeter-1-py3-none-any.whl");
    sandbox.sh(&upload);
    sandbox.fails(&upload);
    assert_eq!(writes(&site), 1);
}

fn cargo_publish_asks(world: &World) {
    let rust = rust_toolchain().unwrap();
    let site = open(world, &format!("host.show = [{rust:?}]"));
    world.write("../site/config.json", site.fill(&json!({"dl": REGISTRY, "api": REGISTRY}).to_string()));
    let mcp =
        Mcp::start(world.fumehood().arg("mcp").env("PATH", format!("{}/bin:/usr/bin:/bin", rust.display())));
    let sandbox = mcp.create(json!({"env": {"CARGO_PUBLISH_TIMEOUT": "0", "RUSTC_BOOTSTRAP": "1"}}));
    sandbox.sh("cargo init -q --vcs none --name app");
    let publish =
        format!("cargo publish -Zpublish-timeout --no-verify --token own --index sparse+{REGISTRY}/files/");
    assert_mentions!(approved(world, &site, &sandbox, &publish), "cargo package `app` `0.1.0`");
}

fn an_image_asks_once_up_to_its_tag(world: &World) {
    let (site, mcp) = (open(world, "approvals.wait_seconds = 0"), world.mcp());
    let sandbox = mcp.sandbox();
    let send = |method: &str, path: &str| {
        site.fill(&format!("curl -sf -X {method} -d x {REGISTRY}/v2/team/app/{path}"))
    };
    sandbox.fails(&send("POST", "blobs/uploads/"));
    assert_mentions!(world.answer("approve"), "oci package `team/app`");
    sandbox.sh(&[send("POST", "blobs/uploads/"), send("PUT", "blobs/uploads/1"), send("PUT", "manifests/1")]
        .join(" && "));
    sandbox.fails(&send("PUT", "manifests/2"));
    assert_eq!(writes(&site), 3);
}

fn replacing_an_images_tag_asks_each_time(world: &World) {
    let (registry, mcp) = (Registry::start(world), world.mcp());
    let host = registry.host.replace("127.0.0.1", "images.test");
    world.configure(&format!(
        "approvals.wait_seconds = 0\nnetwork = {{ allow = ['{host}'], resolve = {{ 'images.test' = '127.0.0.1' }} }}"
    ));
    for name in ["old", "new"] {
        registry.add(&format!("app:{name}"), &Image::marked(name));
    }
    let sandbox = mcp.sandbox();
    let (url, kind) =
        (format!("http://{host}/v2/app/manifests"), "application/vnd.oci.image.manifest.v1+json");
    sandbox.sh(&format!("curl -sf -H 'Accept: {kind}' -o manifest {url}/new"));
    let tag = |name: &str| {
        format!("curl -sf -X PUT -H 'Content-Type: {kind}' --data-binary @manifest {url}/{name}")
    };
    sandbox.fails(&tag("first"));
    world.answer("approve --sandbox");
    sandbox.sh(&["first", "second", "first"].map(tag).join(" && "));
    sandbox.fails(&tag("old"));
    assert_eq!(world.request()["choices"], json!(["once"]));
    assert_mentions!(world.answer("approve"), "replaces the image that the tag `old`");
    sandbox.sh(&tag("old"));
}

fn an_approved_deletion_covers_no_other_query(world: &World) {
    let credential =
        "credentials = [{ host = 'registry.example.test:{https}', from_command = 'echo CANARY' }]";
    let (site, mcp) = (open(world, &format!("approvals.wait_seconds = 0\n{credential}")), world.mcp());
    let sandbox = mcp.sandbox();
    let delete = |id: u8| site.fill(&format!("curl -sf -X DELETE '{REGISTRY}/items?id={id}'"));
    sandbox.fails(&delete(1));
    world.answer("approve --sandbox");
    sandbox.sh(&delete(1));
    sandbox.fails(&delete(2));
    assert_eq!(writes(&site), 1);
}

fn a_write_asks_only_if_it_carries_a_credential_that_is_not_for_writes(world: &World) {
    let site = open(
        world,
        "credentials = [
            { host = 'api.example.test:{https}', from_command = 'echo CANARY' },
            { host = 'model.example.test:{https}', from_command = 'echo CANARY', methods = 'POST' },
        ]",
    );
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    for unasked in ["https://api", "-d x https://model", "-d x https://open"] {
        sandbox.sh(&site.fill(&format!("curl -sf {unasked}.example.test:{{https}}/")));
    }
    let write = r#"curl -sf -d $'title=\e[2J' 'https://api.example.test:{https}/issues?PRIVATE'"#;
    assert_mentions!(
        approved(world, &site, &sandbox, write),
        "POST https://api.",
        r"`title=\u{1b}[2J`",
        "`PRIVATE`"
    );
    assert_eq!(world.events("approval_requested").len(), 1);
    assert!(!json!(world.events("approval_requested")).to_string().contains("PRIVATE"));
}

fn a_rule_asks_about_a_request(world: &World) {
    let site = open(world, "rules = [{ method = 'DELETE', action = 'ask', reason = 'it is final' }]");
    let delete = format!("curl -sf -X DELETE {REGISTRY}/a");
    assert_mentions!(approved(world, &site, &world.mcp().sandbox(), &delete), "DELETE ", "it is final");
}

cases! {
    replacing_an_images_tag_asks_each_time [Curl, Registry],
    an_approved_deletion_covers_no_other_query [Curl],
    npm_publish_asks [Npm],
    twine_upload_asks_and_its_second_try_is_the_same_upload [Twine],
    cargo_publish_asks [Cargo],
    an_image_asks_once_up_to_its_tag [Curl],
    a_write_asks_only_if_it_carries_a_credential_that_is_not_for_writes [Curl],
    a_rule_asks_about_a_request [Curl],
}
