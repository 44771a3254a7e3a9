//! The two phases, and the cache between them.

use serde_json::json;

use super::registries::publish_wheel;
use crate::harness::{Mcp, Site, World};
use crate::{assert_mentions, cases};

const FETCH: &str = "curl -sSf http://setup.example.test:{http}/fetch";

fn open(world: &World, config: &str) -> (Site, Mcp) {
    let site = Site::start(world);
    site.configure(world, &format!("network.setup_allow = ['setup.example.test:{{http}}']\n{config}"));
    (site, Mcp::start(world.fumehood().arg("mcp").env("API_TOKEN", Site::TOKEN)))
}

/// A project installs what it needs, calls an API with a token that it cannot read, and has no other way out.
fn a_project_installs_then_calls_an_api_and_every_other_road_is_closed(world: &World) {
    let site = Site::start(world);
    publish_wheel(world, &site);
    world.write("../site/answer", "42");
    world.write("requirements.txt", "greeter");
    let app = "import greeter, os, urllib.request as r
request = r.Request('https://api.example.test:{https}/private/answer', headers=dict(Authorization='Bearer ' + os.environ['API_TOKEN']))
print(greeter.WORD, r.urlopen(request).read().decode(), os.environ['API_TOKEN'])";
    world.write("app.py", site.fill(app));
    let config = "setup = ['python3 -m venv .venv && .venv/bin/pip install -q -r requirements.txt']
        network.setup_allow = ['@pip']\nnetwork.allow = ['api.example.test:{https}']
        credentials = [{ host = 'api.example.test:{https}', from_env = 'API_TOKEN', methods = 'GET' }]";
    site.configure(world, config);
    let mcp = Mcp::start(world.fumehood().arg("mcp").env("API_TOKEN", Site::TOKEN));
    let sandbox = mcp.create(json!({"workspace": "."}));
    assert_eq!(sandbox.sh(".venv/bin/python app.py"), "hello 42 fumehood_placeholder_api_token\n");

    let before = site.seen();
    for road in [
        "curl -sf https://index.example.test:{https}/files/simple/greeter/",
        "curl -sf https://files.example.test:{https}/",
        "curl -sf http://api.example.test:{http}/",
        "curl -sf -H 'Host: files.example.test' https://api.example.test:{https}/",
        "curl -sf -u them:theirs https://api.example.test:{https}/",
        "curl -sf http://127.0.0.1:{http}/",
        "curl -sf --noproxy '' http://127.0.0.1:{http}/",
        "exec 3<>/dev/tcp/api.example.test/{echo} && echo data >&3 && read <&3",
        "getent hosts data.example.test",
    ] {
        sandbox.fails(&site.fill(road));
    }
    assert_eq!(site.seen(), before);
}

fn nothing_of_the_set_up_is_left_but_its_files(world: &World) {
    let config = format!(
        "setup = ['{FETCH} >fetched; echo $API_TOKEN$CALLERS >~/seen', 'setsid sleep 300 &']
        network.allow = ['api.example.test:{{http}}']
        [[credentials]]\nhost = 'setup.example.test:{{http}}'\nfrom_env = 'API_TOKEN'\nphase = 'setup'
        [[credentials]]\nhost = 'api.example.test:{{http}}'\nfrom_env = 'API_TOKEN'\nphase = 'setup'"
    );
    let (site, mcp) = open(world, &config);
    let sandbox = mcp.create(json!({"env": {"CALLERS": " own"}}));
    assert_mentions!(site.seen()[0], Site::TOKEN);
    assert_eq!(
        sandbox.sh("grep -c 'Bearer [*]' fetched; cat ~/seen; echo $API_TOKEN"),
        "1\nfumehood_placeholder_api_token\n\n"
    );
    assert_eq!(sandbox.sleepers(300), 0);
    sandbox.fails(&site.fill(FETCH));
    sandbox.sh(&site.fill("curl -sf http://api.example.test:{http}/"));
    assert!(!site.seen()[1].to_string().contains("CANARY"));
    crate::harness::eventually("one sandbox is left", || {
        mcp.call("list", json!({}))["sandboxes"].as_array().unwrap().len() == 1
    });
}

fn a_caller_cannot_get_the_rights_of_the_set_up(world: &World) {
    let (site, mcp) = open(world, "setup = ['test ! -e planted || . ./planted']");
    let refusal =
        mcp.refusal("invalid_argument", "create", json!({"setup": ["echo so far", site.fill(FETCH)]}));
    assert_mentions!(refusal, "exited with 22", "is not allowed", "403");
    let sandbox = mcp.create(json!({"env": {"BASH_ENV": format!("$({})", site.fill(FETCH))}}));
    sandbox.call("write_file", json!({"path": "planted", "content": site.fill(FETCH)}));
    sandbox.call("snapshot", json!({"name": "planted"}));
    mcp.create(json!({"from_snapshot": "planted"}));
    assert_eq!(site.seen(), [""; 0]);

    let cached = mcp.call("list", json!({}))["snapshots"][0]["name"].clone();
    mcp.call("destroy", json!({"snapshot_id": cached}));
    sandbox.refusal("invalid_argument", "snapshot", json!({"name": cached}));
    world.configure("rules = [{ command = 'rm *', action = 'deny' }]");
    mcp.refusal("denied", "create", json!({"setup": ["rm -f x"]}));
}

