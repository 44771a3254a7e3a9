use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use serde_json::{Value, json};

use crate::{Client, Comparison, WARM_UP, run, timed};

const ROUNDS: usize = 7;

pub fn measure() {
    for files in [5_000, 50_000] {
        println!("-- {files} files");
        let scratch = tempfile::tempdir().unwrap();
        let project = scratch.path().join("project");
        make_repository(&project, files);
        creates(&project, files);
        changes_and_execs(&project);
    }
}

/// Twenty files of 0.2 to 8 KB in each folder, three deep, committed and packed.
pub fn make_repository(project: &Path, files: usize) {
    for number in 0..files {
        let folder = project.join(format!("a{}/b{}/c{}", number / 4000, number / 400 % 10, number / 20 % 20));
        let content: String = (0..5 + number * 7919 % 200)
            .map(|line| format!("let value_{line} = compute({number}, {line});\n"))
            .collect();
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(format!("f{number}.rs")), content).unwrap();
    }
    fs::write(project.join(".gitignore"), "node_modules/\ntarget/\n*.log\n").unwrap();
    let git = format!(
        "git -C {} -c user.name=b -c user.email=b@example.com -c gc.auto=0 -c maintenance.auto=false",
        project.display()
    );
    ["init -q", "add -A", "commit -qm one", "gc -q"].iter().for_each(|step| run(&format!("{git} {step}")));
}

pub fn client(project: &Path) -> Client {
    Client::start(&format!("runtime = 'embedded'\nworkspace.roots = ['{}']", project.display()))
}

fn create(client: &mut Client, project: &Path) -> Value {
    client.call("create", json!({"workspace": project}))["sandbox_id"].take()
}

/// Nothing is deleted until the end, since a file system is slow to reuse what was freed a moment ago.
fn creates(project: &Path, files: usize) {
    // For all that was written to reach the disk.
    let rest = || {
        thread::sleep(Duration::from_millis(files as u64 / 10));
        run("sync");
    };
    let (mut first, mut later, mut at_once, mut clients) =
        (Comparison::default(), Comparison::default(), Comparison::default(), Vec::new());
    for round in 0..ROUNDS {
        let mut client = client(project);
        client.create_and_exec();
        rest();
        timed(&mut first.theirs, || run(&format!("cp -a {0} {0}-{round}", project.display())));
        rest();
        timed(&mut first.ours, || create(&mut client, project));
        rest();
        fs::write(project.join("a0/b0/c0/f0.rs"), format!("{round}")).unwrap();
        timed(&mut later.ours, || create(&mut client, project));
        timed(&mut at_once.ours, || create(&mut client, project));
        clients.push(client);
    }
    (later.theirs, at_once.theirs) = (first.ours.clone(), first.ours.clone());
    first.report("the first create", "cp -a", 1.0);
    later.report("a later create", "the first", 0.2);
    at_once.report("another at once", "the first", 0.2);
}

fn changes_and_execs(project: &Path) {
    let mut client = client(project);
    let (sandbox, bare) = (create(&mut client, project), client.create_and_exec());
    let status = format!("git -C {} status --porcelain", project.display());
    thread::sleep(Duration::from_secs(5));
    let mut comparison = Comparison::default();
    for round in 0..WARM_UP + 50 {
        client.call(
            "write_file",
            json!({"sandbox_id": sandbox, "path": "a0/b0/c0/f1.rs", "content": format!("{round}")}),
        );
        let changes = timed(&mut comparison.ours, || client.call("changes", json!({"sandbox_id": sandbox})));
        assert_eq!(changes["total_files"], 1);
        timed(&mut comparison.theirs, || run(&status));
    }
    comparison.report("changes after one edit", "git status", 2.0);
    let mut comparison = Comparison::default();
    for _ in 0..WARM_UP + 1000 {
        timed(&mut comparison.ours, || client.exec(&sandbox));
        timed(&mut comparison.theirs, || client.exec(&bare));
    }
    comparison.report("an exec, with the check for edits", "no workspace", 1.2);
}
