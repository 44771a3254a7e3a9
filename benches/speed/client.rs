use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};

/// An MCP client with no threads and no checks, so that it adds as little time as it can.
pub struct Client {
    pub state: tempfile::TempDir,
    server: Child,
    replies: BufReader<ChildStdout>,
}

impl Client {
    /// Starts a server with a state folder of its own, and this config.
    pub fn start(config: &str) -> Self {
        let state = tempfile::tempdir().unwrap();
        std::fs::write(state.path().join("config.toml"), config).unwrap();
        Self::of(fumehood(state.path()).arg("mcp"), state)
    }

    /// Starts any MCP server.
    pub fn of(command: &mut Command, state: tempfile::TempDir) -> Self {
        let mut server = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut client = Self { state, replies: BufReader::new(server.stdout.take().unwrap()), server };
        let info = json!({"name": "bench", "version": "1"});
        client.request(
            "initialize",
            json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": info}),
        );
        let ready = json!({"jsonrpc": "2.0", "method": "notifications/initialized"});
        writeln!(client.server.stdin.as_mut().unwrap(), "{ready}").unwrap();
        client
    }

    fn send(&mut self, id: usize, method: &str, params: Value) {
        let request =
            format!("{}\n", json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params}));
        self.server.stdin.as_mut().unwrap().write_all(request.as_bytes()).unwrap();
    }

    fn next_reply(&mut self) -> Value {
        let mut messages = self.replies.by_ref().lines().map(|line| line.unwrap().parse::<Value>().unwrap());
        messages.find(|message| message["id"].is_number()).unwrap()
    }

    pub fn request(&mut self, method: &str, params: Value) -> Value {
        self.send(1, method, params);
        self.next_reply()
    }

    pub fn call(&mut self, tool: &str, arguments: Value) -> Value {
        self.call_all(tool, [arguments]).remove(0)
    }

    /// Makes the calls at once. The results are in the order that they came.
    pub fn call_all(&mut self, tool: &str, calls: impl IntoIterator<Item = Value>) -> Vec<Value> {
        let send =
            |(id, arguments)| self.send(id, "tools/call", json!({"name": tool, "arguments": arguments}));
        let count = calls.into_iter().enumerate().map(send).count();
        Vec::from_iter((0..count).map(|_| {
            let mut reply = self.next_reply();
            assert_eq!(reply["result"]["isError"], false, "{reply}");
            reply["result"]["structuredContent"].take()
        }))
    }

    /// Creates `count` sandboxes from one snapshot, and returns their ids.
    pub fn fork(&mut self, snapshot: &str, count: usize) -> Vec<Value> {
        let created = self.call_all("create", vec![json!({"from_snapshot": snapshot}); count]);
        created.into_iter().map(|mut created| created["sandbox_id"].take()).collect()
    }

    pub fn destroy_all(&mut self, sandboxes: &[Value]) {
        self.call_all("destroy", sandboxes.iter().map(|id| json!({"sandbox_id": id})));
    }

    pub fn exec(&mut self, sandbox: &Value) {
        assert_eq!(self.call("exec", json!({"sandbox_id": sandbox, "command": "true"}))["exit_code"], 0);
    }

    pub fn create_and_exec(&mut self) -> Value {
        let sandbox = self.call("create", json!({}))["sandbox_id"].take();
        self.exec(&sandbox);
        sandbox
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let _ = fumehood(self.state.path()).arg("shutdown").output();
        drop(self.server.stdin.take());
        let _ = self.server.wait();
    }
}

pub fn fumehood(state: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_fumehood"));
    command.env("FUMEHOOD_HOME", state).env("FUMEHOOD_CONFIG", state.join("config.toml"));
    command
        .env_remove("FUMEHOOD_RUNTIME")
        .env_remove("FUMEHOOD_IMAGES")
        .envs(std::env::var_os("FUMEHOOD_TEST_FIRECRACKER").map(|program| ("FUMEHOOD_FIRECRACKER", program)))
        .envs(crate::docker::engine().map(|address| ("DOCKER_HOST", address)));
    command
}
