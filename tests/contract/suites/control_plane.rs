//! The kubernetes runtime against an API server that the test may stop, and a node that misbehaves on request.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use super::pods::{await_daemon, pod_of, refused, restart, unowned};
use crate::harness::cluster::Namespace;
use crate::harness::{Mcp, Sandbox, Site, World, binary, eventually, own_cluster, text};
use crate::{assert_mentions, cases, checkout};

fn class(name: &str) -> String {
    format!("kubernetes.runtime_class = '{name}'")
}

fn a_pod_with_an_interface_needs_silence_and_a_policy_that_allows_nothing(world: &World) {
    let (namespace, create) =
        (world.namespace(), |name| refused(world, "unavailable", &class(name), json!({})));
    assert_mentions!(create("leaky"), "network is not closed", "reached the API server at 198.51.100.1:443");

    let (mcp, ()) = (world.mcp(), world.configure(&class("wired")));
    let sandbox = mcp.sandbox();
    assert_mentions!(sandbox.created["warnings"], "pids", "podPidsLimit");
    assert_eq!(sandbox.sh("whoami; touch /usr/bin/mine ~/mine"), "agent\n");
    let snapshot = sandbox.call("snapshot", json!({}))["snapshot_id"].take();
    sandbox.call("destroy", json!({}));
    let restored = mcp.create(json!({"from_snapshot": snapshot}));
    restored.sh("ls /usr/bin/mine ~/mine");
    restored.call("destroy", json!({}));

    // Its guest has no more rights than a command.
    let sandbox = mcp.create(json!({"disk_mb": 10, "persistent": true}));
    sandbox.sh("head -c 3M /dev/zero >~/restored");
    let hidden = "mkdir -m 300 e; chmod 300 .; for n in 1 2 3; do head -c 5M /dev/zero >e/$n; done; sleep 20";
    assert_mentions!(sandbox.exec(hidden), "disk limit");
    eventually("the modes are as they were", || sandbox.sh("stat -c %a . e") == "300\n300\n");
    world.cli_ok(&["shutdown"]);
    let again = sandbox.exec("rm e/1 && echo tidied");
    assert!(again["stdout"] == "tidied\n" && !again.to_string().contains("disk limit"), "{again}");
    assert_eq!(sandbox.sh("ls"), "e\n");
    sandbox.call("destroy", json!({}));

    let open = json!({"podSelector": {}, "policyTypes": ["Egress"], "egress": [{"ports": [{"port": 53}]}]});
    let metadata = json!({"name": "dns", "namespace": namespace.name});
    namespace.cluster.add(json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": open}));
    assert_mentions!(create("wired"), "the NetworkPolicy dns lets traffic through");
    namespace.kubectl("delete networkpolicies --all");
    assert_mentions!(create("wired"), "no NetworkPolicy denies its egress");
    let sealed = json!({"workspace": ".", "workspace_mode": "read_only"});
    assert_mentions!(refused(world, "unavailable", &class("wired"), sealed), "read-only", "runtime_class");
}

fn a_class_that_is_not_what_it_claims_is_refused(world: &World) {
    let create = |config| refused(world, "unavailable", config, json!({}));
    assert_mentions!(create("kubernetes.isolation = 'user-kernel'"), "cannot find gVisor as the kernel");
    assert_mentions!(create("kubernetes.isolation = 'vm'"), "no virtual machine");
    assert_mentions!(refused(world, "denied", "min_isolation = 'vm'", json!({})), "gives shared-kernel");
}

fn under_gvisor_a_pod_is_isolated_and_outlasts_its_notice(world: &World) {
    let site = Site::start(world);
    site.configure(world, &format!("{}\nnetwork.allow = ['a.example.test:{{http}}']", class("gvisor")));
    world.write("f", "old\n");
    let mcp = world.mcp();
    let sealed = mcp.create(json!({"workspace": ".", "workspace_mode": "read_only"}));
    assert_mentions!(sealed.exec("cat f; echo new >f"), "old", "Read-only file system");
    let sandbox = mcp.on_project();
    assert_eq!(sandbox.created["isolation"], "user-kernel");
    assert_eq!(
        sandbox.sh("whoami; touch /usr/bin/mine /mine; grep -c : /proc/net/dev; kill 1 || echo safe"),
        "root\n1\nsafe\n"
    );
    sandbox.sh(&site.fill("curl -sf http://a.example.test:{http}/visit; curl -sf --noproxy '*' http://a.example.test:{http}/visit"));
    assert_eq!(site.count("/visit"), 2);

    // dpkg gives up at any other answer.
    assert_mentions!(sandbox.exec("rmdir /usr.dpkg-tmp"), "No such file");

    let waiting = sandbox.begin("echo work >f; sleep 300");
    eventually("the command runs", || sandbox.sleepers(300) == 1);
    world.namespace().tell_to_stop(&pod_of(&sandbox.id));
    assert_mentions!(mcp.finish_call(waiting).unwrap_err(), "its node told its pod to stop");
    let kept = mcp.call("list", json!({}))["snapshots"][0]["snapshot_id"].take();
    assert_mentions!(mcp.call("changes", json!({"sandbox_id": kept})), "+work");
}

fn by_another_address(mut config: Value) -> Value {
    let server = &mut config["clusters"][0]["cluster"];
    server["server"] = text(&server["server"]).replace("127.0.0.1", "localhost").into();
    server["tls-server-name"] = "127.0.0.1".into();
    config
}

fn rename_context(world: &World, mut config: Value) {
    [config["contexts"][0]["name"], config["current-context"]] = ["renamed".into(), "renamed".into()];
    world.write("../.kube/config", config.to_string());
}

fn a_new_route_serves_when_a_sandboxs_own_has_gone(world: &World) {
    let (mcp, namespace) = (world.mcp(), world.namespace());
    // One of its pods ends, and the context is replaced, while no daemon runs.
    let return_of = |sandbox: Sandbox, ending: &str| {
        world.kill_daemon();
        namespace.send("DELETE", &format!("pods/{}", pod_of(ending)), Value::Null);
        eventually("that pod has gone", || !world.machines().contains(&ending.into()));
        rename_context(world, by_another_address(namespace.kubeconfig.clone()));
        await_daemon(&mcp);
        let result = sandbox.exec("true");
        sandbox.call("destroy", json!({}));
        world.write("../.kube/config", namespace.kubeconfig.to_string());
        result
    };
    let kept = unowned(world, &mcp, &["--persistent"]);
    let own = kept.id.clone();
    assert_mentions!(return_of(kept, &own), "/workspace is as it was");

    world.configure(&format!(
        "services.db = {{ image = '{}', command = 'sleep 300' }}",
        world.target.template()
    ));
    let served = unowned(world, &mcp, &[]);
    let sidecar = text(&served.created["services"][0]["sandbox_id"]).to_owned();
    assert_mentions!(return_of(served, &sidecar), "the sandbox ran on", "`db` had ended");
}

fn a_login_that_is_refused_costs_no_other_its_sandboxes(world: &World) {
    let (mcp, namespace) = (world.mcp(), world.namespace());
    let (sandbox, mut config) = (mcp.sandbox(), namespace.kubeconfig.clone());
    let mut refusal_of = |token: &str| {
        config["users"][0]["user"]["token"] = token.into();
        let file = world.write("../other", config.to_string());
        Mcp::start(world.fumehood().arg("mcp").env("KUBECONFIG", file)).refusal(
            "unavailable",
            "create",
            json!({}),
        )
    };
    assert_mentions!(refusal_of("expired"), "renew the kubeconfig's login");
    for (account, rights, lack) in [
        ("viewer", "--verb=list,delete --resource=pods", "cannot exec"),
        ("visitor", "--verb=list,get --resource=pods,pods/exec", "cannot delete"),
    ] {
        let whom = format!("{}:{account}", namespace.name);
        namespace.kubectl(&format!("create serviceaccount {account}"));
        namespace.kubectl(&format!("create role {account} {rights}"));
        namespace.kubectl(&format!("create rolebinding {account} --role={account} --serviceaccount={whom}"));
        assert_mentions!(
            refusal_of(namespace.kubectl(&format!("create token {account}")).trim()),
            lack,
            &whom
        );
    }
    sandbox.call("destroy", json!({}));
    assert_eq!(world.machines(), [""; 0]);
}

fn a_change_of_the_kubeconfig_costs_no_pod_and_no_claim(world: &World) {
    let (mcp, namespace) = (world.mcp(), world.namespace());
    let stopped = mcp.create(json!({"persistent": true}));
    world.cli_ok(&["shutdown"]);
    await_daemon(&mcp);
    let (kept, plain) = (mcp.create(json!({"persistent": true})), unowned(world, &mcp, &[]));
    kept.sh("echo work >f");
    let config = by_another_address(namespace.kubeconfig.clone());
    world.write("../.kube/config", config.to_string());
    let other = mcp.sandbox();
    assert_eq!([&kept, &plain, &other].map(|one| one.sh("cat f || true")), ["work\n", "", ""]);
    restart(world, &mcp);
    for one in [&kept, &plain] {
        assert_mentions!(one.exec("true"), "the sandbox ran on");
    }
    world.cli_ok(&["shutdown"]);

    let elsewhere = Namespace::new(namespace.cluster.clone());
    let context =
        json!({"cluster": config["clusters"][0]["name"], "user": "other", "namespace": elsewhere.name});
    let user = json!({"name": "other", "user": elsewhere.kubeconfig["users"][0]["user"]});
    let mut switched = config.clone();
    switched["users"].as_array_mut().unwrap().push(user);
    switched["contexts"].as_array_mut().unwrap().push(json!({"name": "other", "context": context}));
    switched["current-context"] = "other".into();
    world.write("../.kube/config", switched.to_string());
    for one in [&kept, &stopped] {
        let refusal = one.refusal("unavailable", "exec", json!({"command": "true"}));
        assert_mentions!(refusal, &namespace.name, &elsewhere.name, "switch back");
    }
    world.write("../.kube/config", config.to_string());
    assert_mentions!(kept.exec("cat f"), "work", "/workspace is as it was");
    assert_mentions!(stopped.exec("true"), "/workspace is as it was");
}

fn a_pod_that_is_made_again_is_not_adopted(world: &World) {
    let (mcp, namespace) = (world.mcp(), world.namespace());
    let sandbox = unowned(world, &mcp, &[]);
    let (name, mut pod) = (pod_of(&sandbox.id), namespace.get("pods")[0].take());
    world.kill_daemon();
    namespace.send("DELETE", "pods", Value::Null);
    eventually("it has gone", || world.machines().is_empty());
    pod["metadata"] = json!({"name": name, "labels": pod["metadata"]["labels"]});
    namespace.send("POST", "pods", pod);
    eventually("it is deleted", || mcp.try_call("list", json!({})).is_ok() && world.machines().is_empty());
    sandbox.refusal("not_found", "exec", json!({"command": "true"}));
}

fn a_pod_that_does_not_start_is_explained_and_removed(world: &World) {
    let unpulled = refused(world, "unavailable", &class("offline"), json!({}));
    assert_mentions!(unpulled, "ErrImagePull", "manifest unknown", "pull_secret");
    let stuck = refused(
        world,
        "unavailable",
        &format!("{}\nkubernetes.start_seconds = 6", class("stuck")),
        json!({}),
    );
    assert_mentions!(stuck, "FailedCreatePodSandBox: no runtime", "start_seconds");
}

fn each_create_makes_the_same_calls_under_one_watch(world: &World) {
    let (mcp, ()) = (world.mcp(), world.configure(&class("scripted")));
    let sandboxes = [(); 5].map(|()| mcp.sandbox());
    sandboxes[0].call("destroy", json!({}));
    let once = ["list sandboxes", "list persistentvolumeclaims", "list pods", "watch pods"];
    let each = ["create pods", "get pods/exec"].repeat(5);
    assert_eq!(world.namespace().calls(), [&once[..], &each, &["delete pods"]].concat());
}

fn sandboxes_and_their_calls_outlast_the_api_server(world: &World) {
    let world = &World::in_cluster(world.target, Some(&world.library), Some(own_cluster()));
    let (site, namespace) = (Site::start(world), world.namespace());
    site.configure(world, "network.allow = ['a.example.test:{http}']");
    let mcp = world.mcp();
    let (sandbox, doomed) = (mcp.sandbox(), mcp.sandbox());
    let command = "echo before; until test -e go; do sleep 0.1; done; echo after";
    let waiting =
        mcp.begin_call("exec", json!({"sandbox_id": sandbox.id, "command": command, "wait_seconds": 110}));
    let visits = site.fill("while :; do curl -s http://a.example.test:{http}/visit; sleep 0.2; done");
    sandbox.call("exec", json!({"command": visits, "background": true}));
    let goes_on = || {
        let before = site.count("/visit");
        eventually("it has its network again, with no call", || site.count("/visit") > before + 1);
    };
    let bind = |account| {
        let subjects = json!({"subjects": [{"kind": "ServiceAccount", "name": account}]});
        namespace.kubectl(&format!("patch rolebinding fumehood --patch={subjects}"));
    };
    goes_on();
    // For longer than a pod is dialled.
    bind("another");
    namespace.cluster.node.as_ref().unwrap().hang_up.notify_waiters();
    std::thread::sleep(std::time::Duration::from_secs(32));
    bind("fumehood");
    goes_on();

    namespace.cluster.without_api_server(|| {
        assert_mentions!(mcp.refusal("unavailable", "create", json!({})), "Check that the cluster is up");
        // The watch must come back even so.
        rename_context(world, namespace.kubeconfig.clone());
        doomed.call("destroy", json!({}));
    });
    goes_on();
    sandbox.sh("touch go");
    assert_eq!(sandbox.finish(waiting)["stdout"], "before\nafter\n");
    eventually("the deletion is made up for", || world.machines() == [sandbox.id.clone()]);
    assert_eq!(mcp.sandbox().sh("echo new"), "new\n");
    namespace.send("DELETE", &format!("pods/{}", pod_of(&sandbox.id)), Value::Null);
    eventually("the watch is back", || sandbox.listed().is_null());
}

/// The test plays the controller, under a definition that takes any fields.
fn sandbox_resources_are_used_where_the_cluster_has_them(world: &World) {
    let world = &World::in_cluster(world.target, Some(&world.library), Some(own_cluster()));
    let (namespace, mcp) = (world.namespace(), world.mcp());
    let any = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    namespace.cluster.add(json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "sandboxes.agents.x-k8s.io"},
        "spec": {
            "group": "agents.x-k8s.io", "scope": "Namespaced", "names": {"kind": "Sandbox", "plural": "sandboxes"},
            "versions": [{"name": "v1beta1", "served": true, "storage": true, "schema": any}],
        },
    }));
    let all = || {
        namespace
            .cluster
            .get(&format!("/apis/agents.x-k8s.io/v1beta1/namespaces/{}/sandboxes", namespace.name))
    };
    eventually("it is served", || all().is_array());

    let creating = mcp.begin_call("create", json!({}));
    eventually("there is a Sandbox", || all() != json!([]));
    let (mut resource, pods) = (all()[0].take(), world.machines());
    assert_eq!(json!([pods, resource["spec"]["shutdownPolicy"]]), json!([[], "Delete"]));
    let mut pod = resource["spec"]["podTemplate"].take();
    pod["metadata"]["name"] = resource["metadata"]["name"].take();
    namespace.send("POST", "pods", pod);
    let id = mcp.finish_call(creating).unwrap()["sandbox_id"].take();
    assert_eq!(mcp.call("exec", json!({"sandbox_id": id, "command": "echo hello"}))["stdout"], "hello\n");
    mcp.call("destroy", json!({"sandbox_id": id}));
    assert_eq!(json!([all(), world.machines()]), json!([[], []]));

    assert_mentions!(
        refused(world, "unavailable", "kubernetes.schedule_seconds = 1", json!({})),
        "controller"
    );
    namespace.set_quota("pods", "0");
    assert_mentions!(refused(world, "limit_exceeded", "", json!({})), "exceeded quota");
    assert_eq!(all(), json!([]));
}

