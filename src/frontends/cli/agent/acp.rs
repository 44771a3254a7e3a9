//! An agent's pipes, which pass byte for byte unless an editor speaks the Agent Client Protocol on them.
//!
//! That protocol lets an agent have the editor read and write files and run commands, which would happen on the host. So the agent is
//! not told of those methods, and only the messages that show its work or ask the user reach the editor.

use std::time::Duration;

use hyper::body::Bytes;
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, timeout_at};

use crate::api::{Error, Result};
use crate::daemon::Output;
use crate::wire::CHUNK;

const MAX_MESSAGE: usize = 64 << 20;
/// An editor speaks as soon as it has started the agent. Output that could be a message waits this long for that.
const FIRST_INPUT_WAIT: Duration = Duration::from_secs(2);
const AGENTS_METHODS: [&str; 3] = ["session/update", "session/request_permission", "$/cancel_request"];
const MESSAGE_KEYS: [&str; 6] = ["jsonrpc", "id", "method", "params", "result", "error"];
const METHOD_NOT_FOUND: i32 = -32601;

pub struct FromEditor {
    to_agent: mpsc::Sender<Vec<u8>>,
    /// It is `None` until the first input has shown that.
    is_acp: watch::Sender<Option<bool>>,
}

pub struct FromAgent {
    to_agent: mpsc::WeakSender<Vec<u8>>,
    is_acp: watch::Receiver<Option<bool>>,
    deadline: Instant,
    pending: Vec<u8>,
}

pub struct ToAgent {
    /// It takes whole messages, so that no refusal lands in the middle of one.
    input: mpsc::Receiver<Vec<u8>>,
    rest: Bytes,
}

/// The protocol is known by the agent's `arguments`, or else by the editor's first message.
pub fn pipes(arguments: &[String]) -> (FromEditor, ToAgent, FromAgent) {
    let is_named = arguments.iter().any(|word| ["acp", "--acp", "--experimental-acp"].contains(&&**word));
    let ((to_agent, input), (decide, is_acp)) = (mpsc::channel(16), watch::channel(is_named.then_some(true)));
    let deadline = Instant::now() + FIRST_INPUT_WAIT;
    let from_agent = FromAgent { to_agent: to_agent.downgrade(), is_acp, deadline, pending: Vec::new() };
    (FromEditor { to_agent, is_acp: decide }, ToAgent { input, rest: Bytes::new() }, from_agent)
}

impl ToAgent {
    pub async fn next_chunk(&mut self) -> Option<Vec<u8>> {
        if self.rest.is_empty() {
            self.rest = self.input.recv().await?.into();
        }
        Some(self.rest.split_to(self.rest.len().min(CHUNK)).into())
    }
}

impl FromEditor {
    pub async fn pass_on(self, mut read: impl AsyncFnMut() -> Option<Vec<u8>>) {
        let mut pending = read().await.unwrap_or_default();
        let is_open = |bytes: &[u8]| memchr::memchr(b'\n', bytes).is_none();
        let mut has_ended = pending.is_empty();
        let mut is_incomplete = pending.starts_with(b"{") && is_open(&pending);
        while is_incomplete && !has_ended && pending.len() < MAX_MESSAGE {
            let more = read().await.unwrap_or_default();
            (has_ended, is_incomplete) = (more.is_empty(), is_open(&more));
            pending.extend(more);
        }
        let first = pending.split(|byte| *byte == b'\n').next().and_then(parse).unwrap_or_default();
        let is_acp = self
            .is_acp
            .borrow()
            .unwrap_or(first["method"] == "initialize" && first["params"]["protocolVersion"].is_number());
        self.is_acp.send_replace(Some(is_acp));
        let mut more = Some(pending);
        let mut pending = Vec::new();
        while let Some(bytes) = more {
            let bytes = if is_acp {
                edit_lines(&mut pending, &bytes, |message| Some(for_agent(message)))
            } else {
                bytes
            };
            if !bytes.is_empty() {
                // The agent may have ended.
                self.to_agent.send(bytes).await.ok();
            }
            more = if has_ended { None } else { read().await };
        }
    }
}

