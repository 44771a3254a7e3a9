//! Several users on one server: their tokens, their roles, and what they may see and use.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::harness::{Image, Registry, Rest, Served, Site, World, binary, eventually, text};
use crate::{assert_mentions, cases, checkout};

fn mcp(user: &Rest, session: Option<&str>, method: &str, params: Value) -> reqwest::blocking::Response {
    let message = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
    let request = user.request("POST /mcp").header("accept", "application/json, text/event-stream");
    let request = session.into_iter().fold(request, |request, id| request.header("mcp-session-id", id));
    request.header("content-type", "application/json").body(message.to_string()).send().unwrap()
}

fn another_users_id_gets_the_answer_of_one_that_never_was(world: &World) {
    let served = Served::start(world, &[]);
    let (ada, bob) = (served.user(world, "ada"), served.user(world, "bob"));
    let mut bobs_events = bob.events("GET /v1/events?after=0&overview=true", Value::Null);
    let sandbox = ada.create(json!({"name": "dev", "persistent": true}));
    ada.sh(&sandbox, "echo CANARY");
    let snapshot = ada.call(&format!("POST {sandbox}/snapshot"), Value::Null)["snapshot_id"].take();
    let id = sandbox.rsplit('/').next().unwrap();

    let document = Rest::new(&served.url, "none").get("/v1/openapi.json");
    let bodies = json!({
        "exec": {"command": "true"}, "exec_stream": {"command": "true"}, "process": {"action": "list"}, "run_code": {"code": "1"},
        "read_file": {"path": "a"}, "write_file": {"path": "a", "content": ""}, "expose": {"port": 80},
        "edit_file": {"path": "a", "old_text": "a", "new_text": "b"}, "request_access": {"host": "example.com", "reason": "to see"},
    });
    for (path, methods) in
        document["paths"].as_object().unwrap().iter().filter(|(path, _)| path.contains("{sandbox_id}"))
    {
        for (method, operation) in
            methods.as_object().unwrap().iter().filter(|(_, one)| one["x-roles"][0] == "agent")
        {
            let line = format!(
                "{} {}",
                method.to_uppercase(),
                path.replace("{process_id}", "p1").replace("/file", "/file?path=a")
            );
            let [real, absent] = [id, "sb_000000000000"].map(|id| {
                let body = bodies[text(&operation["operationId"])].clone();
                bob.refused(404, &line.replace("{sandbox_id}", id), body).to_string().replace(id, "ID")
            });
            assert_eq!(real, absent);
        }
    }
    bob.refused(404, "POST /v1/sandboxes", json!({"from_snapshot": snapshot}));
    bob.refused(404, &format!("DELETE /v1/snapshots/{}", text(&snapshot)), Value::Null);
    served.rest().refused(404, &format!("GET {sandbox}"), Value::Null);
    bob.create(json!({"name": "dev"}));
    let listing = bob.get("/v1/sandboxes");
    assert_eq!(
        (&listing["sandboxes"][0]["project"], &listing["sandboxes"][1], &listing["snapshots"]),
        (&json!("user:bob"), &Value::Null, &json!([]))
    );
    let end = bobs_events
        .find(|(_, data)| data["event"] == "started" || data.to_string().contains("user:ada"))
        .unwrap();
    assert_eq!(end.1["project"], "user:bob");

    // A user's tokens share their sandboxes, and their MCP sessions are their own.
    let hello = json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}});
    let begun = mcp(&served.user(world, "laptop --user ada"), None, "initialize", hello);
    let session = begun.headers()["mcp-session-id"].to_str().ok();
    assert_mentions!(mcp(&ada, session, "tools/call", json!({"name": "list"})).text().unwrap(), id);
    assert_eq!(mcp(&bob, session, "tools/call", json!({"name": "list"})).status(), 404);
}

