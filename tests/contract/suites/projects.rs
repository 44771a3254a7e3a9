//! A small project of each kind, whose tests pass inside as they do on the host, with no config and no network.
//!
//! Each project's dependencies come from `~/registry`, which no sandbox has.

use serde_json::json;

use crate::harness::{Mcp, Sandbox, World, rust_toolchain, setting, text};
use crate::{assert_mentions, cases};

/// A user with these folders at the front of their `PATH`.
struct User<'a> {
    world: &'a World,
    path: String,
    mcp: Mcp,
}

impl<'a> User<'a> {
    fn new(world: &'a World, folders: &[std::path::PathBuf]) -> Self {
        let own = folders.iter().map(|folder| format!("{}:", folder.display()));
        let path = own.collect::<String>() + "/usr/local/bin:/usr/bin:/bin";
        let mcp = Mcp::start(world.fumehood().arg("mcp").env("PATH", &path));
        Self { world, path, mcp }
    }

    fn with_node(world: &'a World) -> Self {
        let node = setting("NODE").unwrap().with_file_name("");
        Self::new(world, &[node, setting("NODE_MODULES").unwrap().join(".bin")])
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        self.world.sh(&format!("PATH='{}'\n{script}", self.path))
    }

    /// Commits the project, and runs its tests on the host and then in a new sandbox. Returns what they print there.
    #[track_caller]
    fn test_on_both_sides(&self, ignored: &str, command: &str) -> (Sandbox<'_>, String) {
        self.world.write(".gitignore", ignored);
        self.sh(&format!("git init -q; git add -A; git commit -qm one; {command}"));
        let sandbox = self.mcp.on_project();
        assert_eq!(
            sandbox.created["warnings"].as_array().unwrap().iter().find(|one| text(one).contains("PATH")),
            None
        );
        let said = run(&sandbox, command);
        assert_eq!(sandbox.sh("git status --porcelain"), "");
        assert_eq!(sandbox.changed(), [""; 0]);
        (sandbox, said)
    }
}

/// All that a command says, which must succeed and be blocked nowhere.
#[track_caller]
fn run(sandbox: &Sandbox<'_>, command: &str) -> String {
    let result = sandbox.exec(&format!("exec 2>&1; {command}"));
    assert_eq!((&result["exit_code"], &result["blocked"]), (&json!(0), &json!([])), "{command}: {result}");
    text(&result["stdout"]).into()
}

/// The sandbox's own source is what its tests run, and the host's stays as it was.
#[track_caller]
fn assert_tests_see_an_edit(user: &User<'_>, sandbox: &Sandbox<'_>, file: &str, command: &str) {
    sandbox.sh(&format!("sed -i s/41/40/ {file}"));
    sandbox.fails(command);
    user.sh(command);
    assert_eq!(sandbox.changed(), [format!("modified {file}")]);
}

