//! Acting as root or as another user: `user` on the tools, and `sudo`.

use serde_json::json;

use crate::harness::{World, eventually, text};
use crate::{assert_mentions, cases};

/// Makes the target's image the template, with a user who is not root.
fn as_ordinary_user(world: &World) -> serde_json::Value {
    if !world.target.has_image {
        return json!({});
    }
    world.write(
        "../.config/fumehood/templates/plain.toml",
        format!("image = '{}'\nuser = 'www-data'", world.target.template()),
    );
    json!({"template": "plain"})
}

fn has_all_users(world: &World) -> bool {
    !["embedded", "kubernetes"].contains(&world.target.runtime)
}

fn sudo_and_user_act_as_root_and_nothing_after_them_does(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.create(as_ordinary_user(world));
    let own = sandbox.sh("id -u");
    assert_ne!(own, "0\n");
    assert_eq!(
        sandbox.call("exec", json!({"command": "id -u; echo $USER", "user": "root"}))["stdout"],
        "0\nroot\n"
    );
    let result = sandbox
        .exec("echo in | A=kept sudo -n B=set sh -c 'id -u; cat; echo $A $B; pwd -P; sudo id -u; exit 3'");
    assert_eq!(
        (text(&result["stdout"]), &result["exit_code"]),
        ("0\nin\nkept set\n/workspace\n0\n", &json!(3))
    );
    assert_mentions!(sandbox.exec("sudo nowhere")["stderr"], "nowhere");
    assert_eq!(sandbox.sh("id -u"), own);

    assert_eq!(
        sandbox.call("exec", json!({"command": "sudo sleep 4321", "timeout_seconds": 2}))["timed_out"],
        true
    );
    eventually("root's command has gone", || sandbox.sleepers(4321) == 0);
    assert_mentions!(
        sandbox.refusal("invalid_argument", "exec", json!({"command": "id", "user": "ghost"})),
        "no user"
    );
    assert!(world.events("call").iter().any(|call| call["arguments"]["user"] == "root"));
}

fn the_file_tools_take_a_user(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.create(as_ordinary_user(world));
    let path = if world.target.has_image { "/etc/secret" } else { "/tmp/secret" };
    sandbox.call("write_file", json!({"path": path, "content": "one\n", "user": "root"}));
    sandbox.sh(&format!("sudo chmod 600 {path}"));
    sandbox.call("edit_file", json!({"path": path, "old_text": "one", "new_text": "two", "user": "root"}));
    assert_eq!(sandbox.call("read_file", json!({"path": path, "user": "0"}))["content"], "two\n");
    if has_all_users(world) {
        sandbox.refusal("denied", "read_file", json!({"path": path}));
        sandbox.refusal("denied", "read_file", json!({"path": path, "user": "nobody"}));
        sandbox.call("write_file", json!({"path": "/tmp/theirs", "content": "", "user": "nobody"}));
        assert_eq!(
            sandbox.sh("stat -c %U /etc/secret /tmp/theirs; sudo -u nobody id -un"),
            "root\nnobody\nnobody\n"
        );
        sandbox.fails("sudo cat /proc/1/fd/0 /proc/1/mem");
    } else {
        assert_mentions!(
            sandbox.refusal("invalid_argument", "exec", json!({"command": "id", "user": "nobody"})),
            "template `base`"
        );
        assert_mentions!(sandbox.exec("sudo -u nobody id")["stderr"], "template `base`");
    }
}

fn sudo_installs_a_package_that_adds_a_user(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.create(as_ordinary_user(world));
    if world.target.has_image {
        let script = r#"set -e; mkdir -p /tmp/p/DEBIAN /tmp/p/usr/bin; cd /tmp/p; echo 'echo installed' >usr/bin/tool
            printf 'Package: tool\nVersion: 1\nArchitecture: all\nMaintainer: a\nDescription: a\n' >DEBIAN/control
            printf '#!/bin/sh -e\n[ $(id -u) = 0 ]; useradd tool; chown tool /usr/bin/tool\n' >DEBIAN/postinst; chmod 755 DEBIAN/postinst usr/bin/tool
            dpkg-deb --root-owner-group -b . ../tool.deb >&2; sudo apt-get install -y ../tool.deb >&2; tool"#;
        assert_eq!(sandbox.sh(script), "installed\n");
    }
    sandbox.fails("sudo mount -t tmpfs none /tmp || sudo unshare -U true");
}

cases! {
    sudo_and_user_act_as_root_and_nothing_after_them_does,
    the_file_tools_take_a_user,
    sudo_installs_a_package_that_adds_a_user,
}
