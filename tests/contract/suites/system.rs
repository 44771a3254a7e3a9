//! On an image, the whole system is the sandbox's to change, and a snapshot holds all of it.

use serde_json::json;

use crate::harness::{Mcp, Sandbox, Site, World};
use crate::{assert_mentions, cases};

/// A package that does what troubles a sandbox: it adds a user, and gives files away.
const PACKAGE: &str = r"set -e; mkdir -p /tmp/p/DEBIAN /tmp/p/usr/bin; cd /tmp/p
    printf 'Package: greeter\nVersion: 1\nArchitecture: all\nMaintainer: Test <test@example.com>\nDescription: test\n' >DEBIAN/control
    printf '#!/bin/sh -e\nuseradd --system greeter\ninstall -d -o greeter -g adm -m 2750 /var/lib/greeter\n' >DEBIAN/postinst
    printf '#!/bin/sh\necho hello\n' >usr/bin/greet
    chmod 755 DEBIAN/postinst usr/bin/greet
    dpkg-deb --build . ../greeter.deb";

fn restored<'a>(mcp: &'a Mcp, original: &Sandbox<'_>) -> Sandbox<'a> {
    let snapshot = original.call("snapshot", json!({}));
    assert_eq!(snapshot["omitted"], json!([]));
    mcp.create(json!({"from_snapshot": snapshot["snapshot_id"]}))
}

fn apt_installs_a_package_for_this_sandbox_and_its_snapshots_alone(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    sandbox.sh(PACKAGE);
    sandbox.sh("apt-get install -y /tmp/greeter.deb");
    let inspect = "greet; stat -c '%U %G %a' /var/lib/greeter; dpkg --verify greeter; dpkg -s greeter";
    assert_mentions!(sandbox.sh(inspect), "hello", " 2750", "install ok installed");
    assert_eq!(restored(&mcp, &sandbox).sh(inspect), sandbox.sh(inspect));
    assert_eq!(mcp.sandbox().exec("greet")["exit_code"], 127);
}

fn apt_takes_the_hosts_mirror(world: &World) {
    let site = Site::start(world);
    site.configure(world, "network.allow = ['@apt']\nnetwork.deny = ['*.org']");
    let sources = world
        .write("../sources.list", site.fill("deb https://mirror.example.test:{https}/files bookworm main"));
    let settings =
        world.write("../apt.conf", format!("Dir::Etc::SourceList {sources:?}; Dir::Etc::SourceParts \"-\";"));
    let mcp = Mcp::start(world.fumehood().arg("mcp").env("APT_CONFIG", settings));
    let sandbox = mcp.sandbox();
    sandbox.sh(PACKAGE);
    let package = sandbox.call("read_file", json!({"path": "/tmp/greeter.deb", "encoding": "base64"}));
    world.sh(&format!(
        "mkdir ../site; cd ../site; echo {} | base64 -d >g.deb; d=dists/bookworm/main/binary-$(dpkg --print-architecture); mkdir -p $d
        (dpkg-deb -f g.deb; echo Filename: g.deb; echo Size: {}; echo SHA256: $(sha256sum g.deb | head -c 64)) >$d/Packages",
        package["content"], package["size"]
    ));
    let install = "apt-get update --allow-insecure-repositories && apt-get install -y --allow-unauthenticated greeter && greet";
    assert!(sandbox.sh(install).ends_with("hello\n"));
}

fn a_snapshot_holds_each_kind_of_change_to_the_image(world: &World) {
    let inventory = r"find /etc /new /opt /usr/share/{base-files,misc,perl*} /var/{cache,lib,opt} -xdev \
        \( -type d -printf '%p %m %U\n' -o -printf '%p %y %m %U %s %T@ %l\n' \) | grep -Ev '^/etc/(host|mtab|resolv)' | sort";
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    sandbox.sh(
        "set -e; echo more >>/etc/profile; echo 127.0.0.1 db >>/etc/hosts; chmod 600 /etc/issue; rm /etc/debian_version; rm -r /usr/share/perl5
        rm -r /var/cache/apt; mkdir /var/cache/apt; touch /var/cache/apt/only; mv /usr/share/base-files /opt/moved
        mkdir /usr/share/base-files; rmdir /var/opt; ln -s /opt /var/opt; rm /etc/motd; mkdir /etc/motd /new; touch /new/f
        touch -d 2001-01-01 /etc/shells /var/lib/dpkg/info/backdated",
    );
    let inventory = format!("{inventory}; cat /etc/profile /etc/hosts");
    sandbox.sh(&format!("({inventory}) >~/expected"));
    let compare = format!("({inventory}) | diff ~/expected - 2>&1; true");
    let first = restored(&mcp, &sandbox);
    assert_eq!(first.sh(&compare), "");
    assert_eq!(restored(&mcp, &first).sh(&compare), "", "a snapshot of a restore is whole too");
}

fn the_image_costs_a_sandbox_no_disk(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"disk_mb": 4}));
    sandbox.sh("cat /usr/bin/* >/dev/null 2>&1; sleep 0.5; head -c 2000000 /dev/urandom >/opt/new");
    sandbox.call("snapshot", json!({}));
    let size = mcp.call("list", json!({}))["snapshots"][0]["size"].as_u64().unwrap();
    assert!((2_000_000..2_100_000).contains(&size), "{size}");
    let result =
        sandbox.exec("for n in 1 2 3 4; do head -c 2000000 /dev/urandom >/usr/lib/$n; done; sleep 20");
    assert_mentions!(result["notes"], "disk limit of 4 MB");
}

fn root_inside_cannot_weaken_the_isolation(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    // In a pod, low ports take a capability too.
    let powers = if world.target.runtime == "kubernetes" {
        "CapEff:\t00000000000004fb"
    } else {
        "CapEff:\t00000000000000fb"
    };
    assert_mentions!(sandbox.sh("id -u; cat /proc/self/status"), "0\nName:", powers);
    for attempt in ["chroot / true", "hostname other; test $(uname -n) = other", "mount -o remount,rw /proc"]
    {
        sandbox.fails(attempt);
    }
}

fn no_file_of_the_runtimes_is_free_of_the_limits(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"disk_mb": 10, "memory_mb": 128}));
    sandbox.exec("for n in $(seq 16); do head -c 9000000 /dev/zero >/dev/slip$n; done");
    assert_eq!(sandbox.sh("rm -f /dev/slip*; echo alive"), "alive\n");
    let result = sandbox
        .exec("for f in hosts hostname resolv.conf; do head -c 9000000 /dev/zero >>/etc/$f; done; sleep 20");
    assert_mentions!(result["notes"], "disk limit of 10 MB");
}

cases! {
    apt_takes_the_hosts_mirror,
    no_file_of_the_runtimes_is_free_of_the_limits [Namespaces],
    apt_installs_a_package_for_this_sandbox_and_its_snapshots_alone,
    a_snapshot_holds_each_kind_of_change_to_the_image [Namespaces],
    the_image_costs_a_sandbox_no_disk,
    root_inside_cannot_weaken_the_isolation [Namespaces],
}