const PYTHON_BACKEND: &str = r#"import os, zipfile
def wheel(folder, name, files, more=""):
    info = f"{name}-1.dist-info"
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n{more}"
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(f"{folder}/{name}-1-py3-none-any.whl", "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return f"{name}-1-py3-none-any.whl"
def build_editable(folder, config_settings=None, metadata_directory=None):
    return wheel(folder, "app", {"app.pth": os.path.abspath("src")}, "Requires-Dist: runner\n")
if __name__ == "__main__":
    wheel(os.path.expanduser("~/registry"), "runner", {
        "runner.py": "import unittest\ndef main(): unittest.main(None, argv=['runner', 'discover', 'tests'])",
        "runner-1.dist-info/entry_points.txt": "[console_scripts]\nrunner = runner:main"})
"#;

fn write_python_project(world: &World) {
    world.write("backend.py", PYTHON_BACKEND);
    world.write(
        "pyproject.toml",
        "project = { name = 'app', version = '1', requires-python = '>=3.9', dependencies = ['runner'] }
        build-system = { requires = [], build-backend = 'backend', backend-path = ['.'] }",
    );
    world.write("src/app.py", "ANSWER = 41 + 1\n");
    world.write(
        "tests/test_app.py",
        "import app, unittest\nclass Test(unittest.TestCase):\n    def test(self): self.assertEqual(app.ANSWER, 42)\n",
    );
    world.sh("mkdir ~/registry; python3 backend.py; touch -d '1 minute ago' src/app.py");
}

fn python_with_pip(world: &World) {
    write_python_project(world);
    let user = User::new(world, &[]);
    user.sh("python3 -m venv .venv; .venv/bin/pip install -q --no-index --find-links ~/registry -e .");
    let (sandbox, said) = user.test_on_both_sides(".venv\n__pycache__\n", ".venv/bin/runner");
    assert_mentions!(said, "Ran 1 test");
    assert_eq!(
        sandbox.sh("which runner; echo $VIRTUAL_ENV"),
        world.sh("echo $PWD/.venv/bin/runner; echo $PWD/.venv")
    );
    assert_tests_see_an_edit(&user, &sandbox, "src/app.py", ".venv/bin/runner");
}

/// Nothing but its own ignore file keeps uv's environment out of git.
fn python_with_uv(world: &World) {
    write_python_project(world);
    let user = User::new(world, &[setting("PYTHON").unwrap().with_file_name("")]);
    user.sh("uv sync -q --python /usr/bin/python3 --no-index --find-links ~/registry");
    let (sandbox, said) = user.test_on_both_sides("__pycache__\nuv.lock\n", "uv run -q --frozen runner");
    assert_mentions!(said, "Ran 1 test");
    assert_tests_see_an_edit(&user, &sandbox, "src/app.py", "uv run -q --frozen runner");

    // The project is built again only where the host would build it again.
    let is_built = |sandbox: &Sandbox<'_>| run(sandbox, "uv run --frozen true").contains("Built app");
    let other = user.mcp.on_project();
    other.sh("touch src/new.py");
    assert!(!is_built(&other));
    user.sh("echo >>pyproject.toml");
    assert!(is_built(&user.mcp.on_project()));

    user.sh("cp /usr/bin/false .venv/bin/uv");
    assert_eq!(user.mcp.on_project().sh("uv --version"), user.sh("uv --version"));
}

fn publish_node_package(user: &User<'_>) {
    user.world
        .write("../one/package.json", r#"{"name": "one", "version": "1.0.0", "bin": {"check": "check.js"}}"#);
    user.world.write("../one/index.js", "module.exports = 1");
    user.world.write(
        "../one/check.js",
        "#!/usr/bin/env node\nrequire(process.cwd() + '/test.js'); console.log('passed')",
    );
    user.sh("mkdir ~/registry; cd ~/one; npm pack --silent --pack-destination ~/registry");
}

fn node_with_npm(world: &World) {
    let user = User::with_node(world);
    publish_node_package(&user);
    world.write("package.json", r#"{"name": "app", "scripts": {"test": "check"}}"#);
    world.write("app.js", "module.exports = 41 + require('one')");
    world.write("test.js", "require('assert').equal(require('./app'), 42)");
    user.sh("npm config set update-notifier=false; npm install --silent --offline --no-audit ~/registry/*");
    let command = "npm test --no-update-notifier";
    let (sandbox, said) = user.test_on_both_sides("node_modules/\n", command);
    assert_mentions!(said, "passed");
    assert_tests_see_an_edit(&user, &sandbox, "app.js", command);
}

/// One package of the workspace imports what another has built.
fn node_with_pnpm(world: &World) {
    let user = User::with_node(world);
    publish_node_package(&user);
    world.write("package.json", r#"{"private": true}"#);
    world.write("pnpm-workspace.yaml", "packages: ['packages/*']");
    world.write("packages/core/package.json", r#"{"name": "core", "main": "./dist/index.js", "scripts": {"build": "mkdir -p dist; cp index.js dist"}}"#);
    world.write("packages/core/index.js", "module.exports = 41");
    world.write(
        "packages/app/package.json",
        r#"{"name": "app", "scripts": {"test": "check"}, "dependencies": {"core": "workspace:*"}}"#,
    );
    world.write("packages/app/test.js", "require('assert').equal(require('core') + require('one'), 42)");
    user.sh("pnpm --silent --filter app add --offline ~/registry/*; pnpm --silent --filter core build");
    let (sandbox, said) = user.test_on_both_sides("node_modules\ndist\n", "pnpm -r test");
    assert_mentions!(said, "passed");
    assert_tests_see_an_edit(&user, &sandbox, "packages/core/index.js", "pnpm -r build && pnpm -r test");
}

/// Cargo finds its cache by the mirror's URL, which is in a file beside a token.
fn rust(world: &World) {
    let user = User::new(world, &[rust_toolchain().unwrap().join("bin")]);
    world.write("../one-1.0.0/Cargo.toml", "package = { name = 'one', version = '1.0.0', edition = '2021' }");
    world.write("../one-1.0.0/src/lib.rs", "pub const ONE: u8 = 1;");
    world.sh(
        r#"mkdir -p ~/.cargo ~/registry/index/3/o; cd ~/registry; tar -czf one.crate -C ~ one-1.0.0
        echo '{"dl": "file://'$PWD'/{crate}.crate"}' >index/config.json
        echo '{"name": "one", "vers": "1.0.0", "deps": [], "features": {}, "cksum": "'$(sha256sum one.crate | cut -c-64)'"}' >index/3/o/one
        cd index; git init -q; git add -A; git commit -qm one
        printf 'source.crates-io.replace-with = "m"\nsource.m.registry = "file://%s"\nregistry.token = "CANARY"\n' $PWD >~/.cargo/config.toml
        echo 'registry.token = "CANARY"' >~/.cargo/credentials.toml"#,
    );
    world.write("Cargo.toml", "package = { name = 'app', version = '1.0.0', edition = '2021' }\ndependencies.one = '1'\nlib.doctest = false");
    world.write("src/lib.rs", "#[test]\nfn answers() { assert_eq!(41 + one::ONE, 42) }");
    let (sandbox, said) = user.test_on_both_sides("/target\nCargo.lock\n", "cargo test");
    assert!(said.contains("1 passed") && !said.contains("Compiling"), "{said}");
    assert_eq!(sandbox.sh("grep -rs CANARY ~; true"), "");

    // A later build on the host must not pass for a build of the sandbox's edit, there or in its snapshot.
    sandbox.sh("sed -i s/41/40/ src/lib.rs");
    user.sh("cargo clean -q -p app; cargo test -q");
    let snapshot = sandbox.call("snapshot", json!({}));
    for sandbox in [&sandbox, &user.mcp.create(json!({"from_snapshot": snapshot["snapshot_id"]}))] {
        let result = sandbox.exec("cargo test 2>&1");
        assert!(
            text(&result["stdout"]).contains("1 failed")
                && !text(&result["stdout"]).contains("Compiling one"),
            "{result}"
        );
    }
}

fn go(world: &World) {
    let user = User::new(world, &[]);
    world.write("../example.com/one@v1.0.0/go.mod", "module example.com/one\n");
    world.write("../example.com/one@v1.0.0/one.go", "package one\nconst One = 1\n");
    world.write("go.mod", "module example.com/app\ngo 1.19\nrequire example.com/one v1.0.0\n");
    world.write("app.go", "package app\nimport \"example.com/one\"\nconst Answer = 41 + one.One\n");
    world.write(
        "app_test.go",
        "package app\nimport \"testing\"\nfunc TestAnswer(t *testing.T) { if Answer != 42 { t.Fail() } }\n",
    );
    user.sh(
        r#"at=~/registry/example.com/one/@v; mkdir -p $at; (cd; zip -qrD $at/v1.0.0.zip example.com; cp example.com/*/go.mod $at/v1.0.0.mod)
        echo '{"Version": "v1.0.0"}' >$at/v1.0.0.info; go env -w GOPROXY=file://$HOME/registry GOSUMDB=off; go mod tidy 2>&1"#,
    );
    let (sandbox, said) = user.test_on_both_sides("", "go test ./...");
    assert_mentions!(said, "(cached)");
    assert_tests_see_an_edit(&user, &sandbox, "app.go", "go test ./...");
}

/// Maven trusts its cache only while it knows the mirror, which is in a file beside a password.
fn java_with_maven(world: &World) {
    let user = User::new(world, &[]);
    world.write(
        "../.m2/settings.xml",
        format!(
            "<settings><servers><server><id>m</id><password>CANARY</password></server></servers>
            <mirrors><mirror><id>m</id><mirrorOf>*</mirrorOf><url>file://{}/registry</url></mirror></mirrors></settings>",
            world.home.display()
        ),
    );
    let plugins = ["resources", "compiler", "surefire"].map(|name| {
        let version = world.sh(&format!(
            "ls /usr/share/maven-repo/org/apache/maven/plugins/maven-{name}-plugin | sort -V | tail -n 1"
        ));
        format!(
            "<plugin><artifactId>maven-{name}-plugin</artifactId><version>{}</version></plugin>",
            version.trim()
        )
    });
    world.write(
        "pom.xml",
        format!(
            "<project><modelVersion>4.0.0</modelVersion><groupId>com.example</groupId><artifactId>app</artifactId><version>1</version>
            <properties><maven.compiler.release>11</maven.compiler.release></properties><build><plugins>{}</plugins></build>
            <dependencies><dependency><groupId>junit</groupId><artifactId>junit</artifactId><version>4.x</version></dependency></dependencies></project>",
            plugins.concat()
        ),
    );
    world.write("src/main/java/App.java", "class App { static int answer() { return 41 + 1; } }");
    world.write(
        "src/test/java/AppTest.java",
        "public class AppTest { @org.junit.Test public void answers() { org.junit.Assert.assertEquals(42, App.answer()); } }",
    );
    world.sh("ln -s /usr/share/maven-repo ~/registry");
    // On the host, Java takes its home from the password file and not from HOME.
    let (sandbox, said) = user.test_on_both_sides("target/\n", "MAVEN_OPTS=-Duser.home=$HOME mvn -B test");
    assert!(
        said.contains("Tests run: 1, Failures: 0")
            && !said.contains("Compiling")
            && !said.contains("Downloading"),
        "{said}"
    );
    assert_eq!(sandbox.sh("grep -s CANARY ~/.m2/*; sed -i s/41/40/ src/main/java/App.java"), "");
    assert_mentions!(sandbox.exec("mvn -B -q test")["stdout"], "expected:<42> but was:<41>");
}

fn write_c_project(world: &World) {
    world.write("answer.c", "int answer(void) { return 41 + 1; }\n");
    world.write("check.c", "int answer(void);\nint main(void) { return answer() != 42; }\n");
}

fn c_with_cmake(world: &World) {
    write_c_project(world);
    world.write(
        "CMakeLists.txt",
        "cmake_minimum_required(VERSION 3.20)\nproject(app C)\nadd_executable(check check.c answer.c)",
    );
    let user = User::new(world, &[]);
    user.sh("cmake -B out/debug; echo CANARY >out/notes");
    let command = "cmake --build out/debug && out/debug/check";
    let (sandbox, said) = user.test_on_both_sides("out\n", command);
    assert_eq!((&*said, &*sandbox.sh("ls out")), ("[100%] Built target check\n", "debug\n"));
    assert_tests_see_an_edit(&user, &sandbox, "answer.c", command);
}

fn c_with_make(world: &World) {
    write_c_project(world);
    world.write("Makefile", "test: check\n\t@./check\ncheck: check.o answer.o\n");
    let user = User::new(world, &[]);
    let (sandbox, said) = user.test_on_both_sides("*.o\n/check\n", "make");
    assert_eq!(said, "");
    assert_tests_see_an_edit(&user, &sandbox, "answer.c", "make");
}

cases! {
    python_with_pip [Git, Pip],
    python_with_uv [Git, PythonClient],
    node_with_npm [Git, NodeClients],
    node_with_pnpm [Git, NodeClients],
    rust [Git, Cargo],
    go [Git, Go, Packers],
    java_with_maven [Git, Maven],
    c_with_cmake [Git, Cmake],
    c_with_make [Git, Cmake],
}
