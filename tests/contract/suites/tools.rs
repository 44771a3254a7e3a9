//! The user's own programs and settings in a `host` sandbox.

use serde_json::json;

use crate::harness::{Mcp, World, rust_toolchain};
use crate::{assert_mentions, cases};

/// A client whose `PATH` begins with these folders of the home folder.
fn client_with_path(world: &World, folders: &[&str]) -> Mcp {
    let own: String =
        folders.iter().map(|folder| format!("{}:", world.home.join(folder).display())).collect();
    Mcp::start(world.fumehood().arg("mcp").env("PATH", own + "/usr/local/bin:/usr/bin:/bin"))
}

fn a_program_on_the_users_path_runs_wherever_it_is_installed(world: &World) {
    world.sh(
        r#"cd; script() { mkdir -p $(dirname $1); printf '#!%s\n%s\n' "$2" "$3" >$1; chmod 700 $1; }
        script .local/bin/plain /bin/sh 'echo plain'
        python3 -m venv --without-pip .local/share/pipx/tool; echo 'WORD = "pipx"' >$(echo .local/share/pipx/tool/lib/*/site-packages)/own.py
        script .local/share/pipx/tool/bin/tool $HOME/.local/share/pipx/tool/bin/python 'import own; print(own.WORD)'
        ln -s ../share/pipx/tool/bin/tool .local/bin
        script apps/v2/bin/app /bin/sh 'cat $(dirname $0)/../lib/word'; mkdir apps/v2/lib; echo linked >apps/v2/lib/word; ln -s v2 apps/current
        script .local/share/real/wrapped /bin/sh 'echo wrapped'; script .local/bin/wrapper /bin/sh 'exec "$HOME/.local/share/real/wrapped" "$@"'
        script scripts/cat /bin/sh 'echo own cat'; chmod -R go+rX apps scripts .local/share/real
        for file in .local/bin/.env .local/bin/notes .local/share/other apps/v2/config scripts/notes; do echo CANARY >$file; done"#,
    );
    let mcp = client_with_path(world, &[".local/bin", "apps/current/bin"]);
    let sandbox = mcp.sandbox();
    assert_eq!(
        sandbox.sh("plain; tool; app; wrapper; grep -rs CANARY ~; true"),
        "plain\npipx\nlinked\nwrapped\n"
    );
    let mcp = client_with_path(world, &["scripts"]);
    assert_eq!(mcp.sandbox().sh("cat; grep -rs CANARY ~; true"), "own cat\n");
}

fn a_program_that_cannot_be_shown_is_named(world: &World) {
    world.sh("cd; mkdir -p .ssh/bin bin; echo CANARY >.ssh/bin/ls; chmod +x .ssh/bin/ls; ln -s ../.ssh/bin/ls bin/cat");
    let mcp = client_with_path(world, &["bin", ".ssh/bin"]);
    let sandbox = mcp.sandbox();
    assert_mentions!(sandbox.created["warnings"], "cannot be shown safely", "/bin/cat", ".ssh/bin");
    assert_eq!(sandbox.sh("grep -Rs CANARY ~; true"), "");
}

fn no_secret_comes_in_with_a_program_or_an_environment(world: &World) {
    world.sh(
        r"cd; put() { mkdir -p $(dirname $1); echo $2 >$1; }
        for top in .local/share/virtualenvs/other .pyenv/versions/3/envs/other venvs/x; do
            put $top/pyvenv.cfg; put $top/pip.conf CANARY; put $top/bin/postactivate 'export SECRET_KEY=CANARY'
        done
        put .local/lib/app/.env CANARY; put tools/share/.env CANARY; put tools/bin/keys.sh 'export TOKEN=CANARY'
        put tools/bin/wrap 'export API_KEY=CANARY; exec true'; put tools/bin/plain 'echo plain'; chmod +x tools/bin/wrap tools/bin/plain",
    );
    let mcp = client_with_path(world, &["venvs/x/bin", "tools/bin"]);
    let sandbox = mcp.sandbox();
    assert_eq!(sandbox.sh("grep -Rs CANARY ~; ls ~/.local/share/virtualenvs; plain"), "other\nplain\n");
    assert_mentions!(sandbox.created["warnings"], "cannot be shown safely", "tools/bin/wrap");
}

fn a_projects_links_bring_nothing_of_the_hosts(world: &World) {
    world.sh(
        "mkdir -p .venv/bin tools ~/private/bin ~/private/lib; echo CANARY | tee ~/private/lib/a >~/private/bin/python; chmod +x ~/private/bin/python
        touch .venv/pyvenv.cfg; ln -s ~/private/bin/python .venv/bin; ln -s ~/private/bin/python tools",
    );
    let mcp = client_with_path(world, &["project/tools", "project/.venv/bin"]);
    for sandbox in [mcp.on_project(), mcp.sandbox()] {
        assert_eq!(sandbox.sh("grep -Rs CANARY ~; true"), "");
    }
}

fn the_time_zone_and_the_locale_follow(world: &World) {
    let mcp = Mcp::start(world.fumehood().arg("mcp").envs([
        ("TZ", "XYZ-9"),
        ("LANG", "POSIX"),
        ("LC_TIME", "C.utf8"),
    ]));
    assert_eq!(mcp.sandbox().sh("date +%z; echo $LANG $LC_TIME"), "+0900\nPOSIX C.utf8\n");
    let zone = "date +%Z; readlink /etc/localtime; true";
    assert_eq!(world.mcp().sandbox().sh(zone), world.sh(zone));
}

fn installs_for_the_user_go_in_the_sandboxs_home(world: &World) {
    world.write("js/package.json", r#"{"name": "a", "version": "1.0.0", "bin": {"by-npm": "a.js"}}"#);
    world.write("js/a.js", "#!/usr/bin/env node\nconsole.log('npm')");
    world.write("rs/Cargo.toml", "package = { name = 'by-cargo', version = '1.0.0', edition = '2021' }");
    world.write("rs/src/main.rs", "fn main() { println!(\"cargo\") }");
    world.write("py/own.py", "def main(): print('pip')");
    world.write("py/own-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: own\nVersion: 1\n");
    world.write("py/own-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n");
    world.write("py/own-1.dist-info/entry_points.txt", "[console_scripts]\nby-pip = own:main");
    world.sh("cd py; touch own-1.dist-info/RECORD; python3 -m zipfile -c ../own-1-py3-none-any.whl *; mkdir -p ~/.local/bin ~/.local/lib ~/.cargo/bin");
    let rust = rust_toolchain().unwrap().join("bin");
    let mcp = client_with_path(world, &[".local/bin", ".cargo/bin", rust.to_str().unwrap()]);
    let sandbox = mcp.on_project();
    sandbox.sh("npm install -g --offline ./js && pip3 install --user --no-index *.whl && cargo install --offline --debug --path rs");
    assert_eq!(sandbox.sh("by-npm; by-pip; by-cargo"), "npm\npip\ncargo\n");
    assert_eq!(world.sh("find ~/.local/bin ~/.local/lib ~/.cargo -type f -o -type l"), "");
}

fn chromium_starts(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let command = "chromium --headless --no-sandbox --disable-background-networking --dump-dom 'data:text/html,<script>document.write(6 * 7)</script>'";
    assert_mentions!(sandbox.sh(command), "<body>42");
}

fn the_old_home_path_is_a_second_name(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    sandbox.call("write_file", json!({"path": "/home/agent/a", "content": "1"}));
    assert_eq!(sandbox.sh("cat ~/a; echo $HOME"), format!("1{}\n", world.home.display()));
}

cases! {
    a_program_on_the_users_path_runs_wherever_it_is_installed [Python],
    a_program_that_cannot_be_shown_is_named,
    no_secret_comes_in_with_a_program_or_an_environment,
    a_projects_links_bring_nothing_of_the_hosts,
    the_time_zone_and_the_locale_follow,
    installs_for_the_user_go_in_the_sandboxs_home [Npm, Pip, Cargo],
    chromium_starts [Chromium],
    the_old_home_path_is_a_second_name,
}
