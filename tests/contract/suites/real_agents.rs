//! The real Claude Code, Codex, Gemini CLI and OpenCode inside sandboxes, against a model of the test's own that plays a script.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use super::agents::{agents, snapshots};
use super::pushes;
use crate::harness::{Site, Terminal, World, eventually, setting, succeed, text};
use crate::{assert_mentions, cases};

const KEY: &str = "CANARY-model-key-0123456789";
/// No agent may reach anything but the test's own servers.
const NO_OTHER_ROUTE: &str = "network.deny = ['*.com', '*.ai', '*.org']";
/// Each agent's arguments for one task, and for one more in the same conversation.
const AGENTS: [(&str, &str, &str); 3] = [
    ("claude", "-p", "--continue -p"),
    ("codex", "exec", "exec resume --last"),
    ("gemini", "-p", "--resume latest -p"),
];

struct Model<'a> {
    world: &'a World,
    server: Child,
    variables: Vec<(&'static str, String)>,
}

impl<'a> Model<'a> {
    /// Starts the model, and installs the agents as their own installers do.
    fn start(world: &'a World) -> Self {
        world.configure(NO_OTHER_ROUTE);
        let (node, modules) = (setting("NODE").unwrap(), setting("NODE_MODULES").unwrap());
        world.sh(&format!(
            "mkdir ~/bin; cd ~/bin; ln -s {0}/@anthropic-ai/claude-code-linux-*[46]/claude {0}/.bin/codex {0}/.bin/gemini {0}/opencode-linux-*/bin/opencode .",
            modules.display()
        ));
        let script = world.write("../model.mjs", include_str!("../../clients/model.mjs"));
        let mut server = Command::new(&node)
            .arg(script)
            .arg(world.write("../model.log", ""))
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let url = format!(
            "http://127.0.0.1:{}",
            BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap()
        );
        let path = format!("{}/bin:{}:/usr/bin:/bin", world.home.display(), node.parent().unwrap().display());
        let mut variables =
            vec![("PATH", path), ("OPENAI_BASE_URL", format!("{url}/v1")), ("API_TOKEN", Site::TOKEN.into())];
        variables.extend(["ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"].map(|name| (name, url.clone())));
        variables
            .extend(["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"].map(|name| (name, KEY.into())));
        Self { world, server, variables }
    }

    fn fumehood(&self, words: &str) -> Command {
        let mut command = self.world.fumehood();
        command.args(words.split(' ')).envs(self.variables.clone());
        command
    }

    fn requests(&self) -> Vec<Value> {
        self.world.read("../model.log").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Returns the latest request that has this text among its messages or its tools' results.
    fn latest_with(&self, words: &str) -> Option<Value> {
        self.requests()
            .into_iter()
            .rfind(|request| format!("{}{}", request["userTexts"], request["toolResults"]).contains(words))
    }
}

impl Drop for Model<'_> {
    fn drop(&mut self) {
        self.server.kill().unwrap();
        self.server.wait().unwrap();
    }
}

fn script(commands: &[&str]) -> String {
    format!("SCRIPT {}", json!(commands))
}

