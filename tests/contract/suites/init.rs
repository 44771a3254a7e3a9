//! `fumehood init`.

use super::registries::{publish_package, publish_wheel};
use crate::harness::{Site, World};
use crate::{assert_mentions, cases};

fn after_it_pip_and_npm_just_work(world: &World) {
    let site = Site::start(world);
    site.configure(world, "");
    publish_wheel(world, &site);
    publish_package(world, &site);
    world.write("requirements.txt", "greeter\n");
    world.write("web/package.json", r#"{"dependencies": {"greeter": "1"}}"#);
    world.write(".gitignore", "node_modules\n");
    assert_mentions!(world.cli_ok(&["init", "--yes"]), "@npm", "@pip");

    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    assert_eq!(sandbox.sh("python3 -c 'import greeter'; cd web; node -r greeter -e ''"), "hello\n");
    sandbox.sh("pip install --force-reinstall greeter");
    assert_eq!((sandbox.changed(), world.requests()), (vec![], vec![]));
}

fn its_setup_works_with_the_hosts_dependencies_and_without(world: &World) {
    let site = Site::start(world);
    site.configure(world, "");
    publish_wheel(world, &site);
    publish_package(world, &site);
    world.write("requirements.txt", "greeter\n");
    world.write("package.json", r#"{"dependencies": {"greeter": "1"}}"#);
    world.write(".gitignore", "node_modules\n.venv\n");
    world.sh("python3 -m venv --without-pip .venv; npm install --no-audit --no-update-notifier");
    let proposal: toml::Table = world.cli_ok(&["init", "--yes"]).parse().unwrap();

    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    let check = ".venv/bin/python -c 'import greeter' && node -r greeter -e ''";
    assert_eq!(sandbox.sh(check), "hello\n");
    let set_up = || {
        proposal["setup"].as_array().unwrap().iter().for_each(|line| drop(sandbox.sh(line.as_str().unwrap())))
    };
    sandbox.sh("touch node_modules/greeter/kept .venv/kept");
    set_up();
    sandbox.sh("rm node_modules/greeter/kept .venv/kept && rm -r node_modules .venv");
    set_up();
    assert_eq!((sandbox.sh(check), sandbox.changed()), ("hello\n".into(), vec![]));
}

fn it_replaces_and_trusts_nothing_unasked(world: &World) {
    world.write("requirements.txt", "");
    assert_mentions!(world.cli_ok(&["init", "--dry-run"]), "pip install -r requirements.txt");
    assert_eq!(world.sh("ls -A"), "requirements.txt\n");
    assert_eq!(world.cli_json(&["init"])["trusted"], false);
    assert!(!world.cli_ok(&["policy", "show"]).contains("\"@pip\"]"));
    world.write(".fumehood.toml", "# mine");
    assert_mentions!(world.cli_err(&["init", "--yes"]), "--force");
    assert_eq!(world.read(".fumehood.toml"), "# mine");
}

cases! {
    after_it_pip_and_npm_just_work [Pip, Npm],
    its_setup_works_with_the_hosts_dependencies_and_without [Pip, Npm],
    it_replaces_and_trusts_nothing_unasked,
}
