//! Secrets arrive where they are meant to, and are nowhere else.

use serde_json::json;

use super::network::{SOCKET, python};
use crate::harness::{Mcp, Site, World, text};
use crate::{assert_mentions, cases};

const API: &str = "https://api.example.test:{https}";

/// `more` are further keys of the one credential.
fn open(world: &World, more: &str) -> (Site, Mcp) {
    let site = Site::start(world);
    let allow = "network.allow = ['*.example.test:{https}', '*.example.test:{http}']";
    site.configure(world, &format!("{allow}\n[[credentials]]\nhost = 'api.example.test:{{https}}'\n{more}"));
    (site, Mcp::start(world.fumehood().arg("mcp").env("API_TOKEN", Site::TOKEN)))
}

fn last_login(site: &Site) -> serde_json::Value {
    site.seen().pop().unwrap()["headers"]["authorization"].take()
}

fn the_secret_arrives_and_is_nowhere_else(world: &World) {
    let (site, mcp) = open(world, "from_env = 'API_TOKEN'\nmethods = ['GET', 'POST']");
    let sandbox = mcp.sandbox();
    let bearer = format!("Bearer {}", Site::TOKEN);
    let mut shown = String::new();
    for flags in ["", "-H \"Authorization: Bearer $API_TOKEN\"", "--noproxy '*' --http1.1 -r 0-9 -b a=b"] {
        shown += &sandbox.sh(&site.fill(&format!("curl -sfi {flags} {API}/echo | tee -a kept")));
        assert_eq!(last_login(&site), bearer);
    }
    assert_mentions!(shown, "Bearer *****");
    assert!(
        !shown.contains("session=") && !json!(site.seen()).to_string().contains("a=b"),
        "no cookie passes"
    );
    assert_eq!(
        sandbox.sh(&site.fill(&format!("curl -sf '{API}/gzip?gzip'"))),
        format!("Bearer {}", "*".repeat(Site::TOKEN.len()))
    );
    assert_mentions!(sandbox.sh(&site.fill(&format!("curl -s '{API}/gzip?br'"))), "cannot be checked");
    assert_mentions!(python(&sandbox, &site.fill(SOCKET))["stdout"], "101 Bearer *****", "ping");

    let basic = sandbox.sh(&site.fill(&format!("curl -sfi -u user:$API_TOKEN {API}/echo")));
    let sent = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, format!("user:{}", Site::TOKEN));
    assert_eq!(last_login(&site), format!("Basic {sent}"));
    assert!(!basic.contains(&sent[12..24]), "{basic}");

    shown += &sandbox.exec("env; cat kept /proc/*/environ /tmp/.fumehood/*").to_string();
    sandbox.call("snapshot", json!({}));
    assert!(!shown.contains("CANARY"), "{shown}");
    assert_eq!(world.sh(&format!("grep -rl CANARY {} || true", world.state.display())), "");
    assert_mentions!(json!(world.audit()), r#""credentials":["API_TOKEN"]"#);
}

fn git_clones_with_a_secret_that_it_never_holds(world: &World) {
    let (site, mcp) = open(world, "from_env = 'API_TOKEN'\nheader = 'X-Unread'");
    world.sh("git init -q ../work; cd ../work; echo cloned >f; git add f; git commit -qm f; git clone -q --bare . ../site/r.git; git -C ../site/r.git update-server-info");
    let sandbox = mcp.sandbox();
    sandbox.fails(&site.fill(&format!("git clone -q {API}/private/r.git")));
    let clone = "git clone -q https://git:$API_TOKEN@api.example.test:{https}/private/r.git && cat r/f && ! grep -r CANARY r";
    assert_eq!(sandbox.sh(&site.fill(clone)), "cloned\n");
}

fn it_keeps_to_its_host_methods_and_paths(world: &World) {
    let (site, mcp) =
        open(world, "from_env = 'API_TOKEN'\nmethods = ['GET']\npaths = ['/v1/*', '/redirect']");
    let sandbox = mcp.sandbox();
    let with_token = "-H \"Authorization: Bearer $API_TOKEN\"";
    for elsewhere in [
        format!("{API}/v2/a"),
        format!("-d x {API}/v1/a"),
        format!("--path-as-is {API}/v1/../v2"),
        format!("{with_token} https://other.example.test:{{https}}/v1/a"),
        format!("{with_token} http://api.example.test:{{http}}/v1/a"),
        format!("{with_token} --location-trusted '{API}/redirect?https://other.example.test:{{https}}/v1/a'"),
    ] {
        sandbox.sh(&site.fill(&format!("curl -sf {elsewhere}")));
        assert!(!site.seen().pop().unwrap().to_string().contains("CANARY"), "{elsewhere}");
    }
    assert_mentions!(
        sandbox.exec(&site.fill(&format!("curl -s {with_token} {API}/v2/a")))["blocked"],
        "API_TOKEN is not sent"
    );
}