fn the_login_may_be_a_plugins_or_a_service_accounts(world: &World) {
    let (mut kubeconfig, ()) = (world.namespace().kubeconfig.clone(), world.configure(&class("scripted")));
    let (token, cluster) =
        (kubeconfig["users"][0]["user"]["token"].take(), kubeconfig["clusters"][0]["cluster"].clone());
    let credential = json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": token}});
    let plugin = world.write("../bin/log-in", "#!/bin/sh\necho CANARY >&2; cat ~/credential");
    std::fs::set_permissions(plugin, PermissionsExt::from_mode(0o755)).unwrap();
    kubeconfig["users"][0]["user"] =
        json!({"exec": {"apiVersion": credential["apiVersion"], "command": "log-in"}});
    world.write("../.kube/config", kubeconfig.to_string());
    let mcp =
        Mcp::start(world.fumehood().arg("mcp").env("PATH", format!("{}/bin:/usr/bin", world.home.display())));
    let complaint = mcp.refusal("unavailable", "create", json!({}));
    assert!(complaint.contains("login does not work") && !complaint.contains("CANARY"), "{complaint}");
    world.write("../credential", credential.to_string());
    mcp.sandbox();
    world.cli_ok(&["shutdown"]);

    let (host, port) = text(&cluster["server"]).trim_start_matches("https://").split_once(':').unwrap();
    let script = format!(
        "rm ~/.kube/config; mount -t tmpfs run /run; mkdir -p /run/secrets/kubernetes.io/serviceaccount; cd $_
        printf %s {token} >token; echo {} >namespace; echo {} | base64 -d >ca.crt; cd ~/project
        KUBERNETES_SERVICE_HOST={host} KUBERNETES_SERVICE_PORT={port} exec {} mcp",
        world.namespace().name, cluster["certificate-authority-data"], binary().display()
    );
    Mcp::start(world.command("unshare").args(["--mount", "bash", "-ec", &script])).sandbox();
}

