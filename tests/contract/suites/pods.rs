//! What only the kubernetes runtime has, on any cluster.

use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::{Mcp, Sandbox, World, eventually, text};
use crate::{assert_mentions, cases};

pub fn pod_of(id: &str) -> String {
    format!("fumehood-{}", id.replace('_', "-"))
}

/// The words of a `create` that fails, and leaves nothing.
#[track_caller]
pub fn refused(world: &World, code: &str, config: &str, arguments: Value) -> String {
    world.configure(config);
    let words = world.mcp().refusal(code, "create", arguments);
    assert_eq!(world.machines(), [""; 0]);
    eventually("no claim is left", || world.namespace().names("persistentvolumeclaims").is_empty());
    words
}

fn a_pod_is_restricted_and_has_limits_a_deadline_and_no_token(world: &World) {
    let (mcp, namespace) = (world.mcp(), world.namespace());
    let sandbox = mcp.create(json!({"cpus": 0.5, "memory_mb": 400}));
    let spec = namespace.get(&format!("pods/{}", pod_of(&sandbox.id)))["spec"].take();
    assert_eq!(json!([spec["automountServiceAccountToken"], spec["volumes"]]), json!([false, null]));
    assert_eq!(json!([spec["activeDeadlineSeconds"], spec["restartPolicy"]]), json!([86_520, "Never"]));
    let resources = &spec["containers"][1]["resources"];
    assert_eq!([&resources["limits"]["cpu"], &resources["requests"]["memory"]], ["500m", "4Mi"]);
    assert_mentions!(spec["containers"][1]["image"], "@sha256:");
    assert_eq!(sandbox.sh("ls /var/run/secrets 2>/dev/null; env | grep -i kube; true"), "");
    assert_mentions!(world.cli_ok(&["doctor"]), &namespace.name, "on the kubernetes runtime");

    // The standard is in force, and the role is all that the account has.
    let labels =
        &namespace.cluster.get(&format!("/api/v1/namespaces/{}", namespace.name))["metadata"]["labels"];
    assert_eq!(labels["pod-security.kubernetes.io/enforce"], "restricted");
    let rights = namespace
        .kubectl(&format!("auth can-i --list --as=system:serviceaccount:{}:fumehood", namespace.name));
    assert!(
        rights.contains("pods/exec") && !rights.contains("secrets") && !rights.contains("*.*"),
        "{rights}"
    );
}

fn what_the_user_has_not_set_up_is_named(world: &World) {
    let create = |config| refused(world, "unavailable", config, json!({}));
    assert_mentions!(create("kubernetes.kubeconfig = '~/absent'"), "absent does not exist", "KUBECONFIG");
    assert_mentions!(create("kubernetes.context = 'other'"), "other", "kubernetes.context");
    assert_mentions!(
        create("kubernetes.runtime_class = 'absent'"),
        r#"RuntimeClass "absent" not found"#,
        "runtime_class"
    );
    assert_mentions!(create("kubernetes.namespace = 'default'"), "cannot list resource", "role");
    assert_mentions!(
        create("kubernetes.registry = '127.0.0.1:1/none'"),
        "127.0.0.1:1/none",
        "kubernetes.registry"
    );
    world.write("../.kube/config", "users: [CANARY");
    let broken = create("");
    assert!(broken.contains("is no kubeconfig") && !broken.contains("CANARY"), "{broken}");
    std::fs::remove_file(world.home.join(".kube/config")).unwrap();
    assert_mentions!(create(""), ".kube/config does not exist");
    world.write("../.config/fumehood/config.toml", "");
    assert_mentions!(world.mcp().refusal("unavailable", "create", json!({})), "set kubernetes.registry");
    world.write(".fumehood.toml", "kubernetes.registry = 'example.com/mine'");
    assert_mentions!(world.cli_err(&["create"]), "never in a project's");
}

