//! The user's own templates: from a file, an archive or a Dockerfile.

use serde_json::json;

use crate::harness::{Image, Layer, Registry, World, docker, setting};
use crate::{assert_mentions, cases};

const FOLDER: &str = "../.config/fumehood/templates";

fn a_file_names_an_image_and_fits_it(world: &World) {
    let registry = Registry::start(world);
    world.configure("");
    let (image, _) = registry.add("app:1", &Image::of([]));
    let file = format!("description = 'Ours'\nimage = '{image}'\nuser = 'app'\nenv = {{ A = 'b' }}");
    world.write(format!("{FOLDER}/ours.toml"), file);
    world.write(format!("{FOLDER}/broken.toml"), "\nimgae = 'x'");
    let mcp = world.mcp();
    assert_eq!(mcp.create(json!({"template": "ours"})).sh("id -u; echo $A"), "1234\nb\n");
    assert_mentions!(
        mcp.refusal("invalid_argument", "create", json!({"template": "broken"})),
        "line 2",
        "`image`"
    );
    assert_mentions!(world.cli_ok(&["template", "ls"]), "Ours", "Unusable", "python");
}

fn a_root_file_system_is_imported_and_removed(world: &World) {
    world.write("root.tar.gz", Layer::busybox().file("mark", "imported").gzip());
    world.write("junk.tar", "not an archive");
    assert_mentions!(world.cli_err(&["template", "import", "own", "junk.tar"]), "junk.tar is refused");
    assert_mentions!(world.cli_err(&["template", "import", "host", "root.tar.gz"]), "taken");
    world.cli_ok(&["template", "import", "own", "root.tar.gz"]);
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"template": "own"}));

    world.cli_ok(&["template", "rm", "own"]);
    mcp.refusal("not_found", "create", json!({"template": "own"}));
    assert_eq!(sandbox.sh("cat /mark"), "imported", "a sandbox keeps its image");
    sandbox.call("destroy", json!({}));
    world.cli_ok(&["template", "import", "own", "root.tar.gz"]);
    world.cli_ok(&["template", "rm", "own"]);
    assert_eq!(world.sh(&format!("find {} ! -type d ! -name lock", world.library.display())), "");
}

fn a_snapshot_outlasts_changes_to_its_template(world: &World) {
    world.write("root.tar", Layer::busybox().file("home/app/tool", "the image's ").tar());
    world.cli_ok(&["template", "import", "own", "root.tar"]);
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"template": "own"}));
    sandbox.sh("echo saved >~/notes");
    sandbox.call("snapshot", json!({"name": "kept"}));
    sandbox.call("destroy", json!({}));
    let restored =
        || world.cli_ok(&["run", "--from-snapshot", "kept", "--", "cat /home/app/tool /root/notes"]);
    let file = world.write(format!("{FOLDER}/own.toml"), "user = 'app'");
    assert_eq!(restored(), "the image's saved");
    world.cli_ok(&["template", "rm", "own"]);
    std::fs::remove_file(file).unwrap();
    assert_eq!(restored(), "the image's saved");

    world.cli_ok(&["shutdown"]);
    world.cli_ok(&["destroy", "--snapshot", "kept"]);
    assert_eq!(world.sh(&format!("find {} ! -type d ! -name lock", world.library.display())), "");
}

fn the_users_set_up_never_runs_on_a_callers_own_image(world: &World) {
    let registry = Registry::start(world);
    world.configure(&format!("setup = ['touch ran']\nimages.allow = ['{}/*']", registry.host));
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"template": registry.add("callers:1", &Image::of([])).0}));
    assert_mentions!(sandbox.created["warnings"], "`setup` was not run");
    assert_eq!(sandbox.sh("ls"), "");
}

fn only_the_user_builds_a_dockerfile(world: &World) {
    let registry = Registry::start(world);
    let (base, _) = registry.add("base:1", &Image::of([]));
    let dockerfile =
        world.write("../build/Dockerfile", format!("FROM {base}\nCOPY mark /\nRUN touch /ran\nENV A=built"));
    world.write("../build/mark", "copied ");
    world.write(format!("{FOLDER}/built.toml"), format!("dockerfile = '{}'", dockerfile.display()));
    let mcp = world.mcp();
    assert_mentions!(
        mcp.refusal("unavailable", "create", json!({"template": "built"})),
        "template build built"
    );
    assert!(!registry.log().contains("/v2"));

    world.cli_ok(&["template", "build", "built"]);
    assert_eq!(mcp.create(json!({"template": "built"})).sh("cat /mark /ran; echo $A"), "copied built\n");
    assert_eq!(docker(&setting("DOCKER").unwrap(), &["images", "--quiet", "fumehood.invalid/build"]), "");
    world.write(&dockerfile, format!("FROM {base}\nRUN cat /missing"));
    assert_mentions!(world.cli_err(&["template", "build", "built"]), "/missing", "failed");
    assert_eq!(mcp.create(json!({"template": "built"})).sh("cat /mark"), "copied ");

    docker(
        &setting("DOCKER").unwrap(),
        &["save", "--output", world.project.join("saved.tar").to_str().unwrap(), &base],
    );
    world.cli_ok(&["template", "import", "saved", "saved.tar"]);
    assert_eq!(world.cli_ok(&["run", "--template", "saved", "--", "id -u"]), "0");
}

cases! {
    the_users_set_up_never_runs_on_a_callers_own_image [Registry],
    a_snapshot_outlasts_changes_to_its_template [Registry],
    a_file_names_an_image_and_fits_it [Registry],
    a_root_file_system_is_imported_and_removed [Registry],
    only_the_user_builds_a_dockerfile [Registry, Engine],
}
