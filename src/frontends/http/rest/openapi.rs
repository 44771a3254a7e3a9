//! Builds the OpenAPI document from the table of routes and the types that they name.

use std::collections::BTreeSet;

use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use super::route::{ResponseBody, Route};
use crate::api::{Error, TOOLS};

const SCHEMAS: &str = "#/components/schemas/";
const ERRORS: [(u16, &str); 9] = [
    (400, "`invalid_argument`"),
    (401, "The token is missing, wrong or over"),
    (403, "`denied`"),
    (404, "`not_found`. What is another user's gets the same answer"),
    (409, "`conflict`, or `approval_pending`: make the same call again once it is approved"),
    (413, "The body is too large"),
    (429, "`limit_exceeded`. With Retry-After, the request was not looked at and may be sent again"),
    (500, "`internal`"),
    (503, "`unavailable`"),
];

struct Generators {
    inputs: SchemaGenerator,
    outputs: SchemaGenerator,
    requests: Map<String, Value>,
}

pub fn document() -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let [inputs, outputs] =
        [settings.clone().for_deserialize(), settings.for_serialize()].map(SchemaSettings::into_generator);
    let mut generators = Generators { inputs, outputs, requests: Map::new() };
    let mut paths = json!({});
    for route in super::table::table() {
        paths[&route.path][route.method.as_str().to_lowercase()] = generators.operation(&route);
    }
    let error = json!({"application/json": {"schema": generators.outputs.subschema_for::<Error>()}});
    let responses = Map::from_iter(
        ERRORS.map(|(status, about)| (status.to_string(), json!({"description": about, "content": error}))),
    );

    let Generators { mut inputs, mut outputs, mut requests } = generators;
    let mut schemas = inputs.take_definitions(true);
    for (name, mut schema) in outputs.take_definitions(true) {
        drop_nulls(&mut schema);
        schemas.insert(name, schema);
    }
    schemas.append(&mut requests);
    schemas.sort_keys();
    // A checked string or number needs no name.
    let is_named = |schema: &Value| schema.get("properties").or(schema.get("enum")).is_some();
    let (named, plain): (Map<_, _>, Map<_, _>) =
        schemas.into_iter().partition(|(_, schema)| is_named(schema));
    let mut document = json!({
        "openapi": "3.1.0",
        "info": {"title": "Fumehood", "version": env!("CARGO_PKG_VERSION"), "description": "Sandboxes for agents and programs."},
        "security": [{"bearer": []}],
        "paths": paths,
        "components": {"securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}}, "responses": responses, "schemas": named},
    });
    inline_plain_schemas(&mut document, &plain);
    document
}

impl Generators {
    fn operation(&mut self, route: &Route) -> Value {
        let title =
            TOOLS.iter().find(|operation| operation.name == route.name).map(|operation| operation.title);
        let mut arguments = (route.arguments)(&mut self.inputs).to_value();
        let mut operation = json!({"operationId": route.name, "summary": route.summary.or(title), "x-roles": route.audience.roles()});
        if let Some(description) =
            arguments.as_object_mut().and_then(|schema| schema.shift_remove("description"))
        {
            operation["description"] = description;
        }
        let mut parameters = take_parameters(route, &mut arguments);
        parameters.extend(route.header.map(|(name, about)| json!({"name": name, "in": "header", "description": about, "schema": {"type": "string"}})));
        operation["parameters"] = parameters.into();
        if let Some(kind) = route.upload {
            operation["requestBody"] = json!({"content": {kind: {"schema": binary()}}});
        } else if arguments["properties"].as_object().is_some_and(|rest| !rest.is_empty()) {
            let is_required = arguments["required"].as_array().is_some_and(|names| !names.is_empty());
            let tool = route.name.trim_end_matches("_stream");
            let name = String::from_iter(tool.split('_').map(|word| word[..1].to_uppercase() + &word[1..]))
                + "Request";
            let schema = json!({"$ref": format!("{SCHEMAS}{name}")});
            operation["requestBody"] =
                json!({"required": is_required, "content": {"application/json": {"schema": schema}}});
            self.requests.insert(name, arguments);
        }
        operation["responses"][route.status.as_str()] = self.success(&route.response);
        for (status, _) in ERRORS {
            operation["responses"][status.to_string()] =
                json!({"$ref": format!("#/components/responses/{status}")});
        }
        operation
    }

