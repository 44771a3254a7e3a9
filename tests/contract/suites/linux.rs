//! It is ordinary Linux inside.

use serde_json::json;

use crate::cases;
use crate::harness::{World, eventually};

fn the_usual_places_work(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    assert_eq!(sandbox.sh("test $(whoami) = $(id -un) && ls -A /workspace"), "");
    sandbox.sh("echo >/dev/null && touch ~/a /var/tmp/b /dev/shm/c $(mktemp) $(mktemp -d)/d");
    assert_eq!(
        sandbox.sh("cat <(echo a) >/dev/stdout; head -c 3 /dev/urandom | wc -c; umask"),
        "a\n3\n0022\n"
    );
    assert_eq!(
        sandbox
            .sh("mkdir -p a/b && mv a c && printf '#!/bin/sh\necho ran' >c/b/x && chmod +x c/b/x && c/b/x"),
        "ran\n"
    );
}

fn processes_terminals_and_sockets_work(world: &World) {
    let script = "
import multiprocessing as mp, os, socket
def square(n): return n * n
if __name__ == '__main__':
    with mp.Lock(), mp.Manager() as manager, mp.get_context('forkserver').Pool(2) as pool:
        print(list(manager.list(pool.map(square, [2, 3]))))
    master, slave = os.openpty()
    os.write(master, b'pty\\n')
    a, b = socket.socketpair()
    a.send(os.read(slave, 3))
    print(b.recv(3).decode(), socket.gethostbyname(socket.gethostname()).startswith('127.'))
";
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    sandbox.call("write_file", json!({"path": "t.py", "content": script}));
    assert_eq!(sandbox.sh("python3 t.py"), "[4, 9]\npty True\n");
}

fn a_later_command_reaches_an_earlier_ones_server(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    sandbox.call(
        "exec",
        json!({"command": "echo served >page; python3 -m http.server -b 127.0.0.1 80", "background": true}),
    );
    eventually("the server answers", || sandbox.exec("curl -s localhost/page")["stdout"] == "served\n");
}

cases! {
    the_usual_places_work,
    processes_terminals_and_sockets_work [Python],
    a_later_command_reaches_an_earlier_ones_server [Python, Curl],
}
