//! Output, files and changes, streamed over REST.

use std::io::{Read, Write};

use serde_json::{Value, json};

use crate::harness::{Events, Rest, Served, World, eventually, text};
use crate::{assert_mentions, cases};

/// All of stdout, and the result.
fn gather(events: impl Iterator<Item = (String, Value)>) -> (String, Value) {
    let events = Vec::from_iter(events);
    let stdout = events.iter().filter(|(name, _)| name == "stdout").map(|(_, chunk)| text(&chunk["text"]));
    (stdout.collect(), events.last().unwrap().1.clone())
}

fn output_comes_as_it_is_written_and_is_taken_up_after_a_break(world: &World) {
    let served = Served::start(world, &[]);
    let (rest, command) = (
        served.rest(),
        r"printf 'one \342\202'; printf '\377' >&2; read -r word; printf '\254 %s' $word; exit 3",
    );
    let sandbox = rest.create(json!({}));
    let mut events =
        rest.events(&format!("POST {sandbox}/exec/stream"), json!({"command": command, "background": true}));
    let mut first = Vec::from_iter(events.by_ref().take(3).map(|(name, data)| json!([name, data])));
    first.sort_by_key(Value::to_string);
    let expected = json!([
        ["started", {"process_id": "p1"}],
        ["stderr", {"text": "\u{fffd}", "base64": "/w==", "offset": 1}],
        ["stdout", {"text": "one ", "offset": 4}],
    ]);
    assert_eq!(json!(first), expected);
    let (last_id, follow) = (events.last_id.clone(), format!("GET {sandbox}/processes/p1/output"));
    drop(events);

    let again = Events::of(rest.request(&follow).header("Last-Event-ID", last_id).send().unwrap());
    rest.call(
        &format!("POST {sandbox}/process"),
        json!({"action": "write", "process_id": "p1", "input": "two\n"}),
    );
    let (stdout, result) = gather(again);
    assert_eq!((&*stdout, &result["exit_code"]), ("€ two", &json!(3)));
    assert_eq!(gather(rest.events(&follow, Value::Null)).0, "one € two");

    let slow = json!({"command": "echo begun; sleep 601", "timeout_seconds": 1});
    let (stdout, result) = gather(rest.events(&format!("POST {sandbox}/exec/stream"), slow));
    assert_eq!((&*stdout, &result["timed_out"]), ("begun\n", &json!(true)));
    rest.refused(404, &format!("GET {sandbox}/processes/p9/output"), Value::Null);
}

fn a_follower_misses_nothing_and_a_latecomer_is_told_what_is_gone(world: &World) {
    let served = Served::start(world, &[]);
    // Of its output, one MB is kept.
    let (rest, expected) =
        (served.rest(), String::from_iter((1..=700_000).map(|number| format!("{number}\n"))));
    let sandbox = rest.create(json!({"disk_mb": 4}));
    let (stdout, _) =
        gather(rest.events(&format!("POST {sandbox}/exec/stream"), json!({"command": "seq 700000"})));
    assert!(stdout == expected, "{} of {} bytes", stdout.len(), expected.len());

    let late = Vec::from_iter(rest.events(&format!("GET {sandbox}/processes/p1/output"), Value::Null));
    let skipped: u64 = late.iter().filter_map(|(_, chunk)| chunk["skipped"].as_u64()).sum();
    let (stdout, _) = gather(late.into_iter());
    assert!(skipped > 0 && stdout.starts_with("1\n2\n") && stdout.ends_with("700000\n"));
    assert_eq!(stdout.len() as u64 + skipped, expected.len() as u64);
}