fn what_the_cluster_refuses_is_told_in_its_own_words(world: &World) {
    let namespace = world.namespace();
    let hasty = "kubernetes.schedule_seconds = 6\nkubernetes.storage_class = 'absent'\nkubernetes.reserve_percent = 100\nlimits = { disk_mb = 1000000000, cpus = 0.1, memory_mb = 64 }";
    assert_mentions!(
        refused(world, "unavailable", hasty, json!({})),
        "Unschedulable",
        "Insufficient ephemeral-storage"
    );
    let unbound = refused(world, "unavailable", hasty, json!({"persistent": true, "disk_mb": 10}));
    assert_mentions!(unbound, "unbound immediate PersistentVolumeClaims", "storage_class");

    let without_exec = json!([{"op": "remove", "path": "/rules/1"}]);
    namespace.kubectl(&format!("patch role fumehood --type=json --patch={without_exec}"));
    assert_mentions!(refused(world, "unavailable", "", json!({})), "pods/exec", "role");
    namespace.set_quota("pods", "0");
    assert_mentions!(refused(world, "limit_exceeded", "", json!({})), "exceeded quota: fumehood");
}

fn an_evicted_sandbox_says_so_and_its_work_is_kept(world: &World) {
    world.write("f", "old\n");
    let (mcp, namespace) = (world.mcp(), world.namespace());
    let (evicted, deleted) = (mcp.on_project(), mcp.sandbox());
    let waiting = evicted.begin("echo work >f; sleep 300");
    eventually("the command runs", || evicted.sleepers(300) == 1);
    let pod = pod_of(&evicted.id);
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}});
    namespace.send("POST", &format!("pods/{pod}/eviction"), eviction);
    assert_mentions!(mcp.finish_call(waiting).unwrap_err(), "EvictionByEvictionAPI");
    let kept = || mcp.call("list", json!({}))["snapshots"][0]["snapshot_id"].take();
    assert_mentions!(mcp.call("changes", json!({"sandbox_id": kept()})), "+work");

    namespace.send("DELETE", &format!("pods/{}", pod_of(&deleted.id)), json!({"gracePeriodSeconds": 0}));
    eventually("neither is left", || world.machines().is_empty() && deleted.listed().is_null());
    assert_mentions!(
        deleted.refusal("not_found", "exec", json!({"command": "true"})),
        "someone deleted its pod"
    );
}

/// As a client that does not own it.
pub fn unowned<'a>(world: &World, mcp: &'a Mcp, flags: &[&str]) -> Sandbox<'a> {
    Sandbox::of(mcp, world.cli_json(&[&["create"], flags].concat()))
}

pub fn restart(world: &World, mcp: &Mcp) {
    world.kill_daemon();
    await_daemon(mcp);
}

pub fn await_daemon(mcp: &Mcp) {
    eventually("it answers again", || mcp.try_call("list", json!({})).is_ok());
}

fn a_new_daemon_adopts_what_no_client_owned_and_deletes_the_rest(world: &World) {
    world.write("f", "one\n");
    let service =
        format!("image = '{}', command = 'python3 -m http.server 80', port = 80", world.target.template());
    world.configure(&format!("services.web = {{ {service} }}"));
    let mcp = world.mcp();
    let sandbox = unowned(world, &mcp, &["--workspace=.", "--name=dev"]);
    world.configure("");
    let (owned, pods) = (mcp.sandbox(), world.machines());
    sandbox.sh("echo two >f; echo new >g");
    sandbox.apply();
    sandbox.sh("echo three >f");
    sandbox.python("kept = 42");
    let background = |command, seconds| {
        sandbox.call("exec", json!({"command": command, "background": true, "timeout_seconds": seconds}))["process_id"].take()
    };
    sandbox.begin("sleep 303");
    eventually("the call's command runs", || sandbox.sleepers(303) == 1);
    let (server, hasty) = (background("echo begun; sleep 301", 600), background("sleep 302", 6));

    restart(world, &mcp);
    assert_eq!(sandbox.listed()["state"], "running");
    assert_mentions!(mcp.refusal("conflict", "create", json!({"name": "dev"})), "exists");
    assert_mentions!(sandbox.exec("curl -sf http://web >/dev/null && cat f"), "three", "the sandbox ran on");
    assert_eq!([sandbox.sleepers(301), sandbox.sleepers(303)], [1, 0]);
    assert_mentions!(sandbox.call("process", json!({"action": "read", "process_id": server})), "begun");
    assert_mentions!(sandbox.python("kept"), "42");
    assert_eq!(sandbox.changed(), ["modified f"]);
    eventually("a deadline from before holds", || sandbox.sleepers(302) == 0);
    assert_eq!(sandbox.call("process", json!({"action": "read", "process_id": hasty}))["timed_out"], true);
    let others = Vec::from_iter(pods.into_iter().filter(|id| *id != owned.id));
    eventually("the same pods run, but for the client's", || world.machines() == others);

    restart(world, &mcp);
    assert_mentions!(sandbox.call("destroy", json!({}))["notes"], "unapplied changes are kept");
    eventually("its service's pod has gone too", || world.machines().is_empty());
    assert_eq!(world.traces_of(&sandbox.id), [""; 0]);
}

