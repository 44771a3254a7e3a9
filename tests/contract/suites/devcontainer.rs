//! A project's `devcontainer.json` as its template, and templates that have a set-up of their own.

use serde_json::json;

use crate::harness::{Image, Layer, Registry, World, text};
use crate::{assert_mentions, cases};

const FILE: &str = ".devcontainer/devcontainer.json";

fn its_image_user_variables_commands_and_ports_are_taken(world: &World) {
    let registry = Registry::start(world);
    let (image, _) =
        registry.add("dev:1", &Image { settings: json!({"Env": ["PATH=/bin"]}), ..Image::of([]) });
    let file = r#"// As an editor writes it.
    {
        "image": "{image}", "remoteUser": "app",
        "remoteEnv": { "PATH": "${containerEnv:PATH}:${containerWorkspaceFolder}/bin", "OWN": "${localEnv:HOME}" },
        "postCreateCommand": "echo made by $(id -un) >page",
        "postStartCommand": ["httpd", "-p", "3000"],
        "forwardPorts": [3000],
        "features": { "example.com/features/node:1": {} },
    }"#;
    world.write(FILE, file.replace("{image}", &image));
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"template": "devcontainer", "workspace": "."}));
    assert_mentions!(sandbox.created["warnings"], "no effect: features", "empty: HOME");
    assert_eq!(sandbox.sh("echo $PATH [$OWN]"), "/bin:/workspace/bin []\n");
    let snapshot = &sandbox.call("snapshot", json!({}))["snapshot_id"];
    for one in [&sandbox, &mcp.create(json!({"from_snapshot": snapshot}))] {
        assert_eq!(
            world.sh(&format!("curl -sf {}/page", text(&one.created["urls"]["3000"]))),
            "made by app\n"
        );
    }
}

fn its_named_volumes_last_from_one_sandbox_to_the_next(world: &World) {
    let registry = Registry::start(world);
    let (image, _) = registry.add("dev:1", &Image::of([]));
    let mounts = json!([
        {"source": "profile-${devcontainerId}", "target": "/root", "type": "volume"},
        {"target": "/anonymous", "type": "volume"},
        "source=${localWorkspaceFolderBasename}-modules,target=${containerWorkspaceFolder}/node_modules,type=volume",
        "src=our cache,dst=/workspaces/${localWorkspaceFolderBasename}/.cache,consistency=cached",
        "type=tmpfs,destination=/scratch",
    ]);
    let folders = "/root /anonymous node_modules .cache /scratch";
    world.write(".gitignore", "node_modules\n.cache\n");
    let (mcp, request) = (world.mcp(), json!({"template": "devcontainer", "workspace": "."}));
    let kept = "/root/kept\nnode_modules/kept\n.cache/kept\n";
    for (command, expected) in [(json!(null), ""), (json!(format!("ls {folders}")), kept)] {
        world
            .write(FILE, json!({"image": image, "mounts": mounts, "postCreateCommand": command}).to_string());
        let sandbox = mcp.create(request.clone());
        assert!(!sandbox.created["warnings"].to_string().contains("mounts"), "{}", sandbox.created);
        assert_eq!(sandbox.sh(&format!("find {folders} -name kept")), expected);
        sandbox.sh(&format!("for folder in {folders}; do touch $folder/kept; done"));
        assert_eq!(sandbox.call("changes", json!({}))["files"], json!([]));
        // No volume brings the authority of an earlier sandbox.
        sandbox.sh("grep -q /tmp/.fumehood ~/.pki/nssdb/pkcs11.txt && test ! -e ~/.pki/nssdb/cert9.db");
        sandbox.sh("grep -q /tmp/.fumehood/authority.pem /etc/firefox/policies/policies.json");
        sandbox.call("destroy", json!({}));
    }
    assert_eq!(world.cli_json(&["ls"])["volumes"].as_array().unwrap().len(), 3);
    assert!(!world.project.join("node_modules").exists());
}

