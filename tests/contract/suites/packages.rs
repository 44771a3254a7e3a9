//! What the release script makes of the binary under test.

use serde_json::{Value, json};

use crate::harness::{Mcp, World, binary, text};
use crate::{assert_mentions, cases, checkout};

fn each_package_holds_a_working_program(world: &World) {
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
        "packaging/apparmor",
        "packaging/fumehood.service",
        "packaging/manifest.json",
        "packaging/server.json"
    );
    checkout!(world, "packaging/deb/control", "packaging/deb/postinst", "packaging/deb/prerm");
    world.write("greeting", "hello");
    world.sh(&format!(
        "cd; strip -o small {}; BINARY=small DIST=dist bash checkout/packaging/release.sh {}-unknown-linux-gnu
         tar -xzf dist/*.tar.gz --strip-components 1; dpkg-deb -x dist/*.deb deb; unzip -q dist/*.mcpb -d extension",
        binary().display(),
        std::env::consts::ARCH
    ));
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

cases! {
    each_package_holds_a_working_program [Packers, NodeClients],
}