fn an_adoption_that_fails_costs_nothing(world: &World) {
    let service = |name| {
        let image = world.target.template();
        format!(
            "services.{name} = {{ image = '{image}', command = 'sleep 300', health = '! test -e ~/ill', wait_seconds = 1 }}\n"
        )
    };
    world.configure(&(service("a") + &service("b")));
    let mcp = world.mcp();
    let sandbox = unowned(world, &mcp, &[]);
    let in_service = |number: usize, command| {
        let id = &sandbox.created["services"][number]["sandbox_id"];
        mcp.call("exec", json!({"sandbox_id": id, "command": command}))["stdout"].take()
    };
    sandbox.sh("echo work >f");
    in_service(0, "touch ~/ill");
    in_service(1, "echo data >~/f");

    // A daemon that leaves without having adopted it.
    restart(world, &mcp);
    world.cli_ok(&["shutdown"]);

    world.configure("network.extra_ca = ['~/absent.pem']");
    assert_mentions!(
        sandbox.refusal("invalid_argument", "exec", json!({"command": "true"})),
        "cannot take the sandbox over"
    );
    world.configure("");
    assert_mentions!(sandbox.exec("cat f"), "work", "`a` was not healthy");
    assert_eq!(in_service(1, "cat ~/f"), "data\n");
}

fn what_an_adoption_cannot_save_is_told(world: &World) {
    world.write("seed", "first\n");
    let image = world.target.template();
    let service = json!({"image": image, "command": "sleep 300", "volumes": ["./seed:/tmp/seed"]});
    world.write("compose.yaml", json!({"services": {"db": service}}).to_string());
    let mcp = world.mcp();
    let bereft = unowned(world, &mcp, &["--workspace=.", "--compose=compose.yaml"]);
    let unnoted = unowned(world, &mcp, &["--workspace=."]);
    let sidecar = text(&bereft.created["services"][0]["sandbox_id"]);
    world.kill_daemon();
    world.namespace().send("DELETE", &format!("pods/{}", pod_of(sidecar)), json!({"gracePeriodSeconds": 0}));
    std::fs::write(world.state.join(format!("tethers/v1/{}.json", unnoted.id)), "").unwrap();

    await_daemon(&mcp);
    assert_mentions!(world.events("lost")[0], &unnoted.id, "note of its pod was damaged");
    assert_mentions!(bereft.exec("true"), "`db` had ended, and has started again without its data");
    let all = mcp.call("list", json!({}))["sandboxes"].take();
    let new = all.as_array().unwrap().iter().find(|one| one["service_of"] == *bereft.id).unwrap();
    let seeded = mcp.call("exec", json!({"sandbox_id": new["sandbox_id"], "command": "cat /tmp/seed"}));
    assert_eq!(seeded["stdout"], "first\n");
}

fn the_top_folder_is_the_sandboxs_own_and_in_its_snapshots(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    sandbox.sh("mkdir /app; echo new >/app/f; ln -sfn /app /sbin");
    let restored = mcp.create(json!({"from_snapshot": sandbox.call("snapshot", json!({}))["snapshot_id"]}));
    assert_eq!(restored.sh("cat /sbin/f; readlink /bin"), "new\nusr/bin\n");

    // What a pod cannot do itself.
    let elsewhere = mcp.create(json!({"runtime": "embedded"}));
    elsewhere.sh("rm -r /srv; echo linked >/opt/a; ln /opt/a /var/b");
    let snapshot = elsewhere.call("snapshot", json!({}))["snapshot_id"].take();
    let restored = mcp.create(json!({"from_snapshot": snapshot, "runtime": "kubernetes"}));
    assert_eq!(restored.sh("cat /opt/a /var/b"), "linked\nlinked\n");
}

