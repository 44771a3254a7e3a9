//! `sudo apt-get install` in a `host` sandbox, into a layer of the sandbox's own.

use serde_json::json;

use crate::harness::{Mcp, Sandbox, Site, World, binary};
use crate::{assert_mentions, cases};

/// Builds a repository. `greeter` has a dependency with data, settings, an alternative and a user. `hostname` is an
/// upgrade of a package that every Debian host has.
const REPOSITORY: &str = r#"mkdir ../site; cd ../site
    package() {
        mkdir -p $1/DEBIAN
        printf 'Package: %s\nVersion: 99\nArchitecture: %s\nMaintainer: Test <test@example.com>\nDescription: test\n%b' \
            $1 $(dpkg --print-architecture) "$2" >$1/DEBIAN/control
        dpkg-deb --root-owner-group --build $1 $1.deb; rm -r $1
        (dpkg-deb -f $1.deb; echo Filename: $1.deb; echo Size: $(wc -c <$1.deb); echo SHA256: $(sha256sum $1.deb | head -c 64); echo) >>Packages
    }
    file() { mkdir -p $(dirname $1); printf "$2" >$1; chmod ${3:-644} $1; }
    umask 022
    file greeting/usr/share/misc/greeting 'hello\n'; file greeting/opt/greeting/end '!\n'; package greeting
    file greeter/usr/lib/greeter/greet '#!/bin/sh\ncat /usr/share/misc/greeting /etc/greeter /opt/greeting/end\n' 755
    file greeter/etc/greeter 'world\n'; file greeter/DEBIAN/conffiles '/etc/greeter\n'
    file greeter/DEBIAN/postinst '#!/bin/sh -e\nuseradd --system greeter\ninstall -d -o greeter -g adm /var/lib/greeter
update-alternatives --install /usr/bin/greet greet /usr/lib/greeter/greet 1\nldconfig\n' 755
    package greeter 'Depends: greeting, libc6\n'
    file hostname$(dpkg -L hostname | grep bin/hostname) '#!/bin/sh\necho upgraded\n' 755; package hostname"#;
const INSPECT: &str = "greet; hostname; id -nu greeter; ls -d /var/lib/greeter; dpkg --verify greeter; test ! -e /usr/bin/domainname";
const INSTALLED: &str = "hello\nworld\n!\nupgraded\ngreeter\n/var/lib/greeter\n";

/// Serves the repository, which is the source of the host's apt. The site must outlive the installs.
fn serve(world: &World) -> (Site, Mcp) {
    let site = Site::start(world);
    site.configure(world, "network.allow = ['@apt']\nnetwork.deny = ['*.org', '*.com']");
    world.sh(REPOSITORY);
    let mirrors =
        world.write("../mirrors", site.fill("https://mirror.example.test:{https}/files\tpriority:1\n"));
    let sources = world.write("../sources.list", format!("deb mirror+file:{} ./", mirrors.display()));
    let settings =
        world.write("../apt.conf", format!("Dir::Etc::SourceList {sources:?}; Dir::Etc::SourceParts \"-\";"));
    (site, Mcp::start(world.fumehood().arg("mcp").env("APT_CONFIG", settings)))
}

fn install(site: &Site, sandbox: &Sandbox<'_>) {
    sandbox.sh(&site.fill(
        "set -e; sudo apt-get --version; sudo rm -f /etc/apt/sources.list.d/*
        echo 'deb [trusted=yes] https://mirror.example.test:{https}/files ./' | sudo tee /etc/apt/sources.list
        sudo apt-get install -y greeter hostname",
    ));
    assert_eq!(sandbox.sh(INSPECT), INSTALLED);
}

fn restored<'a>(mcp: &'a Mcp, original: &Sandbox<'_>) -> Sandbox<'a> {
    let snapshot = original.call("snapshot", json!({}));
    assert_eq!(snapshot["omitted"], json!([]));
    mcp.create(json!({"from_snapshot": snapshot["snapshot_id"]}))
}

fn apt_installs_and_upgrades_for_this_sandbox_and_its_snapshots_alone(world: &World) {
    let on_host = "cksum /var/lib/dpkg/status /bin/hostname /etc/passwd; ls /usr/bin /etc/alternatives /opt";
    let before = world.sh(on_host);
    let (site, mcp) = serve(world);
    let sandbox = mcp.sandbox();
    sandbox.fails("touch /usr/bin/mine");
    install(&site, &sandbox);
    assert_eq!(world.sh(on_host), before);
    assert_eq!(mcp.sandbox().exec("greet")["exit_code"], 127);

    let first = restored(&mcp, &sandbox);
    assert_eq!(first.sh(INSPECT), INSTALLED);
    let size = mcp.call("list", json!({}))["snapshots"][0]["size"].as_u64().unwrap();
    let status = std::fs::metadata("/var/lib/dpkg/status").unwrap().len();
    assert!(size < 2 * status + (4 << 20), "the snapshot has the host's files: {size}");
    let second = restored(&mcp, &first);
    assert_eq!(second.sh(INSPECT), INSTALLED);
    second.sh("sudo apt-get purge -y greeter && test ! -e /etc/greeter");
}