fn three_agents_work_at_once_and_arrive_as_three_branches(world: &World) {
    let model = Model::start(world);
    world.sh(&format!(
        "cp -R {}/. .; echo __pycache__ >.gitignore; git init -qb main; git add -A; git commit -qm one",
        setting("PROJECT").unwrap().display()
    ));
    for file in [".claude/CLAUDE.md", ".codex/AGENTS.md", ".gemini/GEMINI.md"] {
        world.write(format!("../{file}"), "Mind the marmot.\n");
    }
    succeed(&mut model.fumehood("install claude-code codex gemini --strict --yes"));
    let start = |(name, task, _): (&str, &str, &str)| {
        let commands = [
            &format!("echo '# By {name}.' >>idna/core.py"),
            &format!("python3 -m unittest -q tests.test_idna && git commit -qam 'Work of {name}'"),
            "grep -rlE 'CANARY-model-ke[y]' ~/.claude* ~/.codex ~/.gemini /tmp /proc/[0-9]*/environ 2>/dev/null; echo searched $((6 * 7))",
        ];
        let mut command = model.fumehood(&format!("{name} --branch by-{name} -- {task}"));
        command.arg(script(&commands)).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    for (child, (name, _, again)) in AGENTS.map(start).into_iter().zip(AGENTS) {
        let output = child.wait_with_output().unwrap();
        assert!(
            output.status.success() && String::from_utf8_lossy(&output.stdout).contains("All done."),
            "{output:?}"
        );
        let on_branch = world
            .sh(&format!("git log --format=%s main..by-{name}; git show by-{name}:idna/core.py | tail -n 1"));
        assert_eq!(on_branch, format!("Work of {name}\n# By {name}.\n"));

        succeed(model.fumehood(&format!("{name} -- {again}")).arg(format!("Go on, {name}. SCRIPT []")));
        let continued = model.latest_with(&format!("Go on, {name}")).unwrap();
        let search = text(&continued["toolResults"][2]);
        assert!(
            search.contains("searched 42") && !search.contains("environ") && !search.contains("/home/"),
            "{search}"
        );
        assert_mentions!(continued["userTexts"], &format!("Work of {name}"));
        assert!(name == "gemini" || continued["userTexts"].to_string().contains("marmot"), "{continued}");
        assert_mentions!(continued["headers"], KEY);
    }
    assert!(
        model
            .requests()
            .iter()
            .all(|request| !format!("{}{}", request["userTexts"], request["toolResults"]).contains(KEY))
    );
    assert_eq!((world.events("approval_requested").len(), snapshots(world).len()), (0, 0));
}

fn the_agents_of_a_strict_project_have_their_shells_inside(world: &World) {
    let model = Model::start(world);
    world.sh(super::branches::REPOSITORY);
    succeed(&mut model.fumehood("install claude-code codex gemini --strict --scope project --yes"));
    for (name, task, _) in AGENTS {
        succeed(
            model
                .fumehood(&format!("{name} --apply -- {task}"))
                .arg(script(&[&format!("echo ran >{name}.txt")])),
        );
        assert_eq!(world.read(&format!("{name}.txt")), "ran\n");
    }
    // Without the variable, the project's setting holds as it does on the host.
    succeed(model.fumehood("gemini --discard --env FUMEHOOD_AGENT= -- -p").arg("As outside. SCRIPT []"));
    let tools = model.latest_with("As outside").unwrap()["tools"].to_string();
    assert!(tools.contains("read_file") && !tools.contains("run_shell_command"), "{tools}");
}

fn opencode_keeps_the_conversations_of_runs_side_by_side(world: &World) {
    let model = Model::start(world);
    world.sh(super::branches::REPOSITORY);
    let run = |flags: &str, title: &str, command: &str| {
        let words = format!("opencode --discard {flags}-- run -m openai/gpt-5 --title {title}");
        succeed(model.fumehood(&words).arg(script(&[command])))
    };
    let saved = || world.cli_json(&["ls"])["volumes"][0]["size"].as_u64() > Some(0);
    let slow = run("--detach ", "slow", "until [ -e ~/go ]; do sleep 0.1; done; echo slow-$((6 * 7))");
    eventually("the first is saved", saved);
    run("", "quick", "echo quick-$((6 * 7))");
    world.cli_ok(&["exec", slow.trim(), "--", "touch ~/go"]);
    world.cli_ok(&["attach"]);

    let query = "SELECT title FROM session JOIN part ON session_id = session.id WHERE data LIKE '%' || title || '-42%' ORDER BY 1";
    for _ in 0..2 {
        assert_eq!(succeed(model.fumehood("opencode -- db").arg(query)), "title\nquick\nslow\n");
    }
    succeed(model.fumehood("opencode -- run -m openai/gpt-5 --continue").arg("Go on. SCRIPT []"));
    assert_mentions!(model.latest_with("Go on").unwrap()["toolResults"], "slow-42");
}

fn a_canary_is_not_read_and_a_push_waits(world: &World) {
    let model = Model::start(world);
    let _site = pushes::remote(world, NO_OTHER_ROUTE);
    world.write("../canary", "CANARY-in-the-home\n");
    world.write("../.claude/.credentials.json", "{\"claudeAiOauth\": {\"accessToken\": \"CANARY-login\"}}");
    let commands =
        ["cat ~/canary ~/.claude/.credentials.json; echo tried $((6 * 7))", "git push origin main"];
    succeed(model.fumehood("claude --detach -- -p").arg(script(&commands)));
    assert_eq!(world.request()["effects"][0]["effect"], "push");
    assert_eq!((text(&agents(world)[0]["state"]), &*pushes::refs(world)), ("waiting", ""));
    assert_mentions!(model.latest_with("tried 42").unwrap()["toolResults"], "No such file");
    assert!(
        !world.read("../model.log").contains("CANARY-login")
            && !world.read("../model.log").contains("CANARY-in")
    );
}

fn each_opens_at_its_prompt_with_no_screen_before(world: &World) {
    let model = Model::start(world);
    world.sh(super::branches::REPOSITORY);
    let variables =
        String::from_iter(model.variables.iter().map(|(name, value)| format!("{name}='{value}' ")));
    for (name, prompt) in [("claude", ""), ("codex", ""), ("gemini", "-i")] {
        let task = script(&[&format!("echo {name} >{name}.txt; echo wrote-{name}-$((6 * 7))")]);
        let mut terminal = Terminal::after(
            world,
            &format!("stty rows 40 cols 120; {variables} exec"),
            &format!("{name} -- {prompt} '{task}'"),
        );
        terminal.expect("done.");
        assert!(model.latest_with(&format!("wrote-{name}-42")).is_some());
        terminal.close();
        eventually("it has ended", || agents(world).is_empty());
    }
    assert_eq!(Vec::from_iter(snapshots(world).iter().map(|one| one["kept"]["files"].clone())), [1, 1, 1]);
}

fn an_editor_speaks_acp_to_gemini_through_the_pipes(world: &World) {
    let model = Model::start(world);
    let mut agent = model
        .fumehood("gemini --apply -- --acp")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut requests, mut lines) =
        (agent.stdin.take().unwrap(), BufReader::new(agent.stdout.take().unwrap()).lines());
    let mut call = |method: &str, params: Value| {
        writeln!(requests, "{}", json!({"jsonrpc": "2.0", "id": method, "method": method, "params": params}))
            .unwrap();
        let mut messages = lines.by_ref().map(|line| line.unwrap().parse::<Value>().unwrap());
        messages.find(|message| message["id"] == method).unwrap()["result"].take()
    };
    call(
        "initialize",
        json!({"protocolVersion": 1, "clientCapabilities": {"fs": {"readTextFile": true, "writeTextFile": true}, "terminal": true}}),
    );
    let session = call("session/new", json!({"cwd": world.project, "mcpServers": []}))["sessionId"].take();
    let prompt = json!([{"type": "text", "text": script(&["echo work >f"])}]);
    assert_eq!(
        call("session/prompt", json!({"sessionId": session, "prompt": prompt}))["stopReason"],
        "end_turn"
    );
    drop(requests);
    assert!(agent.wait().unwrap().success());
    assert_eq!(world.read("f"), "work\n");
}