fn a_remote_caller_names_no_folder_of_the_servers(world: &World) {
    world.write("compose.yaml", "services: {}");
    world.configure("workspace.roots = ['~/project']");
    let (served, project) =
        (Served::start(world, &["--behind-tls-proxy"]), world.project.display().to_string());
    for user in [served.user(world, "ada"), served.rest()] {
        for arguments in [
            json!({"workspace": "."}),
            json!({"workspace": project}),
            json!({"workspace": project, "workspace_mode": "mount"}),
            json!({"workspace": "/absent"}),
            json!({"compose": "compose.yaml"}),
            json!({"template": "devcontainer"}),
        ] {
            assert_mentions!(
                user.refused(403, "POST /v1/sandboxes", arguments),
                "cannot name the server's folders",
                "upload"
            );
        }
    }
    assert_eq!(world.requests(), [Value::Null; 0]);
}

fn a_user_gets_only_the_operators_secrets_that_name_them(world: &World) {
    let site = Site::start(world);
    super::registries::publish_wheel(world, &site);
    let config = |users: &str| {
        format!(
            "network.allow = ['@pip', 'api.example.test:{{https}}']
            env = {{ DATABASE = 'CANARY' }}
            team = {{ env.DATABASE = [{users}], logins = {{ 'index.example.test:{{https}}' = [{users}] }} }}
            credentials = [{{ host = 'api.example.test:{{https}}', from_env = 'API_TOKEN', users = [{users}] }}]"
        )
    };
    site.configure(world, &config("'ada'"));
    world.write("../.cargo/config.toml", "[build]\njobs = 1");
    world.write("../.cargo/registry/cache/private/CANARY.crate", "");
    let mut server = world.fumehood();
    server.env("API_TOKEN", Site::TOKEN);
    let served = Served::by(world, server, &[]);
    let probe = site.fill(&format!(
        "for at in api.example.test:{{https}}/private/simple index.example.test:{{https}}/private/simple; do
            curl -so /dev/null -w '%{{http_code}} ' https://$at/greeter/; done
        env | grep -c -e ^DATABASE= -e ^API_TOKEN=; find {}/.cargo ~/.cargo -type f -name '[cC]*' 2>/dev/null | wc -l",
        world.home.display()
    ));
    let [ada, bob] = ["ada", "bob"].map(|name| served.user(world, name));
    let [adas, bobs] = [&ada, &bob].map(|user| user.create(json!({})));
    assert_eq!(ada.sh(&adas, &probe), "200 200 2\n0\n");
    assert_eq!(bob.sh(&bobs, &probe), "401 401 0\n0\n");
    assert_mentions!(served.rest().sh(&served.rest().create(json!({})), &probe), "200 200 2\n");

    site.configure(world, &config(""));
    assert_mentions!(ada.sh(&adas, &probe), "401 401 ");
    site.configure(world, &config("'role:agent'"));
    assert_eq!(bob.sh(&bob.create(json!({})), &probe), "200 200 2\n0\n");
}

fn a_service_with_a_secret_starts_only_for_its_users(world: &World) {
    world.configure(
        "team.services.db = ['ada']
        services.db = { command = 'echo $DB_PASSWORD >/tmp/seen', env = { DB_PASSWORD = 'CANARY' }, once = true }",
    );
    let served = Served::by(world, world.fumehood(), &[]);
    for (name, seen) in [("ada", "CANARY\n"), ("bob", "")] {
        let user = served.user(world, name);
        assert_eq!(user.sh(&user.create(json!({})), "cat /tmp/seen 2>/dev/null; true"), seen);
    }
}

fn a_private_image_is_only_for_users_who_may_use_its_login(world: &World) {
    let registry = Registry::with_login(world, "user", "CANARY");
    let (image, host) = (registry.add("app:1", &Image::marked("private")).0, &registry.host);
    world.configure(&format!("images.allow = ['{host}/*']\nteam.logins = {{ '{host}' = ['ada'] }}"));
    let logins = json!({"auths": {host: {"auth": BASE64_STANDARD.encode("user:CANARY")}}});
    world.write("../.docker/config.json", logins.to_string());
    let mut server = world.fumehood();
    server.env("FUMEHOOD_IMAGES", world.home.join("images"));
    let served = Served::by(world, server, &[]);
    let [ada, bob] = ["ada", "bob"].map(|name| served.user(world, name));
    // The second time, the library has the image.
    for _ in 0..2 {
        assert_mentions!(bob.refused(403, "POST /v1/sandboxes", json!({"template": image})), "team.logins");
        assert_eq!(ada.sh(&ada.create(json!({"template": image})), "cat /mark"), "private");
    }
}

