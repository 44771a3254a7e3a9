//! Real pushes to `git http-backend`. No ref update and no pack leaves unapproved.

use serde_json::json;

use crate::harness::{Mcp, Sandbox, Site, World};
use crate::{assert_mentions, cases};

pub const URL: &str = "https://git.example.test:{https}/git/r.git";
const RECEIVE: &str = "/git/r.git/git-receive-pack";

/// An empty repository at [`URL`], for which the user has a credential. The project gets one commit.
pub fn remote(world: &World, config: &str) -> Site {
    let site = Site::start(world);
    let credential = "credentials = [{ host = 'git.example.test:{https}', from_env = 'API_TOKEN' }]";
    site.configure(world, &format!("network.allow = ['git.example.test:{{https}}']\n{credential}\n{config}"));
    world.sh(
        "git init -q --bare -b main ../site/r.git; git init -q -b main; git commit -q --allow-empty -m one",
    );
    world.sh(&site.fill(&format!("git remote add origin {URL}")));
    site
}

pub fn refs(world: &World) -> String {
    world.sh("git -C ../site/r.git for-each-ref --format='%(refname:short) %(subject)'")
}

fn open(world: &World, config: &str) -> (Site, Mcp) {
    (remote(world, config), Mcp::start(world.fumehood().arg("mcp").env("API_TOKEN", Site::TOKEN)))
}

fn a_large_push_is_held_whole_and_its_probe_asks_nothing(world: &World) {
    let (site, mcp) = open(world, "");
    let sandbox = mcp.create(json!({"workspace": "."}));
    let head =
        sandbox.sh("head -c 5000000 /dev/urandom >big; git add big; git commit -qm big; git rev-parse HEAD");
    let push = sandbox.begin("git push origin main");
    world.request();
    assert_eq!((site.count("/git/r.git/info/refs"), site.count(RECEIVE)), (1, 0));
    assert_mentions!(world.answer("approve"), &site.fill(URL), "creates `refs/heads/main`", &head[..12]);
    assert_eq!((&sandbox.finish(push)["exit_code"], refs(world)), (&json!(0), "main big\n".into()));

    sandbox.sh(&site.fill(&format!("git clone -q {URL} again && cmp big again/big")));
    let deletion = sandbox.begin("git push origin :main");
    assert_mentions!(world.answer("deny"), "delete `refs/heads/main`");
    assert_mentions!(sandbox.finish(deletion)["blocked"], "the user denied");
    assert_eq!(site.count(RECEIVE), 1);
}

fn a_push_that_gave_up_passes_once_it_is_approved(world: &World) {
    let (site, mcp) = open(world, "approvals.wait_seconds = 0");
    let sandbox = mcp.create(json!({"workspace": "."}));
    assert_mentions!(sandbox.exec("git push origin main")["blocked"], "approval_pending: ", " approve ask_");
    world.answer("approve");
    sandbox.fails("git commit -q --allow-empty -m two && git push origin main");
    world.answer("approve --always");
    sandbox.sh("git push origin main~:refs/heads/main && git push origin main");
    let next = mcp.create(json!({"workspace": "."}));
    for other in ["--force main", "main:other", ":main"] {
        next.fails(&format!("git push origin {other}"));
    }
    next.sh("git pull -q origin main && git commit -q --allow-empty -m three && git push origin main");
    assert_eq!((site.count(RECEIVE), refs(world)), (3, "main three\n".into()));
}

/// Its commits are like each other, so that git packs them as deltas.
const COMMIT: &str = r#"commit() { echo "$1" >>file; git add file; git commit -qm "$1" -m "$(seq 300)"; };"#;

/// A sandbox whose pushes to `main`, `topic` and the tag `v1` are approved for its life.
fn approved<'a>(world: &World, mcp: &'a Mcp) -> Sandbox<'a> {
    let sandbox = mcp.create(json!({"workspace": "."}));
    sandbox.fails("git branch topic; git tag v1; git push origin main topic v1");
    world.answer("approve --sandbox");
    sandbox.sh("git push origin main topic v1");
    sandbox
}

fn a_colleague_commits(world: &World, branch: &str, subject: &str) {
    world.sh(&format!(
        "cd ../site/r.git; git update-ref refs/heads/{branch} $(git commit-tree -p {branch} -m '{subject}' {branch}^{{tree}})"
    ));
}

fn a_push_that_removes_only_its_own_commits_asks_no_more(world: &World) {
    let (site, mcp) = open(world, "approvals.wait_seconds = 0");
    let sandbox = approved(world, &mcp);
    let run = |steps: &str| sandbox.sh(&format!("set -e; {COMMIT} {steps}"));
    run("commit a; commit b; commit c; git push origin main");
    run("git commit -q --amend -m amended; git push --force origin main");
    run("git reset -q --hard HEAD~2; git push origin +main");
    run("git push origin main:topic; git commit -q --amend -m again; git push -f origin main:topic main");
    run("head -c 20000000 /dev/urandom >big; git add big; commit big; git push origin main");
    assert_eq!(site.count("/git/r.git/git-upload-pack"), 0, "the packs were proof enough");

    a_colleague_commits(world, "main", "theirs");
    run("commit d; git pull -q --no-rebase --no-edit origin main; git push origin main");
    // Neither the empty pack nor the rebased one holds the commits in between.
    a_colleague_commits(world, "main", "more");
    run("git fetch -q; git push origin origin/main:topic");
    run("git switch -qC topic origin/topic; commit e; git push origin topic");
    a_colleague_commits(world, "main", "most");
    run("git fetch -q; git rebase -q origin/main; git push --force-with-lease origin topic");
    assert_eq!(
        (refs(world), world.events("approval_requested").len()),
        ("main most\ntopic e\nv1 one\n".into(), 1)
    );
}