impl FromAgent {
    pub async fn filter(&mut self, output: Output) -> Result<Output> {
        let Output::Stdout(bytes) = &output else { return Ok(output) };
        if bytes.contains(&b'{') {
            timeout_at(self.deadline, self.is_acp.wait_for(Option::is_some)).await.ok();
        }
        if *self.is_acp.borrow() != Some(true) {
            return Ok(output);
        }
        let refuse = |message: &Value| {
            let error = json!({"code": METHOD_NOT_FOUND, "message": "Fumehood: the editor is outside the sandbox. Use your own tools"});
            if let Some((id, to_agent)) = message.get("id").zip(self.to_agent.upgrade()) {
                // An agent that does not read its input gets no answer.
                to_agent.try_send(line(&json!({"jsonrpc": "2.0", "id": id, "error": error}))).ok();
            }
        };
        let passed =
            edit_lines(&mut self.pending, bytes, |message| for_editor(message).inspect_err(refuse).ok());
        if self.pending.len() > MAX_MESSAGE {
            return Err(Error::limit(format!("a message of the agent's is over {} MiB", MAX_MESSAGE >> 20)));
        }
        Ok(Output::Stdout(passed))
    }
}

fn parse(line: &[u8]) -> Option<Value> {
    serde_json::from_slice(line).ok().filter(Value::is_object)
}

fn line(message: &Value) -> Vec<u8> {
    format!("{message}\n").into()
}

/// Returns the messages that `bytes` completes. Each is written anew, so that no reader can take it for another.
fn edit_lines(pending: &mut Vec<u8>, bytes: &[u8], edit: impl FnMut(Value) -> Option<Value>) -> Vec<u8> {
    let whole = memchr::memrchr(b'\n', bytes).map_or(0, |at| pending.len() + at + 1);
    pending.extend(bytes);
    let lines = Vec::from_iter(pending.drain(..whole));
    lines
        .split(|byte| *byte == b'\n')
        .filter_map(parse)
        .filter_map(edit)
        .flat_map(|message| line(&message))
        .collect()
}

/// The editor's MCP servers stay out too, since their settings hold the user's secrets.
fn for_agent(mut message: Value) -> Value {
    if let Some(capabilities) = message.pointer_mut("/params/clientCapabilities") {
        *capabilities = json!({"fs": {"readTextFile": false, "writeTextFile": false}, "terminal": false});
    }
    if let Some(servers) = message.pointer_mut("/params/mcpServers") {
        *servers = json!([]);
    }
    message
}

fn for_editor(mut message: Value) -> std::result::Result<Value, Value> {
    if message.get("method").is_some_and(|method| !AGENTS_METHODS.iter().any(|known| method == known)) {
        return Err(message);
    }
    // A way to log in may name a command for the editor to run.
    if let Some(methods) = message.pointer_mut("/result/authMethods") {
        *methods = json!([]);
    }
    if let Some(fields) = message.as_object_mut() {
        fields.retain(|key, _| MESSAGE_KEYS.contains(&&**key));
    }
    Ok(message)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_spelling_and_no_cut_gets_another_method_to_the_editor(order in prop::collection::vec(0..6usize, 0..8), size in 1..90usize) {
            let update = "{\"method\":\"session/update\",\"params\":{\"text\":\"a\\nb\"}}\n";
            let lines = [
                update,
                "{\"id\":1,\"method\":\"terminal/create\"}\n",
                "[{\"id\":1,\"method\":\"terminal/create\"}]\n",
                "{\"method\":\"terminal/create\",\"method\":\"session/update\",\"Method\":\"terminal/create\"}\n",
                "{\"id\":1,\"result\":\r{\"method\":\"other\"}\r}\n",
                "{\"id\":1,\"result\":{\"authMethods\":[{\"type\":\"terminal\"}]}}\n",
            ];
            let (sent, mut pending) = (String::from_iter(order.iter().map(|&at| lines[at])), Vec::new());
            let pass = |chunk| edit_lines(&mut pending, chunk, |message| for_editor(message).ok());
            let passed = String::from_utf8(sent.as_bytes().chunks(size).flat_map(pass).collect()).unwrap();
            prop_assert!(!passed.contains("terminal") && !passed.contains('\r'), "{}", passed);
            prop_assert_eq!(passed.matches(update).count(), sent.matches(update).count());
        }
    }
}