fn a_token_is_stored_hashed_and_ends_with_its_streams(world: &World) {
    let served = Served::start(world, &[]);
    let (ada, brief) = (served.user(world, "ada"), served.user(world, "brief --expires 3s"));
    assert_eq!(brief.get("/v1/whoami")["project"], "user:brief");
    let sandbox = ada.create(json!({}));
    ada.sh(&sandbox, &format!("echo {}", brief.token));
    world.sh(&format!(
        "cd ~/.local/state/fumehood; ! grep -rqF -e {} -e {} audit tokens state.db* ~/serve.log",
        ada.token, brief.token
    ));
    assert_mentions!(world.cli_err(&["token", "create", "ada"]), "conflict: ");

    let (events, output) = (
        ada.events("GET /v1/events", Value::Null),
        ada.events(&format!("POST {sandbox}/exec/stream"), json!({"command": "sleep 601"})),
    );
    world.cli_ok(&["token", "revoke", "ada"]);
    ada.refused(401, "GET /v1/whoami", Value::Null);
    assert!(events.chain(output).all(|(name, _)| name != "exit"));
    std::thread::sleep(Duration::from_secs(2));
    assert_mentions!(brief.refused(401, "GET /v1/whoami", Value::Null), "expired");
    assert_mentions!(world.cli_ok(&["token", "ls"]), "brief", "expired");
    assert_mentions!(world.cli_ok(&["audit", "show"]), "token");
    served.user(world, "brief").get("/v1/sandboxes");
}

fn who_runs_cannot_approve_and_who_approves_cannot_run(world: &World) {
    world.configure("rules = [{ action = 'ask', command = 'touch *' }]");
    let served = Served::start(world, &["--trust-dialogs"]);
    let [ada, bob, boss, monitor] =
        ["ada", "bob", "boss --role approver", "eye --role monitor"].map(|words| served.user(world, words));
    let sandbox = ada.create(json!({}));
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| ada.sh(&sandbox, "touch a; echo done"));
        let answer = format!("POST /v1/approvals/{}", text(&world.request()["id"]));
        for user in [&ada, &monitor, &served.rest()] {
            user.refused(403, &format!("{answer}/approve"), Value::Null);
            user.refused(403, &format!("{answer}/deny"), Value::Null);
        }
        assert_eq!(
            [&ada, &bob, &boss].map(|user| user.get("/v1/approvals")["approvals"].as_array().unwrap().len()),
            [1, 0, 1]
        );
        boss.call(&format!("{answer}/approve"), json!({"extent": "once"}));
        assert_eq!(waiting.join().unwrap(), "done\n");
    });
    assert_eq!(world.events("approval_granted")[0]["by"], "user:boss");

    boss.get(&format!("{sandbox}/timeline"));
    for line in [
        "POST /v1/sandboxes".into(),
        format!("POST {sandbox}/exec"),
        format!("GET {sandbox}/file?path=a"),
        "POST /mcp".into(),
    ] {
        boss.refused(403, &line, Value::Null);
    }
    monitor.refused(403, "GET /v1/sandboxes", Value::Null);
    assert_eq!([&ada, &monitor].map(|user| user.answer("GET /metrics", Value::Null).0), [403, 200]);
}

