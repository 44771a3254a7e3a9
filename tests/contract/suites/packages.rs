//! What the release script makes of the binary under test.

use serde_json::{Value, json};

use crate::harness::{Mcp, World, binary, setting, text};
use crate::{assert_mentions, cases, checkout};

/// Packs the binary under test into `~/dist`.
fn release(world: &World) {
    world.write("greeting", "hello");
    checkout!(
        world,
        "Cargo.toml",
        "CHANGELOG.md",
        "LICENSE",
        "README.md",
        "docs/cli.md",
        "claude-skill/.mcp.json"
    );
    checkout!(
        world,
        "packaging/release.sh",
        "packaging/wheel.py",
        "packaging/npm.json",
        "packaging/apparmor"
    );
    checkout!(world, "packaging/fumehood.service", "packaging/manifest.json", "packaging/server.json");
    checkout!(world, "packaging/deb/control", "packaging/deb/postinst", "packaging/deb/prerm");
    world.sh(&format!(
        "{}cd; mkdir checkout/sdks; cp -R {sdks}/build/python {sdks}/build/typescript checkout/sdks; strip -o small {}
         BINARY=small DIST=dist NODE_MODULES=$MODULES bash checkout/packaging/release.sh {}-unknown-linux-gnu",
        world.with_node(),
        binary().display(),
        std::env::consts::ARCH,
        sdks = setting("SDKS").unwrap().display()
    ));
}

fn each_package_holds_a_working_program(world: &World) {
    release(world);
    world.sh("cd; tar -xzf dist/*.tar.gz --strip-components 1; dpkg-deb -x dist/*.deb deb; unzip -q dist/*.mcpb -d extension");
    for program in ["~/bin/fumehood", "~/deb/usr/bin/fumehood"] {
        assert_eq!(world.sh(&format!("{program} run cat greeting; {program} shutdown >&2")), "hello");
    }
    assert_mentions!(world.sh("dpkg-deb -f ~/dist/*.deb"), "libc6 (>= 2.", env!("CARGO_PKG_VERSION"));
    assert_mentions!(world.read("../deb/usr/share/apparmor/extra-profiles/fumehood"), "userns");
    let complete = ". ~/share/bash-completion/completions/fumehood; COMP_WORDS=(fumehood install cu) COMP_CWORD=2; _fumehood fumehood cu install";
    assert_eq!(world.sh(&format!("bash -c '{complete}; echo $COMPREPLY'")), "cursor\n");

    world.sh(&format!("{}node $MODULES/.bin/mcpb validate ~/extension/manifest.json", world.with_node()));
    let manifest = world
        .read("../extension/manifest.json")
        .replace("${__dirname}", &format!("{}/extension", world.home.display()));
    let manifest: Value =
        serde_json::from_str(&manifest.replace("${user_config.folders}", world.project.to_str().unwrap()))
            .unwrap();
    let launch = &manifest["server"]["mcp_config"];
    let mcp = Mcp::start(
        world
            .command(text(&launch["command"]))
            .args(launch["args"].as_array().unwrap().iter().map(text))
            .current_dir("/"),
    );
    assert_eq!(mcp.on_project().sh("cat greeting"), "hello");

    let listing: Value = serde_json::from_str(&world.read("../dist/server.json")).unwrap();
    assert_eq!(listing["packages"][0]["fileSha256"], json!(world.sh("sha256sum ~/dist/*.mcpb")[..64]));
}

/// Both are installed from their files alone, into folders that are not on the `PATH`.
fn the_wheel_and_the_npm_package_work_and_leave_an_entry_that_lasts(world: &World) {
    release(world);
    let (node, sdks) = (world.with_node(), setting("SDKS").unwrap());
    world.sh(&format!(
        "{node}cd; python3 -m venv --without-pip venv
         {0}/python/bin/pip --python venv/bin/python install -q --no-index --no-deps dist/*.whl
         echo {0}/python/lib/*/site-packages >$(echo venv/lib/*/site-packages)/requirements.pth
         npm install --silent --offline --no-audit --prefix npm ./dist/*.tgz",
        sdks.display()
    ));
    let python =
        "import fumehood\nwith fumehood.sandbox(workspace='.') as s: print(s.exec('cat greeting').stdout)";
    let script = "import { withSandbox } from 'fumehood'; await withSandbox(async (s) => console.log((await s.exec('cat greeting')).stdout), {workspace: '.'})";
    world.write("../use.py", python);
    world.write("../npm/use.mjs", script);
    assert_eq!(world.sh(&format!("{node}~/venv/bin/python ~/use.py; node ~/npm/use.mjs")), "hello\nhello\n");

    for (program, install) in
        [("~/venv/bin/fumehood", "~/venv"), ("~/npm/node_modules/.bin/fumehood", "~/npm")]
    {
        let ran =
            world.sh(&format!("{node}echo ' there' | {program} run -- 'cat greeting -; exit 7' || echo $?"));
        assert_eq!(ran, "hello there\n7\n");
        world.sh(&format!("{node}PATH=$(dirname {program}):$PATH fumehood install cursor --yes; {program} shutdown; rm -r {install}"));
        let entry = serde_json::from_str::<Value>(&world.read("../.cursor/mcp.json")).unwrap()["mcpServers"]
            ["fumehood"]
            .take();
        let mcp = Mcp::start(world.command(text(&entry["command"])).arg("mcp"));
        assert_eq!(mcp.on_project().sh("cat greeting"), "hello");
        std::fs::remove_file(text(&entry["command"])).unwrap();
    }
}

cases! {
    each_package_holds_a_working_program [Packers, NodeClients, Sdks],
    the_wheel_and_the_npm_package_work_and_leave_an_entry_that_lasts [Packers, NodeClients, Sdks],
}
