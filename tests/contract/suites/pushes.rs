//! Real pushes to `git http-backend`. No ref update and no pack leaves unapproved.

use serde_json::json;

use crate::harness::{Mcp, Site, World};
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
    mcp.create(json!({"workspace": "."})).sh("git push --force origin main");
    for other in ["main:other", ":main"] {
        sandbox.fails(&format!("git push origin {other}"));
    }
    assert_eq!((site.count(RECEIVE), refs(world)), (3, "main one\n".into()));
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
    a_large_push_is_held_whole_and_its_probe_asks_nothing [Git],
    a_push_that_gave_up_passes_once_it_is_approved [Git],
    a_script_that_pushes_is_asked_about_as_git_is [Git, Python],
}
