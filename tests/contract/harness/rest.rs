//! One user's client of the REST API.

use std::io::{BufRead, BufReader, Lines};
use std::time::Duration;

use reqwest::blocking::{Client, RequestBuilder, Response};
use serde_json::{Value, json};

use super::text;

pub struct Rest {
    url: String,
    pub token: String,
    client: Client,
}

impl Rest {
    pub fn new(url: &str, token: &str) -> Self {
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let client =
            Client::builder().no_proxy().tls_certs_only([]).pool_idle_timeout(Duration::from_secs(5));
        Self {
            url: url.into(),
            token: token.into(),
            client: client.timeout(Duration::from_secs(60)).build().unwrap(),
        }
    }

    /// Starts a request. `line` is a method and a path.
    pub fn request(&self, line: &str) -> RequestBuilder {
        let (method, path) = line.split_once(' ').unwrap();
        self.client.request(method.parse().unwrap(), format!("{}{path}", self.url)).bearer_auth(&self.token)
    }

    pub fn send(&self, line: &str, body: Value) -> Response {
        self.request(line).body(if body.is_null() { String::new() } else { body.to_string() }).send().unwrap()
    }

    /// Returns a response's status and body.
    pub fn read(response: Response) -> (u16, Value) {
        (response.status().as_u16(), response.text().map(|text| text.parse().unwrap_or(text.into())).unwrap())
    }

    pub fn answer(&self, line: &str, body: Value) -> (u16, Value) {
        Self::read(self.send(line, body))
    }

    #[track_caller]
    pub fn call(&self, line: &str, body: Value) -> Value {
        let (status, result) = self.answer(line, body);
        assert!(status < 300, "{line}: {status} {result}");
        result
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.call(&format!("GET {path}"), Value::Null)
    }

    /// Sends a request that must be refused with this status, and returns the error.
    #[track_caller]
    pub fn refused(&self, status: u16, line: &str, body: Value) -> Value {
        let answer = self.answer(line, body);
        assert_eq!(answer.0, status, "{line}: {}", answer.1);
        answer.1
    }

    /// Creates a sandbox, and returns its path in the API.
    #[track_caller]
    pub fn create(&self, arguments: Value) -> String {
        format!("/v1/sandboxes/{}", text(&self.call("POST /v1/sandboxes", arguments)["sandbox_id"]))
    }

    /// Runs a command that must succeed, and returns its output.
    #[track_caller]
    pub fn sh(&self, sandbox: &str, command: &str) -> String {
        let result = self.call(&format!("POST {sandbox}/exec"), json!({"command": command}));
        assert_eq!(result["exit_code"], 0, "{result}");
        text(&result["stdout"]).into()
    }

    #[track_caller]
    pub fn events(&self, line: &str, body: Value) -> Events {
        Events::of(self.send(line, body))
    }
}

pub struct Events {
    lines: Lines<BufReader<Response>>,
    pub last_id: String,
}

impl Events {
    #[track_caller]
    pub fn of(response: Response) -> Self {
        assert!(response.status().is_success(), "{:?}", response.text());
        Self { lines: BufReader::new(response).lines(), last_id: String::new() }
    }
}

impl Iterator for Events {
    /// An event's name and data.
    type Item = (String, Value);

    fn next(&mut self) -> Option<Self::Item> {
        let mut event = (String::new(), Value::Null);
        loop {
            match self.lines.next()?.unwrap().split_once(": ") {
                Some(("event", name)) => event.0 = name.into(),
                Some(("data", data)) => event.1 = data.parse().unwrap(),
                Some(("id", id)) => self.last_id = id.into(),
                _ if !event.0.is_empty() => return Some(event),
                _ => {}
            }
        }
    }
}