fn a_push_that_removes_what_is_not_its_own_asks_each_time(world: &World) {
    let (_site, mcp) = open(world, "approvals.wait_seconds = 0");
    let sandbox = approved(world, &mcp);
    sandbox.sh(&format!("{COMMIT} commit mine; git push origin main"));
    a_colleague_commits(world, "main", "their work");
    let before = refs(world);
    for (push, loss) in [
        ("git push --force origin main", "their work (Test)"),
        ("commit next; git push origin +main", "their work (Test)"),
        ("commit another; git push --mirror origin", "their work (Test)"),
        ("git fetch -q; git push -f origin origin/main~2:main", "their work (Test)"),
        ("git push --delete origin topic", "deletes `refs/heads/topic`, which is at"),
        ("git tag -f v1; git push -f origin v1", "replaces a published tag"),
    ] {
        sandbox.fails(&format!("{COMMIT} {push}"));
        assert_eq!(world.request()["choices"], json!(["once"]), "{push}");
        assert_mentions!(world.answer("deny"), loss);
        assert_eq!(refs(world), before);
    }

    let replace = "git push --force origin main";
    sandbox.fails(&format!("{COMMIT} commit last; {replace}"));
    assert_mentions!(world.answer("approve --sandbox"), "force-push `refs/heads/main`");
    sandbox.sh(&format!("{replace} && git commit -q --amend -m amended && {replace}"));
    a_colleague_commits(world, "main", "their second try");
    sandbox.fails(replace);
    assert_mentions!(refs(world), "main their second try");
}

fn a_push_that_the_server_refused_makes_nothing_its_own(world: &World) {
    let (site, mcp) = open(world, "approvals.wait_seconds = 0");
    let sandbox = approved(world, &mcp);
    a_colleague_commits(world, "main", "their work");
    // It claims to be the one who moves the branch to the colleague's commit.
    let claim = format!(
        r#"git fetch -q; line="$(git rev-parse main origin/main | xargs) refs/heads/main"
        {{ printf '%04x%s\0report-status0000' $((${{#line}} + 18)) "$line"; echo origin/main | git pack-objects -q --revs --stdout; }} |
        curl -s --data-binary @- -H 'Content-Type: application/x-git-receive-pack-request' {URL}/git-receive-pack"#
    );
    assert_mentions!(sandbox.sh(&site.fill(&claim)), "ng refs/heads/main");
    sandbox.fails("git push --force origin main");
    assert_mentions!(world.answer("deny"), "their work");
}

fn a_push_asks_where_the_server_cannot_be_asked(world: &World) {
    let rule = "rules = [{ method = 'POST', url_path = '*/git-upload-pack', action = 'deny' }]";
    let (site, mcp) = open(world, &format!("approvals.wait_seconds = 0\n{rule}"));
    let sandbox = approved(world, &mcp);
    a_colleague_commits(world, "main", "their work");
    sandbox.fails("git push --force origin main");
    assert_mentions!(world.answer("deny"), "may remove commits");
    assert_eq!(site.count("/git/r.git/git-upload-pack"), 0);
}

fn a_script_that_pushes_is_asked_about_as_git_is(world: &World) {
    let (site, mcp) = open(world, "");
    let script = format!(
        r"import gzip, subprocess, urllib.request as r
git = lambda *words, **more: subprocess.check_output(['git', *words], **more)
head = git('rev-parse', 'HEAD').strip()
line = b'0' * 40 + b' ' + head + b' refs/heads/scripted\0report-status'
body = b'%04x' % (len(line) + 4) + line + b'0000' + git('pack-objects', '--revs', '--stdout', input=head)
headers = dict([('Content-Type', 'application/x-git-receive-pack-request'), ('Content-Encoding', 'gzip')])
r.urlopen(r.Request('{URL}/git-receive-pack', gzip.compress(body), headers)).read()"
    );
    let sandbox = mcp.create(json!({"workspace": "."}));
    let push =
        mcp.begin_call("exec", sandbox.with(json!({"command": "python3", "stdin": site.fill(&script)})));
    world.request();
    assert_eq!(site.seen(), [""; 0]);
    assert_mentions!(world.answer("approve"), "push `refs/heads/scripted`");
    assert_eq!((&sandbox.finish(push)["stderr"], refs(world)), (&json!(""), "scripted one\n".into()));
}

cases! {
    a_push_that_removes_only_its_own_commits_asks_no_more [Git],
    a_push_that_removes_what_is_not_its_own_asks_each_time [Git],
    a_push_that_the_server_refused_makes_nothing_its_own [Git, Curl],
    a_push_asks_where_the_server_cannot_be_asked [Git],
    a_large_push_is_held_whole_and_its_probe_asks_nothing [Git],
    a_push_that_gave_up_passes_once_it_is_approved [Git],
    a_script_that_pushes_is_asked_about_as_git_is [Git, Python],
}