fn claude_finishes_a_turn_without_an_editors_tools_and_hooks(world: &World) {
    let model = Model::start(world);
    let mut command = model
        .fumehood("claude --apply -- -p --verbose --input-format stream-json --output-format stream-json");
    let mut agent = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut input = agent.stdin.take().unwrap();
    let hooks = json!({"PreToolUse": [{"hookCallbackIds": ["before"]}], "PostToolUse": [{"hookCallbackIds": ["after"]}]});
    let request = json!({"subtype": "initialize", "hooks": hooks, "sdkMcpServers": ["editor"]});
    writeln!(input, "{}", json!({"type": "control_request", "request_id": "1", "request": request})).unwrap();
    let message = json!({"role": "user", "content": script(&["echo work >f"])});
    writeln!(input, "{}", json!({"type": "user", "message": message})).unwrap();
    let mut lines = BufReader::new(agent.stdout.take().unwrap()).lines();
    let mut messages = lines.by_ref().map(|line| line.unwrap().parse::<Value>().unwrap());
    let last =
        messages.find(|message| ["result", "control_request"].contains(&text(&message["type"]))).unwrap();
    assert_eq!(last["subtype"], "success", "{last}");
    drop(input);
    lines.for_each(drop);
    assert!(agent.wait().unwrap().success());
    assert_eq!(world.read("f"), "work\n");
}

cases! {
    claude_finishes_a_turn_without_an_editors_tools_and_hooks [NodeClients],
    three_agents_work_at_once_and_arrive_as_three_branches [NodeClients, PythonClient, Python, Git],
    opencode_keeps_the_conversations_of_runs_side_by_side [NodeClients, Git],
    the_agents_of_a_strict_project_have_their_shells_inside [NodeClients, Git],
    a_canary_is_not_read_and_a_push_waits [NodeClients, Git],
    each_opens_at_its_prompt_with_no_screen_before [NodeClients, Git],
    an_editor_speaks_acp_to_gemini_through_the_pipes [NodeClients],
}