fn the_servers_manifests_are_admitted(world: &World) {
    checkout!(
        world,
        "packaging/kubernetes/kustomization.yaml",
        "packaging/kubernetes/config.toml",
        "packaging/kubernetes/sandboxes.yaml",
        "packaging/kubernetes/server.yaml",
    );
    let (cluster, folder) = (&world.namespace().cluster, world.home.join("checkout/packaging/kubernetes"));
    cluster.kubectl(&["apply", "--validate=strict", "--kustomize", folder.to_str().unwrap()], "");
    let may = |words: &str| {
        let question =
            format!("auth can-i --list --as=system:serviceaccount:fumehood-server:fumehood {words}");
        cluster.kubectl(&Vec::from_iter(question.split(' ')), "").contains("pods")
    };
    assert_eq!(
        [may("-n fumehood-sandboxes"), may("-n fumehood-server"), may("-n default")],
        [true, false, false]
    );
    let mut show = world.fumehood();
    let shown =
        show.args(["policy", "show"]).env("FUMEHOOD_CONFIG", folder.join("config.toml")).output().unwrap();
    assert_mentions!(String::from_utf8_lossy(&shown.stdout), "fumehood-sandboxes");
}

cases! {
    a_pod_with_an_interface_needs_silence_and_a_policy_that_allows_nothing [Registry],
    a_class_that_is_not_what_it_claims_is_refused,
    under_gvisor_a_pod_is_isolated_and_outlasts_its_notice [Curl],
    a_change_of_the_kubeconfig_costs_no_pod_and_no_claim,
    a_new_route_serves_when_a_sandboxs_own_has_gone,
    a_login_that_is_refused_costs_no_other_its_sandboxes,
    a_pod_that_is_made_again_is_not_adopted,
    a_pod_that_does_not_start_is_explained_and_removed,
    each_create_makes_the_same_calls_under_one_watch,
    sandboxes_and_their_calls_outlast_the_api_server [Curl],
    sandbox_resources_are_used_where_the_cluster_has_them,
    the_login_may_be_a_plugins_or_a_service_accounts [OwnEngine],
    the_servers_manifests_are_admitted,
}
