use crate::client::fumehood;
use crate::{Client, Race, run};

/// The same one as the contract suite's.
pub fn engine() -> Option<String> {
    std::env::var("FUMEHOOD_TEST_DOCKER").ok().map(|socket| format!("unix://{socket}"))
}

pub fn measure() {
    let (Some(engine), Ok(image)) = (engine(), std::env::var("FUMEHOOD_TEST_IMAGE")) else {
        return println!("not run: it needs FUMEHOOD_TEST_DOCKER and FUMEHOOD_TEST_IMAGE");
    };
    let mut client = Client::start(&format!("runtime = 'docker'\ntemplate = '{image}'"));
    let docker = |arguments: &str| run(&format!("docker --host {engine} {arguments}"));
    docker(&format!("pull {image}"));
    assert!(fumehood(client.state.path()).arg("doctor").output().unwrap().status.success());

    let peer = format!("fumehood-bench-{}", std::process::id());
    let start = format!("run --runtime runsc --network none --name {peer}");
    let remove = || docker(&format!("rm --force {peer}"));
    Race::of_creates(30, &mut client, || docker(&format!("{start} {image} true")), remove).report(
        "create and first exec",
        "docker run",
        1.3,
    );

    docker(&format!("{start} --detach {image} sleep 600"));
    Race::of_execs(200, &mut client, &format!("docker --host {engine} exec {peer} true")).report(
        "a further exec",
        "docker exec",
        1.0 / 3.0,
    );
    docker(&format!("rm --force {peer}"));
    docker(&format!("rmi {image}"));
}