fn a_file_goes_in_whole_or_not_at_all_and_comes_back(world: &World) {
    let served = Served::start(world, &[]);
    let (rest, content) = (served.rest(), Vec::from_iter((0..251).cycle().take(3 << 20)));
    let sandbox = rest.create(json!({"disk_mb": 8}));
    let put = |path: &str, body: reqwest::blocking::Body| {
        Rest::read(rest.request(&format!("PUT {sandbox}/file?path={path}")).body(body).send().unwrap())
    };
    let get = |query: &str| rest.send(&format!("GET {sandbox}/file?{query}"), Value::Null).bytes().unwrap();
    rest.sh(&sandbox, "mkdir d; echo old >d/real; chmod 750 d/real; ln -s d/real link");
    assert_eq!(
        put("link", content.clone().into()),
        (200, json!({"path": "/workspace/link", "size": 3 << 20}))
    );
    assert_eq!(put("~/new/%3Cb%3E%20x", "".into()).0, 200);
    assert_eq!(
        rest.sh(&sandbox, "stat -c '%a %s' d/real; readlink link; ls ~/new"),
        "750 3145728\nd/real\n<b> x\n"
    );
    assert!(get("path=link") == content && get("path=d/real&offset=3000000") == content[3_000_000..]);

    assert!(get("path=/proc/meminfo").starts_with(b"MemTotal"));

    let mut cut = std::net::TcpStream::connect(served.url.trim_start_matches("http://")).unwrap();
    let head = format!("Host: localhost\r\nAuthorization: Bearer {}\r\nContent-Length: 100", rest.token);
    write!(cut, "PUT {sandbox}/file?path=link HTTP/1.1\r\n{head}\r\n\r\nhalf").unwrap();
    eventually("it has begun", || rest.sh(&sandbox, "ls -A d") != "real\n");
    drop(cut);
    eventually("nothing of it is left", || rest.sh(&sandbox, "ls -A d") == "real\n");
    for too_much in
        [vec![1; (8 << 20) + 1].into(), reqwest::blocking::Body::new(std::io::repeat(1).take(9 << 20))]
    {
        let (status, error) = put("link", too_much);
        assert_eq!((status, &error["code"]), (413, &json!("limit_exceeded")), "{error}");
    }
    assert!(get("path=link") == content);
    assert_eq!([put("d", "x".into()).0, put("/proc/1/mem", "x".into()).0 / 100 * 100], [400, 400]);
    rest.refused(404, &format!("GET {sandbox}/file?path=absent"), Value::Null);
    rest.refused(400, &format!("GET {sandbox}/file?path=d"), Value::Null);
}

fn a_folder_goes_both_ways_as_an_archive(world: &World) {
    let served = Served::start(world, &[]);
    let rest = served.rest();
    let sandbox = rest.create(json!({}));
    world.sh("mkdir -p a/empty; echo hi >a/run; chmod 755 a/run; ln -s run a/link; tar -C a -czf in.tgz .");
    let put = |query: &str, body: Vec<u8>| {
        Rest::read(rest.request(&format!("PUT {sandbox}/archive{query}")).body(body).send().unwrap())
    };
    for query in ["", "?path=~/it's%20$(here)"] {
        assert_eq!(put(query, std::fs::read(world.project.join("in.tgz")).unwrap()).0, 200);
    }
    assert_eq!(rest.sh(&sandbox, "cat link ~/'it'\\''s $(here)'/run; test -O run"), "hi\nhi\n");
    world.write("out.tar", rest.send(&format!("GET {sandbox}/archive"), Value::Null).bytes().unwrap());
    world.sh("mkdir b; tar -C b -xf out.tar; diff -r --no-dereference a b; test -x b/run");
    assert_mentions!(put("", vec![b'x'; 2000]).1, "invalid_argument", "tar");
    rest.refused(404, &format!("GET {sandbox}/archive?path=absent"), Value::Null);
}

fn a_watch_tells_of_each_change_beneath_its_folder(world: &World) {
    let served = Served::start(world, &[]);
    let rest = served.rest();
    let sandbox = rest.create(json!({}));
    rest.sh(&sandbox, "mkdir -p top/old top/skipped");
    let mut events = rest.events(&format!("GET {sandbox}/watch?path=top&skip=skipped"), Value::Null);
    assert_eq!(events.next().unwrap().0, "ready");
    for (command, last) in [
        ("touch top/skipped/a; mkdir -p top/new/deep; echo >top/new/deep/a", "created new/deep/a"),
        ("mv top/new top/moved", "created moved/deep/a"),
        ("echo >>top/moved/deep/a", "modified moved/deep/a"),
        ("rmdir top/old", "removed old"),
        ("rm -r top", "removed "),
    ] {
        rest.sh(&sandbox, command);
        let mut told =
            events.by_ref().map(|(_, change)| format!("{} {}", text(&change["kind"]), text(&change["path"])));
        assert_eq!(told.find(|change| change == last || change.contains("skipped/")).unwrap(), last);
    }
    assert_eq!(Vec::from_iter(events.map(|(name, _)| name)), ["end"]);
    rest.refused(404, &format!("GET {sandbox}/watch?path=top"), Value::Null);
}

fn too_many_streams_are_no_oversized_upload(world: &World) {
    let served = Served::start(world, &[]);
    let rest = served.rest();
    let sandbox = rest.create(json!({}));
    let _open = [(); 64].map(|()| rest.events(&format!("GET {sandbox}/watch"), Value::Null));
    assert_mentions!(rest.refused(429, &format!("PUT {sandbox}/file?path=a"), Value::Null), "64 streams");
}

cases! {
    too_many_streams_are_no_oversized_upload,
    output_comes_as_it_is_written_and_is_taken_up_after_a_break,
    a_follower_misses_nothing_and_a_latecomer_is_told_what_is_gone,
    a_file_goes_in_whole_or_not_at_all_and_comes_back,
    a_folder_goes_both_ways_as_an_archive,
    a_watch_tells_of_each_change_beneath_its_folder,
}
