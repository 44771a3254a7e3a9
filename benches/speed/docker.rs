use std::time::Duration;

use crate::client::fumehood;
use crate::{Client, Comparison, ROUND_PAUSE, run};

/// Long enough for the pool to be refilled.
const REFILL: Duration = Duration::from_millis(1000);

/// Returns the engine that the contract suite uses.
pub fn engine() -> Option<String> {
    std::env::var("FUMEHOOD_TEST_DOCKER").ok().map(|socket| format!("unix://{socket}"))
}

pub fn measure() {
    let (Some(engine), Ok(image)) = (engine(), std::env::var("FUMEHOOD_TEST_IMAGE")) else {
        return println!("not run: it needs FUMEHOOD_TEST_DOCKER and FUMEHOOD_TEST_IMAGE");
    };
    let [mut client, mut warm] = [0, 1]
        .map(|size| Client::start(&format!("runtime = 'docker'\ntemplate = '{image}'\npool.size = {size}")));
    let docker = |arguments: &str| run(&format!("docker --host {engine} {arguments}"));
    docker(&format!("pull {image}"));
    for client in [&client, &warm] {
        assert!(fumehood(client.state.path()).arg("doctor").output().unwrap().status.success());
    }

    let peer = format!("fumehood-bench-{}", std::process::id());
    let start = format!("run --runtime runsc --network none --name {peer}");
    let remove = || docker(&format!("rm --force {peer}"));
    let start_peer = || docker(&format!("{start} {image} true"));
    Comparison::of_creates(10, ROUND_PAUSE, &mut client, start_peer, remove).report(
        "cold create and first exec",
        "docker run",
        1.3,
    );
    Comparison::of_creates(15, REFILL, &mut warm, start_peer, remove).report(
        "warm create and first exec",
        "docker run",
        1.0 / 20.0,
    );
    drop(warm);

    docker(&format!("{start} --detach {image} sleep 600"));
    Comparison::of_execs(200, &mut client, &format!("docker --host {engine} exec {peer} true")).report(
        "a further exec",
        "docker exec",
        1.0 / 3.0,
    );
    docker(&format!("rm --force {peer}"));
    docker(&format!("rmi {image}"));
}