fn packages_outlast_a_restart_and_reach_the_forks_of_a_large_snapshot(world: &World) {
    let (site, mcp) = serve(world);
    install(&site, &mcp.create(json!({"name": "dev", "persistent": true})));
    drop(mcp);
    world.cli_ok(&["shutdown"]);
    let mcp = world.mcp();
    let sandbox = Sandbox::called(&mcp, "dev");
    assert_eq!(sandbox.sh(INSPECT), INSTALLED);
    sandbox.sh("head -c 70M /dev/urandom >/usr/lib/big");
    sandbox.call("snapshot", json!({"name": "large"}));
    let [one, other] = [(); 2].map(|()| mcp.create(json!({"from_snapshot": "large"})));
    one.sh("rm /usr/lib/big; echo you >/etc/greeter");
    assert_eq!(other.sh(&format!("test -s /usr/lib/big && {INSPECT}")), INSTALLED);
    let again = restored(&mcp, &one);
    assert_eq!(again.sh(&format!("{INSPECT} -a ! -e /usr/lib/big")), one.sh(INSPECT));
}

fn the_layer_counts_against_the_disk_limit_and_the_system_does_not(world: &World) {
    let mcp = world.mcp();
    let fill = "for n in 3 4 5 6; do head -c 3000000 /dev/urandom >/usr/lib/$n";
    for script in
        [format!("{fill}; done"), format!("{fill}; eval \"exec $n</usr/lib/$n\"; rm /usr/lib/$n; done")]
    {
        let sandbox = mcp.create(json!({"disk_mb": 8}));
        sandbox.sh("apt-get --version && head -c 3000000 /dev/zero >/etc/fits && sleep 0.5 && rm /etc/fits");
        assert_mentions!(sandbox.exec(&format!("{script}; sleep 20"))["notes"], "disk limit of 8 MB");
    }
}

fn the_layer_shows_no_secret_and_keeps_the_other_mounts(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let powers = "grep -E '^(Cap|NoNew|Seccomp:)' /proc/self/status; cat /proc/self/uid_map";
    let before = sandbox.sh(&format!("echo kept >/var/tmp/f; {powers}"));
    assert_eq!(sandbox.sh(&format!("apt-get --version >/dev/null && {powers}")), before);
    let private =
        "/etc/shadow /etc/machine-id /etc/ssh/* /etc/apt/auth.conf /etc/apt/auth.conf.d/* /etc/ssl/private/*
        /var/cache/debconf/* /var/log/*.log /usr/local/etc/*";
    assert_eq!(
        sandbox.sh(&format!("find {} ! -type d 2>/dev/null; cat /var/tmp/f", private.replace('\n', ""))),
        "kept\n"
    );
    for sealed in ["/new", "/usr/local/etc/new", "/.system-layer/mounted", "/.system-layer/dpkg-info/new"] {
        sandbox.fails(&format!("touch {sealed}"));
    }
    sandbox.sh("echo 1<>/.system-layer/request; sleep 0.2; test $(grep -c ' /etc ' /proc/mounts) = 1");
}

fn a_host_that_cannot_have_the_layer_says_why_and_names_a_template(world: &World) {
    for (folder, cause) in [("/usr/src", "a mount at /usr/src"), ("/var/lib/dpkg", "has no apt")] {
        let script = format!("mount -t tmpfs none {folder} && exec {} mcp", binary().display());
        let mcp = Mcp::start(world.command("unshare").args(["--mount", "sh", "-c", &script]));
        let sandbox = mcp.sandbox();
        let result = sandbox.exec("sudo apt-get install -y greeter");
        assert_eq!(result["exit_code"], 100);
        assert_mentions!(result["stderr"], cause, "the template `base`");
        assert_eq!(sandbox.sh("echo alive"), "alive\n");
        drop(mcp);
        world.cli_ok(&["shutdown"]);
    }
}

cases! {
    apt_installs_and_upgrades_for_this_sandbox_and_its_snapshots_alone [HostApt],
    packages_outlast_a_restart_and_reach_the_forks_of_a_large_snapshot [HostApt],
    the_layer_counts_against_the_disk_limit_and_the_system_does_not [HostApt],
    the_layer_shows_no_secret_and_keeps_the_other_mounts [HostApt],
    a_host_that_cannot_have_the_layer_says_why_and_names_a_template [HostApt, Root],
}