fn the_result_is_cached_until_an_input_changes(world: &World) {
    let (site, mcp) = open(world, &format!("setup = ['{FETCH} && cp input made']"));
    let made = |input: &str| {
        world.write("input", input);
        let sandbox = mcp.create(json!({"workspace": ".", "setup": "cat made made >twice"}));
        format!("{} {}", sandbox.sh("cat twice"), site.count("/fetch"))
    };
    assert_eq!([made("a"), made("a"), made("b"), made("a")], ["aa 1", "aa 1", "bb 2", "aa 2"]);
    world.cli_ok(&["shutdown"]);
    assert_eq!((world.cli_ok(&["run", "cat made"]), site.count("/fetch")), ("a".into(), 2));
    site.configure(world, &format!("network.setup_allow = ['setup.example.test:{{http}}']\nsetup = ['{FETCH} && cp input made']\nrules = [{{ url_path = '/fetch', action = 'deny' }}]"));
    mcp.refusal("unavailable", "create", json!({"workspace": "."}));
}

fn named_inputs_keep_the_cache_through_other_edits(world: &World) {
    let (site, mcp) = open(
        world,
        &format!(
            "setup = ['{FETCH} && find . -type f >~/saw && echo built >>deps/lock']\nsetup_inputs = ['lock']"
        ),
    );
    world.write("deps/lock", "");
    for source in ["old", "new"] {
        world.write("deps/source", source);
        assert_eq!(
            mcp.create(json!({"workspace": "."})).sh("cat ~/saw deps/*"),
            format!("./deps/lock\nbuilt\n{source}")
        );
    }
    assert_eq!(site.count("/fetch"), 1);
}

fn an_edit_of_what_is_no_input_keeps_the_cache(world: &World) {
    let (site, mcp) =
        open(world, &format!("setup = ['{FETCH} && find . -maxdepth 1 -type f | sort | xargs cat >~/saw']"));
    world.sh("git init -q; echo 1 >input; echo old >README.md; echo gone >NOTES.md; git add -A; git commit -qm one");
    assert_eq!(mcp.on_project().sh("cat ~/saw README.md; git status --porcelain"), "gone\nold\n1\nold\n");
    world.sh("echo new >README.md; rm NOTES.md; git commit -qam two");
    let sandbox = mcp.on_project();
    assert_eq!(
        sandbox.sh("cat README.md; ls; git status --porcelain; git log --format=%s"),
        "new\nREADME.md\ninput\ntwo\none\n"
    );
    assert_eq!((sandbox.changed().len(), site.count("/fetch")), (0, 1));
    world.write("input", "2");
    mcp.on_project();
    assert_eq!(site.count("/fetch"), 2);
}

fn a_file_that_the_set_up_changes_is_an_input(world: &World) {
    let (site, mcp) = open(world, &format!("setup = ['{FETCH} && sed -i s/^/made-/ $(ls | tail -n 1)']"));
    world.write("NOTES.md", "notes\n");
    for (text, runs) in [("old", 1), ("old", 1), ("new", 2)] {
        world.write("README.md", text);
        assert_eq!(
            (mcp.on_project().sh("cat *.md"), site.count("/fetch")),
            (format!("notes\nmade-{text}"), runs)
        );
    }
}

fn a_failure_makes_no_sandbox_and_is_not_cached(world: &World) {
    let (site, mcp) = open(world, &format!("setup = ['{FETCH} >/dev/null; echo last words >&2; exit 3']"));
    for _ in 0..2 {
        assert_mentions!(
            mcp.refusal("unavailable", "create", json!({"name": "n"})),
            "exited with 3",
            "last words",
            "config.toml"
        );
    }
    let listing = mcp.call("list", json!({}));
    assert_eq!(
        (&listing["sandboxes"], &listing["snapshots"], site.count("/fetch")),
        (&json!([]), &json!([]), 2)
    );
}

cases! {
    a_project_installs_then_calls_an_api_and_every_other_road_is_closed [Curl, Pip],
    nothing_of_the_set_up_is_left_but_its_files [Curl],
    a_caller_cannot_get_the_rights_of_the_set_up [Curl],
    the_result_is_cached_until_an_input_changes [Curl],
    named_inputs_keep_the_cache_through_other_edits [Curl],
    an_edit_of_what_is_no_input_keeps_the_cache [Curl, Git],
    a_file_that_the_set_up_changes_is_an_input [Curl],
    a_failure_makes_no_sandbox_and_is_not_cached [Curl],
}
