//! Who can make a template privileged, and which runtime it then gets. The monitor and the guest are fakes here.

use serde_json::json;

use super::monitor::set_up;
use crate::harness::World;
use crate::{assert_mentions, cases};

const OWN: &str = "../.config/fumehood/templates/base.toml";

fn without_a_virtual_machine_it_is_refused_before_any_pull(world: &World) {
    let mcp = world.mcp();
    for runtime in ["embedded", "docker", "docker-runc", "kubernetes"] {
        let refusal = mcp.refusal("unavailable", "create", json!({"template": "docker", "runtime": runtime}));
        assert_mentions!(
            refusal,
            "privileged",
            &format!("`{runtime}` gives none"),
            "the runtime `firecracker`"
        );
    }
    let run = ["run", "--template", "docker", "--", "true"];
    let auto = world.fumehood().env("FUMEHOOD_RUNTIME", "auto").args(run).output().unwrap();
    assert_mentions!(String::from_utf8_lossy(&auto.stderr), "privileged", "FUMEHOOD_FIRECRACKER");
    assert!(world.audit().iter().all(|record| record["tool"] != "template pull"));
}

fn only_a_template_file_grants_it_and_auto_takes_a_machine(world: &World) {
    let mcp = set_up(world);
    let boots = || world.fake_firecracker().take_log().into_iter().filter(|line| line.starts_with("Boot"));
    mcp.refusal("invalid_argument", "create", json!({"privileged": true}));
    world.write(OWN, "privileged = true");
    let run = ["run", "--template", "base", "--", "true"];
    world.fumehood().env("FUMEHOOD_RUNTIME", "auto").args(run).output().unwrap();
    // It is not restored from the boot snapshot of the same image without privileges.
    assert_eq!(Vec::from_iter(boots()), ["Boot privileged"]);

    let read_only = json!({"workspace": ".", "workspace_mode": "read_only"});
    assert_mentions!(mcp.refusal("invalid_argument", "create", read_only), "privileged", "`copy`");
    world.write(OWN, "privileged = true\nuser = 'app'");
    assert_mentions!(mcp.refusal("invalid_argument", "create", json!({})), "`privileged` and `user`");
}

fn a_kernel_from_an_earlier_release_boots_all_but_privileged_templates(world: &World) {
    let mcp = set_up(world);
    world.sh("rmdir $(find ~/.local/state/fumehood/images -name engine-modules)");
    mcp.create(json!({"memory_mb": 64})).sh("true");
    world.write(OWN, "privileged = true");
    assert_mentions!(mcp.refusal("unavailable", "create", json!({})), "modules", "--kernel FILE");
}

cases! {
    without_a_virtual_machine_it_is_refused_before_any_pull,
    only_a_template_file_grants_it_and_auto_takes_a_machine,
    a_kernel_from_an_earlier_release_boots_all_but_privileged_templates,
}
