//! `fumehood serve`, on a free port of loopback.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal};
use serde_json::Value;

use super::{Rest, World, text};

pub struct Served {
    pub url: String,
    pub token: String,
    pub server: Child,
}

impl Served {
    pub fn start(world: &World, flags: &[&str]) -> Self {
        Self::by(world, world.fumehood(), flags)
    }

    /// Starts a server with this command. The server's log is `~/serve.log`.
    pub fn by(world: &World, mut command: Command, flags: &[&str]) -> Self {
        command.args(["serve", "--json", "--listen", "127.0.0.1:0"]).args(flags).stdout(Stdio::piped());
        command.stderr(std::fs::File::create(world.home.join("serve.log")).unwrap());
        let (mut server, mut line) = (command.spawn().unwrap(), String::new());
        BufReader::new(server.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let told: Value =
            serde_json::from_str(&line).unwrap_or_else(|_| panic!("{}", world.read("../serve.log")));
        let token = std::fs::read_to_string(text(&told["token_file"])).unwrap();
        Self { url: text(&told["url"]).into(), token: token.trim().into(), server }
    }

    /// Returns a client that has the server's own token.
    pub fn rest(&self) -> Rest {
        Rest::new(&self.url, &self.token)
    }

    /// Returns a client that has a new token, made by these arguments of `token create`.
    pub fn user(&self, world: &World, words: &str) -> Rest {
        Rest::new(
            &self.url,
            &world.cli_ok(&Vec::from_iter(["token", "create"].into_iter().chain(words.split(' ')))),
        )
    }

    pub fn terminate(&self) {
        rustix::process::kill_process(Pid::from_child(&self.server), Signal::TERM).unwrap();
    }

    /// Runs a script that has `$URL` and `$FUMEHOOD_TOKEN`, and returns its output. In the script, `ask` is curl with
    /// the headers that MCP needs.
    #[track_caller]
    pub fn sh(&self, world: &World, script: &str) -> String {
        let headers = "-H \"Authorization: Bearer $FUMEHOOD_TOKEN\" -H 'Content-Type: application/json' -H 'Accept: application/json, text/event-stream'";
        world.sh(&format!(
            "export URL={} FUMEHOOD_TOKEN={}; ask() {{ curl -sN {headers} \"$@\"; }}\n{script}",
            self.url, self.token
        ))
    }

    pub fn descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.server.id())).unwrap().count()
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.server.kill().and_then(|()| self.server.wait());
    }
}
