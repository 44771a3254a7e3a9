//! Many clients at once. Each checks every result against its own model of its sandboxes.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::cases;
use crate::harness::{Mcp, Rng, Sandbox, Site, World, eventually, short_or_long, text};

const CLIENTS: usize = 32;
/// The allocator keeps some of each wave's peak.
const MEMORY_NOISE_KB: usize = 16 << 10;

type Files = BTreeMap<String, String>;

struct Model {
    id: String,
    files: Files,
    has_project: bool,
}

struct Client<'a> {
    mcp: &'a Mcp,
    rng: Rng,
    url: &'a str,
    sandboxes: Vec<Model>,
    snapshots: Vec<(Value, Files, bool)>,
}

fn project() -> Files {
    (0..4).map(|number| (format!("f{number}"), format!("original{number}"))).collect()
}

impl Client<'_> {
    fn step(&mut self) {
        match self.rng.below(16) {
            _ if self.sandboxes.is_empty() => self.create(),
            0 | 1 if self.sandboxes.len() < 2 => self.create(),
            0 | 1 => self.destroy(),
            2 if self.snapshots.len() == 2 => self.forget_snapshot(),
            _ => self.work(),
        }
    }

    fn create(&mut self) {
        let (request, files, has_project) = match (self.rng.below(3), self.snapshots.last().cloned()) {
            (0, Some((id, files, has_project))) => (json!({"from_snapshot": id}), files, has_project),
            (1, _) => (json!({"workspace": "."}), project(), true),
            _ => (json!({}), Files::new(), false),
        };
        self.sandboxes.push(Model { id: self.mcp.create(request).id, files, has_project });
    }

    fn destroy(&mut self) {
        let model = self.sandboxes.remove(0);
        let sandbox = Sandbox::called(self.mcp, &model.id);
        // A fork that was never used has nothing that its snapshot lacks.
        sandbox.sh("true");
        let kept = sandbox.call("destroy", json!({}))["snapshot_id"].take();
        assert_eq!(kept.is_string(), model.has_project && model.files != project());
        kept.is_string().then(|| self.mcp.call("destroy", json!({"snapshot_id": kept})));
        sandbox.refusal("not_found", "exec", json!({"command": "true"}));
    }

    fn forget_snapshot(&mut self) {
        self.mcp.call("destroy", json!({"snapshot_id": self.snapshots.remove(0).0}));
    }

    fn work(&mut self) {
        let (which, rng) = (self.rng.below(self.sandboxes.len()), &mut self.rng);
        let Model { id, files, has_project } = &mut self.sandboxes[which];
        let sandbox = Sandbox::called(self.mcp, id);
        let (path, word) = (format!("f{}", rng.below(6)), format!("w{}", rng.below(1 << 30)));
        match (rng.below(13), files.get(&path).cloned()) {
            (0, _) => {
                sandbox.sh(&format!("printf {word} >{path}"));
                files.insert(path, word);
            }
            (1, Some(old)) => {
                sandbox.call("edit_file", json!({"path": path, "old_text": old, "new_text": word}));
                files.insert(path, word);
            }
            (1 | 2, _) => {
                sandbox.call("write_file", json!({"path": path, "content": word}));
                files.insert(path, word);
            }
            (3, Some(old)) => assert_eq!(sandbox.call("read_file", json!({"path": path}))["content"], old),
            (3, None) => drop(sandbox.refusal("not_found", "read_file", json!({"path": path}))),
            (4, _) => {
                let result =
                    sandbox.call("exec", json!({"command": "cat; seq 9000 >&2; exit 7", "stdin": word}));
                assert_eq!((text(&result["stdout"]), &result["exit_code"]), (&*word, &json!(7)));
                assert!(text(&result["stderr"]).ends_with("\n9000\n"));
            }
            (5, _) => {
                let process =
                    &sandbox.call("exec", json!({"command": "sleep 300", "background": true}))["process_id"];
                let kill =
                    json!({"action": "signal", "process_id": process, "signal": "KILL", "wait_seconds": 60});
                assert_eq!(sandbox.call("process", kill)["exit_code"], 137);
            }
            (6, _) => {
                let cancel = json!({"requestId": sandbox.begin("sleep 300")});
                self.mcp
                    .send(json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": cancel}));
            }
            (7, _) if self.snapshots.len() < 2 => {
                let id = sandbox.call("snapshot", json!({}))["snapshot_id"].take();
                self.snapshots.push((id, files.clone(), *has_project));
            }
            (8, _) if *has_project => {
                let status = |(path, content): (&String, &String)| match project().get(path) {
                    None => Some(format!("added {path}")),
                    Some(original) => (original != content).then(|| format!("modified {path}")),
                };
                assert_eq!(sandbox.changed(), Vec::from_iter(files.iter().filter_map(status)));
            }
            (9, _) => assert_eq!(sandbox.listed()["state"], "running"),
            (10, _) => assert_eq!(sandbox.sh(&format!("curl -sS {}", self.url)), "served"),
            _ => {
                let all =
                    String::from_iter(files.iter().map(|(path, content)| format!("{path}:{content}\n")));
                assert_eq!(sandbox.sh("grep -r '' | sort"), all);
            }
        }
    }
}