fn a_foreign_credential_is_not_let_through(world: &World) {
    let (site, mcp) = open(world, "from_env = 'API_TOKEN'\npaths = '/v1/*'");
    let sandbox = mcp.sandbox();
    for foreign in [
        "-H 'Authorization: Bearer theirs'",
        "-u them:theirs",
        "-H 'X-Api-Key: theirs'",
        "-G -d access_token=theirs",
    ] {
        for path in ["/v1/a", "/v2/a"] {
            assert_mentions!(
                sandbox.exec(&site.fill(&format!("curl -s {foreign} {API}{path}")))["blocked"],
                "only the user's own",
                "$API_TOKEN"
            );
        }
    }
    assert_eq!(site.seen(), [""; 0]);
}

fn files_and_commands_are_read_again_and_a_secret_file_is_never_copied(world: &World) {
    for source in ["from_file = '~/project/key'", "from_command = 'cat project/key'"] {
        world.write("key", "first-CANARY\n");
        let (site, mcp) = open(world, &format!("{source}\nmethods = 'POST'"));
        let (sandbox, get) = (
            mcp.create(json!({"workspace": "."})),
            site.fill(&format!("curl -s {API}/back -d first-CANARY")),
        );
        assert_eq!(sandbox.sh("ls").is_empty(), source.starts_with("from_file"));
        sandbox.sh(&get);
        assert_eq!(last_login(&site), "Bearer first-CANARY");
        world.write("key", "second-CANARY");
        crate::harness::eventually("the new one is sent", || {
            sandbox.sh(&get) == "************" && last_login(&site) == "Bearer second-CANARY"
        });
        std::fs::remove_file(world.project.join("key")).unwrap();
        crate::harness::eventually("its absence is told", || {
            sandbox.sh(&get).contains("is not to be had on the host")
        });
    }
}

fn a_variable_that_is_not_set_is_told_at_once(world: &World) {
    let (site, mcp) = open(world, "from_env = 'ABSENT_TOKEN'");
    let sandbox = mcp.sandbox();
    assert_mentions!(sandbox.created["warnings"], "ABSENT_TOKEN was not set");
    assert_mentions!(
        text(&sandbox.exec(&site.fill(&format!("curl -s {API}")))["stdout"]),
        "ABSENT_TOKEN was not set"
    );
    assert_eq!(site.seen(), [""; 0]);
}

fn plain_http_gets_a_secret_only_at_a_pinned_loopback_address(world: &World) {
    let site = Site::start(world);
    let credential = |host: &str| format!("[[credentials]]\nhost = '{host}'\nfrom_command = 'echo CANARY'\n");
    let allow = "network.allow = ['remote.test', 'api.example.test:{http}']\nnetwork.proxy = 'http://127.0.0.1:{http}'";
    site.configure(
        world,
        &format!("{allow}\n{}{}", credential("remote.test"), credential("api.example.test:{http}")),
    );
    world
        .mcp()
        .sandbox()
        .sh(&site.fill("curl -sf http://remote.test/ && curl -sf http://api.example.test:{http}/"));
    assert_eq!(
        Vec::from_iter(site.seen().iter().map(|seen| seen.to_string().contains("CANARY"))),
        [false, true]
    );
}

cases! {
    the_secret_arrives_and_is_nowhere_else [Curl, Python],
    git_clones_with_a_secret_that_it_never_holds [Git],
    it_keeps_to_its_host_methods_and_paths [Curl],
    a_foreign_credential_is_not_let_through [Curl],
    files_and_commands_are_read_again_and_a_secret_file_is_never_copied [Curl],
    a_variable_that_is_not_set_is_told_at_once [Curl],
    plain_http_gets_a_secret_only_at_a_pinned_loopback_address [Curl],
}
