//! Each SDK, from its built package: its README's examples as they are written, and a program that uses the rest.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use crate::harness::{Served, World, binary, eventually, setting};
use crate::{assert_mentions, cases};

struct Sdk {
    readme: &'static str,
    program: &'static str,
    /// As a fence names it, and as a file's ending.
    language: (&'static str, &'static str),
    /// A script that runs `main.*`.
    script: &'static str,
}

fn python(world: &World) {
    check(
        world,
        &Sdk {
            readme: include_str!("../../../sdks/python/README.md"),
            program: include_str!("../../clients/sdk.py"),
            language: ("python", "py"),
            script: "$SDKS/python/bin/python -W error main.py",
        },
    );
}

fn typescript(world: &World) {
    check(world, &Sdk {
        readme: include_str!("../../../sdks/typescript/README.md"),
        program: include_str!("../../clients/sdk.ts"),
        language: ("ts", "mts"),
        script: "ln -sfn $SDKS/node/node_modules .
            test main.mjs -nt main.mts || node $MODULES/.bin/tsc --strict --skipLibCheck --target es2022 --module nodenext main.mts
            node main.mjs",
    });
}

fn go(world: &World) {
    check(
        world,
        &Sdk {
            readme: include_str!("../../../sdks/go/README.md"),
            program: include_str!("../../clients/sdk.go"),
            language: ("go", "go"),
            script: "export GOPROXY=file://$SDKS/go GOSUMDB=off GOFLAGS=-mod=mod CGO_ENABLED=0
            test -e go.mod || go mod init example.com/try; go vet .; go run .",
        },
    );
}

fn check(world: &World, Sdk { readme, program, language: (fence, ending), script }: &Sdk) {
    let (sdks, programs) = (setting("SDKS").unwrap(), binary().with_file_name(""));
    let run = |variables: &str| {
        world.sh(&format!(
            "{}export SDKS={} PATH={}:$PATH {variables}; {script}",
            world.with_node(),
            sdks.display(),
            programs.display()
        ))
    };
    let examples = readme
        .split(&format!("```{fence}\n"))
        .skip(1)
        .map(|rest| rest.split("```").next().unwrap().to_owned())
        .collect::<Vec<_>>();
    for (example, expected) in examples.iter().zip(["hello from sandbox\n", "\n6\n"]) {
        world.write(format!("main.{ending}"), example);
        assert_mentions!(run(""), expected);
    }
    assert!(
        world.events("call").iter().all(|record| record["door"] == "sdk")
            && (1..=2).contains(&examples.len())
    );

    world.write(format!("main.{ending}"), program);
    world.write("folder/inner/a.txt", "uploaded");
    let served = Served::start(world, &[]);
    let (url, token) = (unreliable(&served.url), served.user(world, "ada").token);
    assert_eq!(run(&format!("FUMEHOOD_URL={url} FUMEHOOD_TOKEN={token}")), "ok\n");
    assert!(world.read("../serve.log").contains("/output"));
    assert_eq!(world.events("started").len(), world.events("ended").len());
}

/// A URL that leads to the server. Its connection breaks just after it has passed the word SNAP on.
fn unreliable(url: &str) -> String {
    let (listener, server) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), url.trim_start_matches("http://").to_owned());
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut near in listener.incoming().flatten() {
            let mut far = TcpStream::connect(&server).unwrap();
            let (mut from, mut to) = (near.try_clone().unwrap(), far.try_clone().unwrap());
            std::thread::spawn(move || (std::io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both)));
            std::thread::spawn(move || {
                let mut buffer = [0; 1 << 16];
                while let Ok(read @ 1..) = far.read(&mut buffer)
                    && near.write_all(&buffer[..read]).is_ok()
                    && !buffer[..read].windows(4).any(|word| word == b"SNAP")
                {}
                near.shutdown(Shutdown::Both)
            });
        }
    });
    url
}

fn a_killed_programs_sandbox_ends_with_it(world: &World) {
    let mut python = world.command(setting("SDKS").unwrap().join("python/bin/python"));
    python.args([
        "-c",
        "import fumehood, os; client = fumehood.Client(); client.create(); os.kill(os.getpid(), 9)",
    ]);
    assert_eq!(python.env("FUMEHOOD_BINARY", binary()).status().unwrap().code(), None);
    eventually("it has ended", || world.events("ended").len() == 1);
    let output = python.env("FUMEHOOD_BINARY", "absent").output().unwrap();
    assert_mentions!(
        String::from_utf8_lossy(&output.stderr),
        "unavailable: cannot start absent",
        "Install Fumehood"
    );
}

cases! {
    python [Sdks, NodeClients, Python],
    typescript [Sdks, NodeClients, Python],
    go [Sdks, NodeClients, Python, Go],
    a_killed_programs_sandbox_ends_with_it [Sdks],
}