fn each_user_has_a_quota_of_their_own(world: &World) {
    world.configure("quota = { sandboxes = 2, snapshots = 2, storage_mb = 3 }");
    let served = Served::start(world, &[]);
    let (ada, bob) = (served.user(world, "ada"), served.user(world, "bob"));
    let at_once = |route: &str, body: Value| {
        let call = || ada.answer(route, body.clone()).0;
        let mut statuses =
            std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(call)).map(|call| call.join().unwrap()));
        statuses.sort();
        statuses
    };
    let first = ada.create(json!({"persistent": true}));
    assert_eq!(at_once(&format!("POST {first}/snapshot"), Value::Null), [200, 200, 429, 429]);
    world.cli_ok(&["shutdown"]);
    assert_eq!(at_once("POST /v1/sandboxes", json!({"persistent": true})), [201, 429, 429, 429]);
    world.cli_ok(&["shutdown"]);
    assert_mentions!(ada.refused(429, "POST /v1/sandboxes", Value::Null), "quota.sandboxes of 2");

    let sandbox = bob.create(json!({}));
    let (snapshot, forget) = (format!("POST {sandbox}/snapshot"), "DELETE /v1/snapshots/second");
    bob.call(&snapshot, Value::Null);
    bob.call(&snapshot, json!({"name": "second"}));
    assert_mentions!(bob.refused(429, &snapshot, Value::Null), "quota.snapshots of 2");
    bob.call(forget, Value::Null);
    bob.sh(&sandbox, "head -c 4000000 /dev/urandom >big");
    bob.call(&snapshot, json!({"name": "second"}));
    assert_mentions!(
        bob.refused(429, "POST /v1/sandboxes", json!({"persistent": true})),
        "quota.storage_mb of 3"
    );
    bob.call(forget, Value::Null);
    bob.create(json!({"persistent": true}));
}

fn a_flood_gets_429_and_locks_nobody_else_out(world: &World) {
    let served = Served::start(world, &["--rate-limit=2"]);
    let (ada, bob) = (served.user(world, "ada"), served.user(world, "bob"));
    for (flooder, usual) in [(&ada, 200), (&Rest::new(&served.url, "wrong"), 401)] {
        let mut answers = (0..2000).map(|_| flooder.send("GET /v1/whoami", Value::Null));
        let refusal = answers.find(|answer| answer.status() != usual).unwrap();
        assert_eq!(
            (refusal.status().as_u16(), refusal.headers()["retry-after"].as_bytes()),
            (429, &b"1"[..])
        );
        bob.get("/v1/whoami");
    }
    eventually("there is room again", || ada.answer("GET /v1/whoami", Value::Null).0 == 200);
}

fn an_oidc_issuers_tokens_are_taken_and_no_others(world: &World) {
    checkout!(world, "tests/clients/oidc.mjs");
    world.sh(&format!("{}node ~/checkout/tests/clients/oidc.mjs {}", world.with_node(), binary().display()));
    assert!(world.events("started").iter().any(|record| record["project"] == "oidc:ci"));
    assert_mentions!(
        world.cli_err(&["serve", "--oidc-issuer=http://id.example.com", "--oidc-audience=a"]),
        "no https URL"
    );
}

fn a_templates_secrets_are_only_for_their_users(world: &World) {
    let registry = Registry::start(world);
    let image = registry.add("app:1", &Image::marked("app")).0;
    world.configure("team = { services.db = ['ada'], env.API_KEY = ['ada'] }");
    world.write(
        "../.config/fumehood/templates/app.toml",
        format!(
            "image = '{image}'\nenv = {{ API_KEY = 'CANARY-1', PORT = '80' }}
            services.db = {{ command = 'echo $DB_PASSWORD >/tmp/seen', env = {{ DB_PASSWORD = 'CANARY-2' }}, once = true }}"
        ),
    );
    let mut server = world.fumehood();
    server.env("FUMEHOOD_IMAGES", world.home.join("images"));
    let served = Served::by(world, server, &[]);
    for (name, seen) in [("ada", "80 CANARY-1 CANARY-2\n"), ("bob", "80\n")] {
        let user = served.user(world, name);
        let sandbox = user.create(json!({"template": "app"}));
        assert_eq!(user.sh(&sandbox, "echo $PORT $API_KEY $(cat /tmp/seen 2>/dev/null)"), seen);
    }
}

cases! {
    a_templates_secrets_are_only_for_their_users [Registry],
    a_service_with_a_secret_starts_only_for_its_users,
    a_user_gets_only_the_operators_secrets_that_name_them [Curl, Pip],
    a_private_image_is_only_for_users_who_may_use_its_login [Registry],
    another_users_id_gets_the_answer_of_one_that_never_was,
    a_remote_caller_names_no_folder_of_the_servers,
    a_token_is_stored_hashed_and_ends_with_its_streams,
    who_runs_cannot_approve_and_who_approves_cannot_run,
    each_user_has_a_quota_of_their_own,
    a_flood_gets_429_and_locks_nobody_else_out,
    an_oidc_issuers_tokens_are_taken_and_no_others [NodeClients],
}
