//! Starts the commands that `sudo` asks for, in a sandbox that has all of its image's users. Any of them may ask.

use std::collections::BTreeMap;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use rustix::process::{Pid, Signal};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::task::spawn_local;

use crate::confine::capabilities::RaisedCapabilities;
use crate::guest::identity::Identity;
use crate::guest::process::Processes;
use crate::guest::process_tree::{self, ProcessTree};
use crate::guest::{control_socket, program};
use crate::sys::Program;
use crate::wire;

/// The name of the socket, in the sandbox's own network namespace.
pub const SOCKET: &str = "fumehood-sudo";
const MAX_ORDER: usize = 4 << 20;

/// It follows the descriptors of stdin, stdout and stderr. The answer is the exit code, or why nothing ran.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub user: String,
    pub inherited: BTreeMap<String, String>,
    pub variables: Vec<(String, String)>,
    pub arguments: Vec<String>,
    pub cwd: PathBuf,
}

impl Order {
    pub fn env(&self, identity: &Identity) -> BTreeMap<String, String> {
        self.inherited
            .clone()
            .into_iter()
            .chain(identity.variables.clone())
            .chain(self.variables.clone())
            .collect()
    }
}

pub fn serve(processes: Rc<Processes>) -> io::Result<()> {
    let listener = std::os::unix::net::UnixListener::bind_addr(&SocketAddr::from_abstract_name(SOCKET)?)?;
    listener.set_nonblocking(true)?;
    let listener = UnixListener::from_std(listener)?;
    spawn_local(async move {
        loop {
            let Ok((mut client, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let processes = processes.clone();
            spawn_local(async move {
                let outcome = carry_out(&processes, &mut client).await.map_err(|error| error.to_string());
                wire::send(&mut client, &outcome).await
            });
        }
    });
    Ok(())
}

/// The command joins its caller's process tree, so that a timeout ends both. It is ended if its caller goes.
async fn carry_out(processes: &Processes, client: &mut UnixStream) -> io::Result<u8> {
    let next = async || {
        control_socket::next_connection(client).await?.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))
    };
    let streams = [next().await?, next().await?, next().await?];
    let order: Order = wire::receive(client, MAX_ORDER).await.map_err(io::Error::other)?;
    let caller = client.peer_cred()?.pid().and_then(Pid::from_raw);
    let tree = caller.and_then(ProcessTree::around).unwrap_or_else(|| ProcessTree::of(wire::Pid::MAX));
    let identity = Identity::find(Some(&order.user)).map_err(io::Error::other)?;
    let env = order.env(&identity);
    let path = program::find(&order.arguments, &env, &order.cwd).map_err(io::Error::other)?;
    let described = program::describe(&path, order.arguments, env, &order.cwd, streams, tree)?;
    let child = Program { run_as: identity.run_as, ..described }.start()?;
    process_tree::prefer_for_oom_kill(child);
    tokio::select! {
        biased;
        code = processes.exit_code_of(child) => Ok(code.map_err(io::Error::other)?.try_into().unwrap_or(u8::MAX)),
        _ = client.read_u8() => {
            let _capabilities = RaisedCapabilities::raise();
            rustix::process::kill_process_group(child, Signal::TERM)?;
            Err(io::ErrorKind::BrokenPipe.into())
        }
    }
}
