//! A blocked registry names its preset, and one approval opens that in the running sandbox.

use serde_json::{Value, json};

use super::registries::{publish_package, publish_wheel};
use crate::harness::{Mcp, Sandbox, Served, Site, World, rust_toolchain};
use crate::{assert_mentions, cases};

const INSTALL: &str = "python3 -m pip install -q --no-cache-dir --target \"$(mktemp -d)\" greeter";
const GET_INDEX: &str = "curl -sf https://index.example.test:{https}/private/simple/greeter/";

fn wish(preset: &str) -> Value {
    json!({"host": preset, "reason": "to install"})
}

/// The user's pip is set to use the site, and the network is closed but for `config`.
fn with_index(world: &World, config: &str) -> Site {
    let site = Site::start(world);
    site.configure(world, config);
    publish_wheel(world, &site);
    site
}

fn blocked(sandbox: &Sandbox<'_>, site: &Site, command: &str) -> String {
    sandbox.exec(&site.fill(command))["blocked"].to_string()
}

/// Starts a client whose only `go` notes each call. Its registry is the user's, or without settings its default.
fn with_fake_go(world: &World) -> Mcp {
    let script = r#"#!/bin/sh
        echo >>~/asked; [ "$GOENV" = off ] && name=default || name=mirror
        echo "{\"GOPROXY\": \"https://$name.example.test\", \"GOSUMDB\": \"off\"}""#;
    world.write("../bin/go", script);
    world.sh("chmod +x ../bin/go");
    Mcp::start(world.fumehood().arg("mcp").env("PATH", format!("{}/bin:/usr/bin:/bin", world.home.display())))
}

fn one_approval_covers_a_whole_install_in_the_running_sandbox(world: &World) {
    let site = with_index(world, "");
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let other = mcp.sandbox();
    let direct = format!("{INSTALL} --retries 0 -i https://index.example.test:{{https}}/private/simple");
    assert_mentions!(blocked(&sandbox, &site, &direct), "call request_access with host `@pip`");
    sandbox.refusal("approval_pending", "request_access", wish("@pip"));
    assert_eq!((site.seen().len(), sandbox.sh("echo $PIP_INDEX_URL")), (0, "\n".into()));

    assert_mentions!(world.answer("approve"), "@pip", "downloads");
    sandbox.sh(INSTALL);
    assert_eq!(sandbox.call("request_access", wish("@pip")), json!({"granted": true}));
    assert_eq!((site.count("/files/greeter-1-py3-none-any.whl"), world.requests()), (1, vec![]));
    assert!(!sandbox.sh("env").contains("CANARY"));
    assert_mentions!(blocked(&sandbox, &site, &format!("{GET_INDEX} -d x")), "only downloads");
    assert_mentions!(blocked(&other, &site, GET_INDEX), "`@pip`");
}

fn always_remembers_the_preset_for_every_sandbox(world: &World) {
    let site = Site::start(world);
    site.configure(world, "");
    publish_package(world, &site);
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let other = mcp.sandbox();
    sandbox.refusal("approval_pending", "request_access", wish("@npm"));
    world.answer("approve --always");
    assert_mentions!(world.read("../.config/fumehood/config.toml"), "allow = [\"@npm\"]");
    for sandbox in [sandbox, other, mcp.sandbox()] {
        assert_eq!(sandbox.sh("npm install --silent greeter && node -r greeter -e ''"), "hello\n");
    }
}

fn the_managers_are_first_asked_at_a_refusal_and_tell_their_defaults_too(world: &World) {
    let site = Site::start(world);
    site.configure(world, "");
    let mcp = with_fake_go(world);
    let sandbox = mcp.sandbox();
    sandbox.sh("true");
    assert!(!world.home.join("asked").exists());
    for command in [
        "curl -s https://default.example.test",
        "curl -s https://mirror.example.test",
        "getent hosts mirror.example.test",
    ] {
        assert_mentions!(blocked(&sandbox, &site, command), "`@go`");
    }
    assert!(!blocked(&sandbox, &site, "curl -s https://other.example.test:{https}").contains('@'));
    assert_mentions!(
        blocked(&sandbox, &site, "curl -s -A cargo/1 https://files.example.test:{https}"),
        "If it holds",
        "`@cargo`"
    );
    assert_eq!((world.read("../asked"), site.seen().len()), ("\n\n".into(), 0));
}

fn nobody_is_asked_about_a_preset_that_could_open_nothing(world: &World) {
    let site = with_index(world, "network.deny = ['index.example.test']");
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    assert!(!blocked(&sandbox, &site, GET_INDEX).contains("@pip"));
    assert_mentions!(sandbox.refusal("denied", "request_access", wish("@pip")), "network.deny");

    site.configure(world, "");
    assert_mentions!(sandbox.refusal("not_found", "request_access", wish("@cargo")), "would allow nothing");
    for bad in ["@maven", "", "*"] {
        sandbox.refusal("invalid_argument", "request_access", wish(bad));
    }
    world.write("../managed.toml", "network.allow = ['@npm']");
    assert!(!blocked(&sandbox, &site, GET_INDEX).contains("@pip"));
    assert_mentions!(sandbox.refusal("denied", "request_access", wish("@pip")), "managed.toml");
    assert_eq!((world.requests(), site.seen()), (vec![], vec![]));
}

