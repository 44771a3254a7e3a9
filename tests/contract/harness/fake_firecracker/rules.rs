//! What the API of Firecracker 1.16 allows, for the routes that Fumehood may use. Any other is a violation.

use std::path::Path;

use serde_json::Value;

use self::Phase::{Fresh, Paused, Prepared, Running};
use self::Type::{Flag, Number, Object, OneOf, Readable, Text};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Phase {
    Fresh,
    /// The monitor has been given part of a boot configuration, so it can no longer load a snapshot.
    Prepared,
    Running,
    Paused,
}

enum Type {
    Flag,
    Text,
    /// The path of a file that must be there.
    Readable,
    Number(u64, u64),
    OneOf(&'static [&'static str]),
    Object(Fields),
}

/// A name that ends in `*` is required. Deprecated fields are left out.
type Fields = &'static [(&'static str, Type)];

const BEFORE_BOOT: &[Phase] = &[Fresh, Prepared];
const ROUTES: [(&str, &[Phase], Fields); 8] = [
    (
        "PUT /machine-config",
        BEFORE_BOOT,
        &[
            ("vcpu_count*", Number(1, 32)),
            ("mem_size_mib*", Number(1, u64::MAX)),
            ("smt", Flag),
            ("track_dirty_pages", Flag),
            ("huge_pages", OneOf(&["None", "2M"])),
        ],
    ),
    (
        "PUT /boot-source",
        BEFORE_BOOT,
        &[("kernel_image_path*", Readable), ("initrd_path", Readable), ("boot_args", Text)],
    ),
    (
        "PUT /drives/",
        BEFORE_BOOT,
        &[
            ("drive_id*", Text),
            ("is_root_device*", Flag),
            ("is_read_only*", Flag),
            ("path_on_host*", Readable),
            ("cache_type", OneOf(&["Unsafe", "Writeback"])),
            ("io_engine", OneOf(&["Sync", "Async"])),
        ],
    ),
    ("PUT /vsock", BEFORE_BOOT, &[("guest_cid*", Number(3, u32::MAX as u64)), ("uds_path*", Text)]),
    ("PUT /actions", &[Prepared], &[("action_type*", OneOf(&["InstanceStart"]))]),
    ("PATCH /vm", &[Running, Paused], &[("state*", OneOf(&["Paused", "Resumed"]))]),
    (
        "PUT /snapshot/create",
        &[Paused],
        &[("snapshot_path*", Text), ("mem_file_path*", Text), ("snapshot_type", OneOf(&["Full", "Diff"]))],
    ),
    (
        "PUT /snapshot/load",
        &[Fresh],
        &[
            ("snapshot_path*", Readable),
            (
                "mem_backend*",
                Object(&[("backend_type*", OneOf(&["File", "Uffd"])), ("backend_path*", Readable)]),
            ),
            ("track_dirty_pages", Flag),
            ("resume_vm", Flag),
            ("clock_realtime", Flag),
        ],
    ),
];

/// Checks a request, and returns the phase that it leads to. `given` has each earlier body, by its path.
pub fn check(request: &str, body: &Value, phase: Phase, given: &Value) -> Result<Phase, String> {
    let route = request.strip_suffix(body["drive_id"].as_str().unwrap_or_default()).unwrap_or(request);
    let (_, phases, fields) = ROUTES.iter().find(|(known, ..)| *known == route).ok_or("no such route")?;
    check_fields(body, fields)?;
    let objections = [
        (!phases.contains(&phase), "it is out of turn"),
        (
            body["vcpu_count"].as_u64().is_some_and(|count| count > 1 && count % 2 == 1),
            "vCPUs are one, or even",
        ),
        (body["boot_args"].as_str().is_some_and(|line| line.len() >= 2048), "the command line is too long"),
        (route == "PUT /actions" && given.get("/boot-source").is_none(), "there is no kernel"),
    ];
    if let Some((_, objection)) = objections.into_iter().find(|(holds, _)| *holds) {
        return Err(objection.into());
    }
    Ok(match phase {
        _ if route == "PUT /actions" || body["state"] == "Resumed" || body["resume_vm"] == true => Running,
        Fresh | Prepared if route != "PUT /snapshot/load" => Prepared,
        _ => Paused,
    })
}

fn check_fields(body: &Value, fields: Fields) -> Result<(), String> {
    let mut rest = body.as_object().ok_or("it is no object")?.clone();
    for (name, kind) in fields {
        let fits = match (rest.remove(name.trim_end_matches('*')), kind) {
            (None, _) => !name.ends_with('*'),
            (Some(value), Flag) => value.is_boolean(),
            (Some(value), Text) => value.is_string(),
            (Some(value), Readable) => value.as_str().is_some_and(|path| Path::new(path).is_file()),
            (Some(value), Number(least, most)) => {
                value.as_u64().is_some_and(|number| (*least..=*most).contains(&number))
            }
            (Some(value), OneOf(words)) => words.iter().any(|word| value == *word),
            (Some(value), Object(fields)) => check_fields(&value, fields).is_ok(),
        };
        fits.then_some(()).ok_or(format!("{name} is missing or wrong"))?;
    }
    rest.keys().next().map_or(Ok(()), |name| Err(format!("{name} is unknown")))
}