    fn success(&mut self, response: &ResponseBody) -> Value {
        match response {
            ResponseBody::Json(describe) => {
                json!({"description": "The result", "content": {"application/json": {"schema": describe(&mut self.outputs)}}})
            }
            ResponseBody::Bytes(kind) => {
                json!({"description": "The content", "content": {*kind: {"schema": binary()}}})
            }
            ResponseBody::Events(events) => {
                let events = events
                    .iter()
                    .map(|(name, describe)| (name.to_string(), describe(&mut self.outputs).to_value()));
                json!({
                    "description": "Server-sent events, whose data is JSON. The first is `started` or `ready`, and an `error` is the last",
                    "content": {"text/event-stream": {"x-events": Map::from_iter(events)}},
                })
            }
        }
    }
}

fn binary() -> Value {
    json!({"type": "string", "format": "binary"})
}

/// Removes and returns the path and query parameters, and leaves the arguments that go in the body.
fn take_parameters(route: &Route, arguments: &mut Value) -> Vec<Value> {
    let mut required = BTreeSet::<String>::from_iter(
        arguments["required"].as_array().into_iter().flatten().filter_map(|name| Some(name.as_str()?.into())),
    );
    let mut parameters = Vec::new();
    let mut rest = Map::new();
    for (name, mut schema) in arguments["properties"].as_object().cloned().unwrap_or_default() {
        let is_in_path = route.path.contains(&format!("{{{name}}}"));
        if is_in_path || route.method != http::Method::POST {
            without_null(&mut schema);
            let place = if is_in_path { "path" } else { "query" };
            parameters.push(
                json!({"name": name, "in": place, "required": required.remove(&name), "schema": schema}),
            );
        } else {
            rest.insert(name, schema);
        }
    }
    arguments["properties"] = rest.into();
    arguments["required"] = json!(required);
    parameters
}

/// Removes `null` from the types of optional fields, since in a result such a field is absent and never null.
fn drop_nulls(schema: &mut Value) {
    let required = schema.get("required").and_then(Value::as_array).cloned().unwrap_or_default();
    let properties = schema.get_mut("properties").and_then(Value::as_object_mut).into_iter().flatten();
    for (_, field) in properties.filter(|(name, _)| !required.contains(&name.as_str().into())) {
        without_null(field);
    }
}

fn without_null(schema: &mut Value) {
    let Some(schema) = schema.as_object_mut() else { return };
    if let Some(Value::Object(inner)) = schema.shift_remove("anyOf").map(|mut choices| choices[0].take()) {
        schema.extend(inner);
    } else if let Some(kinds) = schema.get_mut("type").filter(|kinds| kinds.is_array()) {
        *kinds = kinds[0].take();
    }
}

/// Puts the plain schemas in place of their references, and drops the formats and line breaks that come from Rust.
fn inline_plain_schemas(value: &mut Value, plain: &Map<String, Value>) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| inline_plain_schemas(item, plain)),
        Value::Object(members) => {
            let name = members.get("$ref").and_then(|target| target.as_str()?.strip_prefix(SCHEMAS));
            if let Some(Value::Object(schema)) = name.and_then(|name| plain.get(name)) {
                members.shift_remove("$ref");
                members.extend(schema.clone().into_iter().filter(|(keyword, _)| keyword != "description"));
            }
            members.retain(|keyword, value| keyword != "format" || value == "binary");
            if let Some(Value::String(description)) = members.get_mut("description") {
                *description = description.replace('\n', " ");
            }
            members.values_mut().for_each(|member| inline_plain_schemas(member, plain));
        }
        _ => {}
    }
}