fn a_preset_within_the_ceiling_can_be_added_to_allow_hosts(world: &World) {
    let site = with_index(world, "network.allow = ['@pip']");
    let mcp = world.mcp();
    for ceiling in ["'@pip'", "'*.example.test:{https}'"] {
        world.write("../managed.toml", site.fill(&format!("network.allow = [{ceiling}]")));
        let sandbox = mcp.create(json!({"allow_hosts": []}));
        assert_mentions!(blocked(&sandbox, &site, GET_INDEX), "`@pip`");
        sandbox.refusal("approval_pending", "request_access", wish("@pip"));
        world.answer("approve");
        sandbox.sh(INSTALL);
    }
}

fn a_late_preset_adds_no_login_where_credentials_are_off(world: &World) {
    let site = with_index(world, "profile = 'explore'\nnetwork.use_credentials = false");
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    sandbox.refusal("approval_pending", "request_access", wish("@pip"));
    world.answer("approve");
    assert_mentions!(sandbox.sh(&site.fill(&GET_INDEX.replace("-sf", "-si"))), " 401");
}

fn a_remote_user_needs_an_approver_for_a_preset(world: &World) {
    let login = "team.logins = { 'index.example.test:{https}' = ['ada'] }";
    let site = with_index(world, &format!("approvals.wait_seconds = 0\n{login}"));
    let served = Served::start(world, &[]);
    let ada = served.user(world, "ada");
    let sandbox = ada.create(json!({}));
    let request =
        ada.request(&format!("POST {sandbox}/request_access")).header("content-type", "application/json");
    assert_mentions!(
        request.body(wish("@pip").to_string()).send().unwrap().text().unwrap(),
        "approval_pending"
    );
    assert_eq!(site.seen().len(), 0);
    world.answer("approve");
    ada.sh(&sandbox, INSTALL);
    assert_eq!(site.count("/files/greeter-1-py3-none-any.whl"), 1);
}

fn cargos_preset_keeps_a_config_that_is_there(world: &World) {
    let rust = rust_toolchain().unwrap();
    world.configure(&format!("host.show = [{rust:?}]"));
    let mirror =
        "source.crates-io.replace-with = 'ours'\nsource.ours.registry = 'sparse+https://index.example.test/'";
    world.write("../.cargo/config.toml", mirror);
    let mcp =
        Mcp::start(world.fumehood().arg("mcp").env("PATH", format!("{}/bin:/usr/bin:/bin", rust.display())));
    let with_own = mcp.sandbox();
    let without = mcp.sandbox();
    with_own.sh("mkdir -p ~/.cargo; echo '# own' >~/.cargo/config.toml");
    without.sh("rm -f ~/.cargo/config.toml");
    with_own.refusal("approval_pending", "request_access", wish("@cargo"));
    world.answer("approve --always");
    assert_eq!(with_own.sh("cat ~/.cargo/config.toml"), "# own\n");
    assert_mentions!(without.sh("cat ~/.cargo/config.toml"), "index.example.test");
}

fn uv_is_left_to_its_cache_and_nothing_is_sent(world: &World) {
    let site = with_index(world, "network.deny = ['denied.example.test']");
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let get = |flags: &str, host: &str| {
        format!("curl -si -A uv/1 {flags} https://{host}.example.test:{{https}}/a/")
    };
    let revalidate = get("-H 'If-None-Match: \"1\"'", "index");
    let result = sandbox.exec(&site.fill(&revalidate));
    assert_mentions!(result["stdout"].as_str().unwrap().to_lowercase(), " 304", "etag: \"1\"", "no-cache");
    assert_eq!(result["blocked"], json!([]));
    let record = world.events("call").into_iter().rfind(|record| record["tool"] == "egress").unwrap();
    assert_eq!(record["decision"], "deny");

    assert_mentions!(blocked(&sandbox, &site, &format!("{revalidate}; false")), "cache", "`@pip`");
    assert_mentions!(blocked(&sandbox, &site, &get("", "index")), "cache", "`@pip`");
    for refused in [get("-d x", "index"), get("", "denied"), revalidate.replace("uv/1", "other/1")] {
        assert_mentions!(sandbox.exec(&site.fill(&refused))["stdout"], " 403");
    }
    assert_eq!(site.seen().len(), 0);
}

cases! {
    one_approval_covers_a_whole_install_in_the_running_sandbox [Curl, Pip],
    always_remembers_the_preset_for_every_sandbox [Npm],
    the_managers_are_first_asked_at_a_refusal_and_tell_their_defaults_too [Curl],
    nobody_is_asked_about_a_preset_that_could_open_nothing [Curl, Pip],
    a_preset_within_the_ceiling_can_be_added_to_allow_hosts [Curl, Pip],
    a_late_preset_adds_no_login_where_credentials_are_off [Curl, Pip],
    a_remote_user_needs_an_approver_for_a_preset [Pip],
    cargos_preset_keeps_a_config_that_is_there [Cargo],
    uv_is_left_to_its_cache_and_nothing_is_sent [Curl, Pip],
}