fn a_mount_of_the_hosts_is_denied_and_a_malformed_one_is_named(world: &World) {
    let mcp = world.mcp();
    let refusal = |code, mounts: serde_json::Value| {
        world.write(FILE, json!({"image": "127.0.0.1:1/a", "mounts": mounts}).to_string());
        mcp.refusal(code, "create", json!({"template": "devcontainer", "workspace": "."}))
    };
    for mount in [
        json!("source=${localEnv:HOME}/data,target=/data,type=bind"),
        json!({"source": "${localWorkspaceFolder}/data", "target": "/data", "type": "bind"}),
        json!({"source": "../data", "target": "/data"}),
        json!("source=data,target=/data,volume-opt=o=bind,volume-opt=device=/data"),
    ] {
        assert_mentions!(refusal("denied", json!(["source=a,target=/a", mount])), "host: mounts /data.");
    }
    for mounts in [json!(["x"]), json!([1]), json!([{"target": "data"}]), json!(vec!["target=/a"; 65])] {
        assert_mentions!(refusal("invalid_argument", mounts), FILE, "`mounts`");
    }
}

fn nothing_in_it_runs_on_the_host(world: &World) {
    let (mcp, request) = (world.mcp(), json!({"template": "devcontainer", "workspace": "."}));
    assert_mentions!(mcp.refusal("not_found", "create", request.clone()), FILE);
    world.write(FILE, json!({"image": "127.0.0.1:1/a", "initializeCommand": "touch canary"}).to_string());
    assert_mentions!(mcp.refusal("denied", "create", request.clone()), "initializeCommand");
    assert!(!world.project.join("canary").exists());
    world.write(FILE, json!({"image": "127.0.0.1:1/a"}).to_string());
    mcp.refusal("approval_pending", "create", request);
}

fn its_dockerfile_is_built_only_by_the_user(world: &World) {
    world.write(
        FILE,
        json!({"build": {"dockerfile": "Dockerfile", "context": "..", "args": {"WORD": "built"}}})
            .to_string(),
    );
    world.write(".devcontainer/Dockerfile", "FROM scratch\nADD root.tar /\nARG WORD\nENV WORD=$WORD\n");
    world.write("root.tar", Layer::busybox().tar());
    let (mcp, request) = (world.mcp(), json!({"template": "devcontainer"}));
    assert_mentions!(
        mcp.refusal("unavailable", "create", request.clone()),
        "`fumehood template build devcontainer`"
    );
    world.cli_ok(&["template", "build", "devcontainer"]);
    assert_eq!(mcp.create(request).sh("echo $WORD"), "built\n");
}

fn a_templates_set_up_runs_once_as_root_and_becomes_its_image(world: &World) {
    let registry = Registry::start(world);
    let (image, _) = registry
        .add("base:1", &Image::of([Layer::default().file("old/gone", "").file("old/kept", "kept\n")]));
    let define = |word: &str| {
        let setup = format!(
            "rm /old/gone; mkdir /opt; echo {word} $(id -u) $RANDOM >/opt/a; ln /opt/a /opt/b; ln -s b /opt/c; touch ~/own"
        );
        world.write(
            "../.config/fumehood/templates/ours.toml",
            format!("image = '{image}'\nuser = 'app'\nsetup = ['{setup}']"),
        );
    };
    let look = || world.cli_ok(&["run", "--template", "ours", "--", "id -un; ls /old /root; cat /opt/c"]);
    define("first");
    assert!(look().starts_with("app\n/old:\nkept\n\n/root:\nown\nfirst 0 "), "{}", look());
    assert_eq!(look(), look());
    define("second");
    assert_mentions!(look(), "second 0");
    define("; false #");
    assert_mentions!(world.cli_err(&["create", "--template", "ours"]), "belongs to the template `ours`");
    assert_eq!(world.cli_json(&["ls"])["snapshots"], json!([]));
}

cases! {
    its_image_user_variables_commands_and_ports_are_taken [Registry],
    its_named_volumes_last_from_one_sandbox_to_the_next [Registry],
    a_mount_of_the_hosts_is_denied_and_a_malformed_one_is_named,
    nothing_in_it_runs_on_the_host,
    its_dockerfile_is_built_only_by_the_user [Registry, Engine],
    a_templates_set_up_runs_once_as_root_and_becomes_its_image [Registry],
}
