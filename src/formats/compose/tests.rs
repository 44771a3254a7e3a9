use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::api::Code;

const USUAL: &str = r#"
version: "3.9"
x-shared: &shared
  restart: unless-stopped
services:
  app:
    build: .
    privileged: true
  DB:
    <<: *shared
    image: postgres:${PG:-17}
    env_file: [db.env, .env]
    environment: {POSTGRES_PASSWORD: $PASSWORD, SLOW: no, DEBUG: true, PASSED: }
    ports: ["127.0.0.1:15432:5432", 22:22, 53/udp, {target: 80, published: "8080"}]
    volumes: [data:/var/lib/postgresql/data, ../init:/docker-entrypoint-initdb.d:ro, /scratch]
    healthcheck: {test: [CMD-SHELL, pg_isready -U $$POSTGRES_USER], interval: 10s, retries: 5, start_period: 1m}
  migrate:
    image: example.com/migrate
    entrypoint: /bin/sh -c
    command: ["echo up"]
    depends_on: [DB, app]
  cache:
    image: redis
    command: redis-server --save ''
    depends_on:
      migrate: {condition: service_completed_successfully}
volumes:
  data:
"#;

fn parse(bytes: impl AsRef<[u8]>) -> Result<Compose> {
    let files = |path: &Path| {
        Ok(match path.to_str() {
            Some("dev/compose.yaml") => Some(bytes.as_ref().into()),
            Some("dev/db.env") => Some("POSTGRES_USER=app".into()),
            _ => None,
        })
    };
    read("dev/compose.yaml".as_ref(), &files, &serde_json::from_value(json!({"PASSED": "on"})).unwrap(), None)
}

#[test]
fn a_usual_file_is_read_whole() {
    let Compose { services, warnings, .. } = parse(USUAL).unwrap();
    let services = json!(services);
    let (db, migrate, cache) = (&services["db"], &services["migrate"], &services["cache"]);
    assert!(db["image"].as_str().unwrap().ends_with("/postgres:17"));
    assert_eq!(
        db["env"],
        json!({"DEBUG": "true", "PASSED": "on", "POSTGRES_PASSWORD": "", "POSTGRES_USER": "app", "SLOW": "no"})
    );
    assert_eq!(db["publish"], json!([[15432, 5432], [22, 22], [8080, 80]]));
    assert_eq!(db["files"], json!([["/workspace/init", "/docker-entrypoint-initdb.d"]]));
    assert_eq!(json!([db["health"], db["wait_seconds"]]), json!(["pg_isready -U $POSTGRES_USER", 110]));
    assert_eq!(
        json!([migrate["command"], migrate["after"], migrate["once"]]),
        json!(["/bin/sh -c 'echo up'", ["db"], true])
    );
    assert_eq!(cache["arguments"], json!(["redis-server", "--save", ""]));
    for named in
        ["services.DB.restart", "ports 53/udp", "`app` is not started", ": PASSWORD", ".env is missing"]
    {
        assert!(warnings.concat().contains(named), "{named}: {warnings:?}");
    }
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let text = format!("\u{feff}{}", USUAL.replace('\n', "\r\n"));
    for bytes in [text.clone().into_bytes(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        assert_eq!(parse(bytes).unwrap().services, parse(USUAL).unwrap().services);
    }
}

#[test]
fn all_that_would_weaken_a_sandbox_is_refused_at_once() {
    let text = "services: {a: {image: a, privileged: true, cap_add: [], network_mode: host, volumes: [/etc:/e, ../../x:/x, ~/.ssh:/s]}}";
    let error = parse(text).err().unwrap();
    let keys = ["volumes /etc", "volumes ../../x", "volumes ~/.ssh", "privileged", "network_mode"];
    assert!(
        error.code == Code::Denied
            && keys.iter().all(|key| error.message.contains(&format!("services.a.{key}"))),
        "{error}"
    );
    assert!(!error.message.contains("cap_add"));
}

#[test]
fn what_asks_for_nothing_is_accepted() {
    let text = "services:
  a: {image: a, ports: [80], network_mode: bridge, security_opt: ['no-new-privileges:true'], volumes: ['${PWD}/x:/x']}
  b: {image: b, ports: ['80:81', 82, '[::1]:80:81']}
  c: {build: ., user: '${NEEDED:?}'}";
    let Compose { services, warnings, .. } = parse(text).unwrap();
    let services = json!(services);
    assert_eq!(
        json!([
            services["a"]["publish"],
            services["a"]["port"],
            services["a"]["files"],
            services["b"]["publish"]
        ]),
        json!([[], 80, [["/workspace/dev/x", "/x"]], [[80, 81], [82, 82]]])
    );
    assert_eq!(warnings.len(), 1, "{warnings:?}");
}

#[test]
fn aliases_cannot_make_a_small_file_huge() {
    let level = |number| format!("a{}: &a{0} [{}]\n", number + 1, format!("*a{number}, ").repeat(9));
    assert!(parse(format!("a0: &a0 x\n{}services: {{}}", String::from_iter((0..12).map(level)))).is_err());
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_value_under_any_key_is_read_or_named(
        key in "image|command|entrypoint|environment|env_file|ports|expose|volumes|depends_on|healthcheck|user|working_dir",
        value in r#"1|-1|true|null|''|'a:b'|'"'|\[\]|\{\}|\[\[1\], \{a: 1\}, null, ':'\]|\{test: \[CMD\], retries: 9e9\}|\{a: 1\}"#,
    ) {
        let image = if key == "image" { "" } else { "image: a, " };
        let error = parse(format!("services: {{a: {{{image}{key}: {value}}}}}")).err();
        prop_assert!(error.is_none_or(|error| error.message.starts_with("dev/compose.yaml: `a`: ")));
    }
}
