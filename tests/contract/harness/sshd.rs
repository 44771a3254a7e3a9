//! Runs OpenSSH's real server on loopback, with keys and settings that only one test knows.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use tokio::runtime::Runtime;

use super::World;

/// Serves the repositories in `~/server` through `git-shell`, to the key `~/ssh/key`. The client's settings, in
/// `~/ssh/config`, name it `git.example.test` and `work`.
pub struct Sshd {
    pub port: u16,
    /// The name of the account that runs the test.
    pub user: String,
    folder: PathBuf,
    servers: Arc<Mutex<Vec<Child>>>,
    _runtime: Runtime,
}

impl Sshd {
    pub fn start(world: &World) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let folder = world.home.join("ssh");
        let at = folder.display();
        let server = [
            format!("HostKey {at}/host\nAuthorizedKeysFile {at}/key.pub\nForceCommand sh {at}/serve"),
            format!("SetEnv HOME={at}\nStrictModes no\nPermitUserRC no\nPasswordAuthentication no"),
            "KbdInteractiveAuthentication no\nAcceptEnv GIT_PROTOCOL\n".into(),
        ];
        world.write("../ssh/sshd_config", server.join("\n"));
        let serve = r#"echo "$SSH_ORIGINAL_COMMAND $GIT_PROTOCOL${SSH_AUTH_SOCK:+ with an agent}" >>~/commands
            cd ~/../server && exec git-shell -c "$SSH_ORIGINAL_COMMAND""#;
        world.write("../ssh/serve", serve);
        // A lax user's settings must not weaken Fumehood's.
        let client = format!(
            "Host work git.example.test\nHostName 127.0.0.1\nPort {port}\nIdentityFile {at}/key\n\
            UserKnownHostsFile {at}/known_hosts\nGlobalKnownHostsFile /dev/null\n\
            StrictHostKeyChecking no\nForwardAgent yes\n"
        );
        world.write("../ssh/config", client);
        // The client finds its usual settings by the account, and not by `HOME`, so it must be told of the test's.
        world.sh(&format!(
            r#"mkdir ~/server; cd ~/ssh; : >commands
            for key in host key; do ssh-keygen -q -t ed25519 -N '' -f $key; done
            echo "[127.0.0.1]:{port} $(cat host.pub)" >known_hosts
            git config --global core.sshCommand 'ssh -F ~/ssh/config'"#
        ));

        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let servers = Arc::<Mutex<Vec<Child>>>::default();
        let (started, settings) = (servers.clone(), folder.clone());
        listener.set_nonblocking(true).unwrap();
        runtime.spawn(async move {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            while let Ok((stream, _)) = listener.accept().await {
                let stream = stream.into_std().unwrap();
                stream.set_nonblocking(false).unwrap();
                started.lock().unwrap().push(serve_one(&settings, stream.into()));
            }
        });
        Self { port, user: world.sh("id -un").trim().into(), folder, servers, _runtime: runtime }
    }

    /// Returns the commands that clients have had run since the last call, each with its `GIT_PROTOCOL`.
    pub fn take_commands(&self) -> Vec<String> {
        let log = self.folder.join("commands");
        let commands = std::fs::read_to_string(&log).unwrap();
        std::fs::write(log, "").unwrap();
        commands.lines().map(|line| line.trim_end().into()).collect()
    }

    pub fn connections(&self) -> usize {
        self.servers.lock().unwrap().len()
    }
}

/// Starts a server for one connection. Root's server needs `/run/sshd`, and gets it in a mount namespace of its own.
fn serve_one(folder: &Path, socket: OwnedFd) -> Child {
    const SSHD: &str = "/usr/sbin/sshd";
    let is_root = rustix::process::geteuid().is_root();
    let mut server = Command::new(if is_root { "unshare" } else { SSHD });
    if is_root {
        let script = r#"mount -n -t tmpfs tmpfs /run && mkdir -m 755 /run/sshd && exec "$0" "$@""#;
        server.args(["--mount", "--propagation=private", "sh", "-c", script, SSHD]);
    }
    server.arg("-i").arg("-f").arg(folder.join("sshd_config")).arg("-E").arg(folder.join("log"));
    server.stdin(socket.try_clone().unwrap()).stdout(socket).stderr(Stdio::null()).spawn().unwrap()
}

impl Drop for Sshd {
    fn drop(&mut self) {
        for server in self.servers.lock().unwrap().iter_mut() {
            let _ = server.kill();
            let _ = server.wait();
        }
    }
}
