//! The REST API: its operations, its errors, and its document.

use serde_json::{Value, json};

use crate::harness::{Events, Rest, Served, Site, World, setting, text};
use crate::{assert_mentions, cases, checkout};

fn work_goes_from_create_to_apply(world: &World) {
    world.write("a.txt", "one\n");
    let served = Served::start(world, &[]);
    let rest = served.rest();
    assert_eq!(rest.answer("POST /v1/sandboxes", json!({"workspace": ".", "name": "dev"})).0, 201);
    let post = |tool: &str, arguments| rest.call(&format!("POST /v1/sandboxes/dev/{tool}"), arguments);
    post("edit_file", json!({"path": "a.txt", "old_text": "one", "new_text": "two"}));
    assert_eq!(post("read_file", json!({"path": "a.txt"}))["content"], "two\n");
    assert_eq!(post("pause", Value::Null)["state"], "paused");
    assert_eq!(rest.get("/v1/sandboxes/dev")["state"], "paused");
    post("apply", json!({"digest": post("changes", Value::Null)["digest"]}));
    assert_eq!(world.read("a.txt"), "two\n");

    let snapshot = post("snapshot", json!({}));
    rest.call("DELETE /v1/sandboxes/dev", Value::Null);
    rest.call(&format!("DELETE /v1/snapshots/{}", text(&snapshot["snapshot_id"])), Value::Null);
    let listing = rest.get("/v1/sandboxes");
    assert_eq!([&listing["sandboxes"], &listing["snapshots"]], [&json!([]); 2]);
    assert!(world.events("call").iter().all(|record| record["door"] == "rest"));
}

fn bad_input_is_named_and_the_rules_bind_streams_too(world: &World) {
    world.configure("rules = [{ action = 'deny', path = '*.pem' }, { action = 'deny', command = 'curl *' }]");
    let served = Served::start(world, &[]);
    let rest = served.rest();
    let sandbox = rest.create(json!({}));
    for (status, line, body, words) in [
        (400, "POST /exec", json!({"comand": "true"}), "did you mean `command`"),
        (400, "POST /exec", json!(["true"]), "not a JSON object"),
        (400, "POST /exec", json!({"command": "true", "sandbox_id": "other"}), "is in the path"),
        (400, "POST /exec?command=true", Value::Null, "in the body"),
        (400, "GET /file?path=a&offset=x", Value::Null, "`offset`"),
        (400, "GET /file?path=a&nonsense=1", Value::Null, "unknown argument"),
        (405, "GET /exec", Value::Null, "another method"),
        (404, "GET /nothing", Value::Null, "openapi.json"),
        (403, "POST /exec/stream", json!({"command": "curl x"}), "denied"),
        (403, "PUT /file?path=a.pem", json!("x"), "denied"),
        (403, "GET /file?path=a.pem", Value::Null, "denied"),
        (413, "POST /exec", json!({"command": "true", "stdin": " ".repeat(32 << 20)}), "32 MiB"),
    ] {
        assert_mentions!(rest.refused(status, &line.replacen(' ', &format!(" {sandbox}"), 1), body), words);
    }
}

fn one_key_makes_one_sandbox(world: &World) {
    let served = Served::start(world, &[]);
    let (own, other) = (served.rest(), served.user(world, "other"));
    let create = |rest: &Rest, body: &'static str| {
        Rest::read(
            rest.request("POST /v1/sandboxes").header("Idempotency-Key", "k").body(body).send().unwrap(),
        )
    };
    assert_eq!(create(&own, r#"{"template": "absent"}"#).0, 404);
    let answers = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(|| create(&own, "{}"))).map(|call| call.join().unwrap())
    });
    assert!(answers.iter().all(|answer| *answer == answers[0] && answer.0 == 201));
    assert_eq!(own.get("/v1/sandboxes")["sandboxes"].as_array().unwrap().len(), 1);
    assert_eq!(create(&own, r#"{"pids": 64}"#).0, 409);
    assert_ne!(create(&other, "{}").1["sandbox_id"], answers[0].1["sandbox_id"]);
    own.call(&format!("DELETE /v1/sandboxes/{}", text(&answers[0].1["sandbox_id"])), Value::Null);
    assert_eq!(create(&own, r#"{"pids": 64}"#).0, 201);
}

fn events_go_on_from_where_a_stream_broke_off(world: &World) {
    let served = Served::start(world, &[]);
    let rest = served.rest();
    let mut events = rest.events("GET /v1/events?overview=true", Value::Null);
    let sandbox = rest.create(json!({"name": "dev"}));
    events
        .find(|(name, overview)| name == "overview" && overview["sandboxes"][0]["usage"].is_object())
        .unwrap();
    rest.sh(&sandbox, ": 0");
    events.find(|(_, record)| record["event"] == "exited").unwrap();
    let last_id = events.last_id.clone();
    drop(events);

    // They fill more than one page.
    (1..=260).for_each(|number| drop(rest.sh(&sandbox, &format!(": {number}"))));
    let events = Events::of(rest.request("GET /v1/events").header("Last-Event-ID", &last_id).send().unwrap());
    rest.sh(&sandbox, ": 261");
    let summaries = events
        .filter(|(_, record)| record["tool"] == "exec")
        .map(|(_, record)| text(&record["summary"]).to_owned());
    assert!(summaries.take(261).eq((1..=261).map(|number| format!("exec `: {number}`"))));
    assert_eq!(rest.get(&format!("{sandbox}/timeline"))["records"].as_array().unwrap().len(), 500);
}

fn schemathesis_finds_no_fault(world: &World) {
    checkout!(world, "tests/clients/schemathesis.toml");
    // Whatever image it names is looked for here.
    let site = Site::start(world);
    site.configure(world, "images.mirror = '127.0.0.1:{http}'\napprovals = { wait_seconds = 0, notify = false }\nquota.sandboxes = 64");
    let (served, program) =
        (Served::start(world, &[]), setting("PYTHON").unwrap().with_file_name("schemathesis"));
    let (agent, approver) = (served.user(world, "agent"), served.user(world, "approver --role approver"));
    agent.create(json!({"name": "fuzzed"}));
    let mut run = world.command(program);
    run.args([
        "--config-file",
        "../checkout/tests/clients/schemathesis.toml",
        "run",
        &format!("{}/v1/openapi.json", served.url),
    ]);
    let output = run.env("AGENT", &agent.token).env("APPROVER", &approver.token).output().unwrap();
    assert!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
    assert!(world.events("exited").len() > 10 && !world.read("../serve.log").contains("status=500"));
}

cases! {
    work_goes_from_create_to_apply,
    bad_input_is_named_and_the_rules_bind_streams_too,
    one_key_makes_one_sandbox,
    events_go_on_from_where_a_stream_broke_off,
    schemathesis_finds_no_fault [PythonClient],
}