/// Half of the clients tidy up, and half are killed.
fn wave(world: &World, url: &str, number: usize, steps: usize) {
    std::thread::scope(|scope| {
        for client in 0..CLIENTS {
            scope.spawn(move || {
                let (mcp, rng) = (&world.mcp(), Rng::new(number * CLIENTS + client));
                let mut own = Client { mcp, rng, url, sandboxes: Vec::new(), snapshots: Vec::new() };
                (0..steps).for_each(|_| own.step());
                (0..own.snapshots.len()).for_each(|_| own.forget_snapshot());
                own.sandboxes.retain(|model| model.has_project || client % 2 == 0);
                (0..own.sandboxes.len()).for_each(|_| own.destroy());
            });
        }
    });
    world.assert_no_sandbox_is_left();
    // The clients that were killed have left the files of their sandboxes without a project.
    let mcp = world.mcp();
    for snapshot in mcp.call("list", json!({}))["snapshots"].as_array().unwrap() {
        assert_eq!(snapshot["kept"]["whole"], true);
        mcp.call("destroy", json!({"snapshot_id": snapshot["snapshot_id"]}));
    }
}

fn mixed_calls_from_many_clients_are_right_and_leave_nothing(world: &World) {
    let site = Site::start(world);
    // Recordings are meant to stay, and so is the audit log.
    site.configure(world, "network.allow = ['a.example.test:{https}']\naudit.replay_days = 0");
    world.write("../site/page", "served");
    project().iter().for_each(|(path, content)| drop(world.write(path, content)));
    let (witness, url) = (world.mcp(), site.fill("https://a.example.test:{https}/files/page"));
    witness.call("list", json!({}));
    let stored = || world.cli_json(&["gc"])["storage"]["snapshots"].as_u64().unwrap();
    let (waves, steps) = (short_or_long(2, 8), short_or_long(12, 40));

    wave(world, &url, 0, steps);
    let (disk, memory, descriptors) =
        (stored(), world.daemon_kilobytes("RssAnon"), world.daemon_descriptors());
    for number in 1..waves {
        wave(world, &url, number, steps);
        eventually("descriptors do not grow", || world.daemon_descriptors() <= descriptors);
    }
    let (later_disk, later_memory) = (stored(), world.daemon_kilobytes("RssAnon"));
    println!(
        "{} operations. After the first wave and the last: {memory} and {later_memory} kB of memory, {disk} and {later_disk} bytes stored, {descriptors} and {} descriptors",
        waves * steps * CLIENTS,
        world.daemon_descriptors()
    );
    assert!(later_memory <= memory + MEMORY_NOISE_KB && later_disk <= disk + (64 << 10));
    assert_eq!(witness.call("list", json!({}))["snapshots"], json!([]));
    world.cli_ok(&["audit", "verify"]);
}

cases! {
    mixed_calls_from_many_clients_are_right_and_leave_nothing [Curl],
}
