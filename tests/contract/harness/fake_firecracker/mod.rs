//! A fake `firecracker` program, for machines without KVM. It is this test program, started under that name.
//!
//! The fake checks each request against Firecracker's API. It then boots the real guest in QEMU, or runs a fake guest.

mod qemu;
mod rules;
mod scripted;

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};

pub use self::qemu::is_installed as can_boot;
use self::rules::Phase;
use super::text;

const PAGE: u64 = 4096;

/// A folder with the program, its script and its log.
pub struct FakeFirecracker(pub PathBuf);

impl FakeFirecracker {
    /// Sets the fake's behaviour. `guest` is `qemu` (with `vsock`), `scripted`, `silent` or `panicking`. `version` is
    /// the version that the fake reports. Any other key is a request, such as `PUT /vsock`, and its value is the fault
    /// to inject there: `refuse`, `delay`, `stall`, `garble` or `die`.
    pub fn set_script(&self, script: Value) {
        fs::create_dir_all(&self.0).unwrap();
        let _ = std::os::unix::fs::symlink(std::env::current_exe().unwrap(), self.program());
        fs::write(self.0.join("script"), script.to_string()).unwrap();
    }

    pub fn program(&self) -> PathBuf {
        self.0.join("firecracker")
    }

    /// Returns what the fake was asked and what it saw since the last call.
    pub fn take_log(&self) -> Vec<String> {
        let log = fs::read_to_string(self.0.join("log")).unwrap_or_default();
        let _ = fs::remove_file(self.0.join("log"));
        log.lines().map(str::to_owned).collect()
    }

    /// Returns the requests that Firecracker's API does not allow.
    pub fn violations(&self) -> String {
        fs::read_to_string(self.0.join("violations")).unwrap_or_default()
    }

    fn script(&self) -> Value {
        serde_json::from_slice(&fs::read(self.0.join("script")).unwrap()).unwrap()
    }

    fn note(&self, file: &str, line: &str) {
        let mut file = File::options().append(true).create(true).open(self.0.join(file)).unwrap();
        file.write_all(format!("{line}\n").as_bytes()).unwrap();
    }
}

/// Returns at once, unless this program was started as the fake.
pub fn run_if_invoked_as_fake() {
    let arguments = Vec::from_iter(std::env::args());
    let Some(folder) = arguments[0].strip_suffix("/firecracker") else { return };
    let mut monitor =
        Monitor { own: FakeFirecracker(folder.into()), phase: Phase::Fresh, given: json!({}), saves: 0 };
    if let Some([_, socket]) = arguments.windows(2).find(|pair| pair[0] == "--api-sock") {
        UnixListener::bind(socket).unwrap().incoming().for_each(|client| monitor.serve(client.unwrap()));
    }
    println!("Firecracker v{}", monitor.own.script()["version"].as_str().unwrap_or("1.16.1"));
    std::process::exit(0);
}

struct Monitor {
    own: FakeFirecracker,
    phase: Phase,
    /// The body of each request so far, by its path.
    given: Value,
    saves: u64,
}

impl Monitor {
    fn serve(&mut self, mut client: UnixStream) {
        let Some((request, body)) = read_request(&client) else { return };
        self.own.note("log", &request);
        let outcome = match self.own.script()[&request].as_str() {
            Some("refuse") => Err("scripted \u{1b}[31mrefusal".into()),
            Some("garble") => return drop(client.write_all(&[0xff; 100_000])),
            Some("stall") => return std::mem::forget(client),
            Some("die") => panic!("scripted death"),
            fault => {
                std::thread::sleep(Duration::from_millis(if fault.is_some() { 700 } else { 0 }));
                let next = rules::check(&request, &body, self.phase, &self.given);
                let next = next
                    .inspect_err(|cause| self.own.note("violations", &format!("{request} {body}: {cause}")));
                next.and_then(|next| self.carry_out(&request, body).map(|()| self.phase = next))
            }
        };
        let _ = match outcome.map_err(|cause| json!({"fault_message": cause}).to_string()) {
            Ok(()) => write!(client, "HTTP/1.1 204 \r\n\r\n"),
            Err(fault) => write!(client, "HTTP/1.1 400 \r\nContent-Length: {}\r\n\r\n{fault}", fault.len()),
        };
    }

    fn carry_out(&mut self, request: &str, body: Value) -> Result<(), String> {
        let guest = self.own.script()["guest"].as_str().unwrap_or("scripted").to_owned();
        match (request, &*guest) {
            ("PUT /actions", "qemu") => qemu::boot(&self.given, text(&self.own.script()["vsock"])),
            ("PUT /snapshot/create", "qemu") => return Err("QEMU cannot save its vsock device".into()),
            ("PUT /actions", "silent") => println!("{}\n\u{1b}[2Jwaiting for a disk", "noise\n".repeat(9000)),
            ("PUT /actions", "panicking") => panic!("Kernel panic - not syncing"),
            ("PUT /actions", _) => self.run_guest(text(&self.given["/vsock"]["uds_path"])),
            ("PUT /snapshot/create", _) => self.save(&body),
            ("PUT /snapshot/load", _) => self.load(&body)?,
            _ => self.given[request.split_once(' ').unwrap().1] = body,
        }
        Ok(())
    }

    fn run_guest(&self, socket: &str) {
        scripted::run_guest(UnixListener::bind(socket).unwrap(), FakeFirecracker(self.own.0.clone()));
    }

    /// Each save finds one more page written, which holds a `#`.
    fn save(&mut self, body: &Value) {
        let memory = File::options().write(true).open(text(&body["mem_file_path"])).unwrap();
        memory.set_len(64 * PAGE).unwrap();
        let first = if body["snapshot_type"] == "Diff" { self.saves } else { 0 };
        self.saves += 1;
        (first..self.saves).for_each(|page| memory.write_all_at(b"#", page * PAGE).unwrap());
        fs::write(text(&body["snapshot_path"]), json!([self.given, self.saves]).to_string()).unwrap();
    }

    fn load(&mut self, body: &Value) -> Result<(), String> {
        let state = fs::read(text(&body["snapshot_path"])).unwrap();
        (self.given, self.saves) = serde_json::from_slice(&state).map_err(|_| "the state is corrupt")?;
        let memory = fs::read(text(&body["mem_backend"]["backend_path"])).unwrap();
        let pages = memory.iter().filter(|&&byte| byte == b'#').count();
        assert_eq!(pages as u64, self.saves, "the memory has lost a page");
        assert!(
            ["/drives/root", "/drives/disk"]
                .iter()
                .all(|drive| Path::new(text(&self.given[drive]["path_on_host"])).is_file())
        );
        self.run_guest(text(&self.given["/vsock"]["uds_path"]));
        Ok(())
    }
}

/// Reads a request, and returns it as `METHOD /path` with its body.
fn read_request(client: &UnixStream) -> Option<(String, Value)> {
    let mut reader = BufReader::new(client);
    let head =
        Vec::from_iter(reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()));
    let length =
        head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok())?;
    Some((head[0].strip_suffix(" HTTP/1.1")?.into(), serde_json::from_reader(reader.take(length)).ok()?))
}