fn a_pod_ends_without_its_server(world: &World) {
    let (mcp, namespace) = (world.mcp(), world.namespace());
    let sandbox = unowned(world, &mcp, &["--ttl-seconds=7", "--workspace=."]);
    world.kill_daemon();
    let phase = || namespace.get(&format!("pods/{}", pod_of(&sandbox.id)))["status"]["phase"].take();
    std::thread::sleep(Duration::from_secs(10));
    assert_eq!(phase(), "Running");
    eventually("it ends", || phase() == "Succeeded");
    eventually("the next daemon knows", || {
        mcp.try_call("list", json!({})).is_ok_and(|all| all["sandboxes"] == json!([]))
    });
    assert_mentions!(world.events("lost")[0], "before any call had named it");
    eventually("nothing is left", || world.traces_of(&sandbox.id).is_empty());

    world.configure("kubernetes.max_seconds = 1");
    let id = mcp.try_call("create", json!({})).map(|created| text(&created["sandbox_id"]).to_owned());
    eventually("its time is up", || world.machines().is_empty());
    let told = id.and_then(|id| mcp.try_call("exec", json!({"sandbox_id": id, "command": "true"})));
    assert_mentions!(told.unwrap_err(), "kubernetes.max_seconds");
}

fn a_persistent_workspace_is_on_a_claim(world: &World) {
    let (mcp, namespace) = (world.mcp(), world.namespace());
    let sandbox = mcp.create(json!({"persistent": true, "disk_mb": 100}));
    let claim = format!("persistentvolumeclaims/{}", pod_of(&sandbox.id));
    assert_eq!(namespace.get(&claim)["spec"]["resources"]["requests"]["storage"], "100Mi");
    sandbox.sh("ls -A | wc -l >count; echo home >~/h; echo gone >removed; chmod 600 count");
    world.cli_ok(&["shutdown"]);
    assert_eq!(world.machines(), [""; 0]);

    // What no checkpoint has seen, since the server dies first.
    sandbox.call("exec", json!({"command": "sleep 3; rm removed; echo late >late", "background": true}));
    world.kill_daemon();
    std::thread::sleep(Duration::from_secs(7));
    namespace.send("DELETE", "pods", Value::Null);
    eventually("its pod has gone", || world.machines().is_empty() && mcp.try_call("list", json!({})).is_ok());
    assert_eq!(sandbox.sh("ls -A; stat -c %a count; cat late ~/h"), "count\nlate\n600\nlate\nhome\n");

    world.cli_ok(&["shutdown"]);
    namespace.send("DELETE", &claim, Value::Null);
    assert_mentions!(sandbox.exec("cat late"), "late\\n", "claim has gone");
    let other = mcp.create(json!({"persistent": true, "disk_mb": 10}));
    assert_mentions!(other.exec("for n in 1 2 3; do head -c 5M /dev/zero >$n; done; sleep 20"), "disk limit");
    for one in [other, sandbox] {
        one.call("destroy", json!({}));
    }
    eventually("no claim is left", || namespace.names("persistentvolumeclaims").is_empty());
}

cases! {
    a_pod_is_restricted_and_has_limits_a_deadline_and_no_token,
    what_the_user_has_not_set_up_is_named,
    what_the_cluster_refuses_is_told_in_its_own_words,
    an_evicted_sandbox_says_so_and_its_work_is_kept,
    a_new_daemon_adopts_what_no_client_owned_and_deletes_the_rest [Python, Curl],
    an_adoption_that_fails_costs_nothing,
    what_an_adoption_cannot_save_is_told,
    the_top_folder_is_the_sandboxs_own_and_in_its_snapshots [Namespaces],
    a_pod_ends_without_its_server,
    a_persistent_workspace_is_on_a_claim,
}
