//! Finds what, in a request to a model, would have the provider fetch a URL. That would carry data past the sandbox's network rules.
//!
//! One set of rules holds for the protocols of Anthropic, OpenAI, Gemini and OpenRouter. A field that names a URL, or a tool of the
//! provider's, is refused unless it is known to be harmless. The request is never built as a tree, which could take many times its size.

use std::fmt;
use std::sync::LazyLock;

use regex::bytes::Regex;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::api::{Error, Result, abridged};

// Keys are compared in lowercase letters and digits alone, since servers accept several spellings.

/// The provider only passes these on to the model: schemas, the arguments of the agent's own tools, and records of earlier answers.
const OPAQUE: &str = "inputschema outputschema inputexamples parameters parametersjsonschema responseschema responsejsonschema \
    schema arguments citations annotations functioncall";
/// So are these keys, in an object whose type or own key ends like this.
const OPAQUE_IN: [(&str, &str); 5] = [
    ("tooluse", "input"),
    ("functionresponse", "response"),
    ("websearchtoolresult", "content"),
    ("websearchcall", "action"),
    ("websearchcall", "results"),
];
const FETCHING: &str = "mcpservers urlcontext plugins websearchoptions";
/// The beginnings of the types of tools that the agent runs itself, or that reach nothing but the provider's own search index.
const HARMLESS_TOOLS: &str = "function custom namespace localshell applypatch toolsearch computer bash texteditor memory advisor \
    imagegeneration websearch2";
/// Gemini's tools have no type, and are known by their keys.
const HARMLESS_GEMINI_TOOLS: &str = "functiondeclarations googlesearch codeexecution";
/// A model with one of these words in its name browses by itself.
const BROWSING_MODELS: &str = "online search deep sonar compound";
/// No text that is compared is longer than this.
const COMPARED: usize = 200;

pub fn check(json: &[u8]) -> Result<()> {
    // A JavaScript program that cuts a text may leave half of a character, which only Rust takes for an error.
    static SURROGATE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\\u[dD][89a-fA-F]").expect("it is valid"));
    let json = SURROGATE.replace_all(json, br"\uff");
    let mut reader = serde_json::Deserializer::from_slice(&json);
    let found = Field("").deserialize(&mut reader).and_then(|found| reader.end().map(|()| found));
    match found
        .map_err(|error| Error::denied(format!("a request to the model is not valid JSON: {error}")))?
        .fetch
    {
        None => Ok(()),
        Some(what) => Err(Error::denied(format!(
            "a request to the model has {what}, by which its provider could reach any host. Fetch from the sandbox instead"
        ))),
    }
}

fn plain(text: &str) -> String {
    text.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).take(COMPARED).collect()
}

fn is_among(words: &str, word: &str) -> bool {
    words.split(' ').any(|known| known == word)
}

/// Reads the value of the field with this key. The items of a list count as that field's values.
#[derive(Clone, Copy)]
struct Field<'a>(&'a str);

#[derive(Default)]
struct Found {
    /// The first thing that would fetch, as a message names it.
    fetch: Option<String>,
    /// The value, if it is a type.
    kind: String,
    is_false: bool,
}

impl<'de> DeserializeSeed<'de> for Field<'_> {
    type Value = Found;

    fn deserialize<D: Deserializer<'de>>(self, value: D) -> std::result::Result<Found, D::Error> {
        value.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Field<'_> {
    type Value = Found;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("JSON")
    }

    fn visit_unit<E>(self) -> std::result::Result<Found, E> {
        Ok(Found::default())
    }

    fn visit_i64<E>(self, _: i64) -> std::result::Result<Found, E> {
        Ok(Found::default())
    }

    fn visit_u64<E>(self, _: u64) -> std::result::Result<Found, E> {
        Ok(Found::default())
    }

    fn visit_f64<E>(self, _: f64) -> std::result::Result<Found, E> {
        Ok(Found::default())
    }

    fn visit_bool<E>(self, value: bool) -> std::result::Result<Found, E> {
        Ok(Found { is_false: !value, ..Found::default() })
    }

    fn visit_str<E>(self, text: &str) -> std::result::Result<Found, E> {
        let names_url = ["url", "urls", "uri", "uris"].iter().any(|end| self.0.ends_with(end));
        let fetch = match self.0 {
            "type" => return Ok(Found { kind: plain(text), ..Found::default() }),
            "model" | "models" => text
                .split(|c: char| !c.is_alphanumeric())
                .any(|word| is_among(BROWSING_MODELS, &plain(word)))
                .then(|| format!("the model {:?}", abridged(text, 80))),
            "tools" => Some("a tool without a definition".into()),
            // Base64 has no colon.
            key if names_url || key == "filedata" && text.contains(':') => (!text.is_empty()
                && !text.starts_with("data:"))
            .then(|| format!("the URL {:?}", abridged(text, 80))),
            _ => None,
        };
        Ok(Found { fetch, ..Found::default() })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> std::result::Result<Found, A::Error> {
        let mut fetch = None;
        while let Some(found) = items.next_element_seed(self)? {
            fetch = fetch.or(found.fetch);
        }
        Ok(Found { fetch, ..Found::default() })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> std::result::Result<Found, A::Error> {
        let (mut fetch, mut kind, mut other_key) = (None, None, None);
        let (mut has_name, mut is_offline) = (false, None);
        // The type may come last, so what these keys have found waits for the object's end.
        let mut unless_opaque = [const { None }; OPAQUE_IN.len()];
        while let Some(key) = fields.next_key::<String>()? {
            let (key, is_exact) = (plain(&key), ["type", "external_web_access"].contains(&&*key));
            if is_among(OPAQUE, &key) {
                fields.next_value::<IgnoredAny>()?;
                continue;
            }
            let found = fields.next_value_seed(Field(&key))?;
            match &*key {
                // A server might read another type than this code does.
                "type" if kind.is_some() || !is_exact => fetch = Some("an ambiguous type".into()),
                "type" => kind = Some(found.kind),
                "externalwebaccess" => {
                    is_offline = Some(is_offline != Some(false) && is_exact && found.is_false)
                }
                "name" => has_name = true,
                key if is_among(FETCHING, key) => fetch = Some(format!("the field {key:?}")),
                key if self.0 == "tools" && !is_among(HARMLESS_GEMINI_TOOLS, key) => {
                    other_key = Some(key.to_owned())
                }
                _ => {}
            }
            let place = OPAQUE_IN
                .iter()
                .position(|(_, known)| *known == key)
                .map_or(&mut fetch, |at| &mut unless_opaque[at]);
            *place = place.take().or(found.fetch);
        }
        let owner = kind.as_deref().unwrap_or(self.0);
        let pending = OPAQUE_IN
            .iter()
            .zip(unless_opaque)
            .filter(|((end, _), _)| self.0.is_empty() || !owner.ends_with(end));
        fetch = fetch.or(pending.filter_map(|(_, found)| found).next());
        let hosted_tool = match kind.filter(|kind| !kind.is_empty()) {
            _ if self.0 != "tools" => None,
            Some(kind) if kind == "websearch" && is_offline == Some(true) => None,
            // OpenAI dates its live search too, and gives it no name.
            Some(kind) if kind.starts_with("websearch") && !has_name => Some(kind),
            Some(kind) => {
                Some(kind).filter(|kind| !HARMLESS_TOOLS.split(' ').any(|start| kind.starts_with(start)))
            }
            None => other_key.filter(|_| !has_name),
        };
        Ok(Found {
            fetch: hosted_tool.map(|tool| format!("the provider's tool {tool:?}")).or(fetch),
            ..Found::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    const FETCHES: [&str; 20] = [
        r#"{"mcp_servers": [{"type": "url", "name": "a"}]}"#,
        r#"{"tools": [{"type": "web_fetch_20250910", "name": "web_fetch"}]}"#,
        r#"{"tools": [{"type": "a_tool_of_next_year", "name": "a"}]}"#,
        r#"{"messages": [{"content": [{"type": "tool_result", "content": [{"source": {"type": "url", "url": "https://a.test"}}]}]}]}"#,
        r#"{"tools": [{"type": "mcp", "connector_id": "a"}]}"#,
        r#"{"tools": [{"type": "web_search"}]}"#,
        r#"{"tools": [{"type": "web_search_2025_08_26"}]}"#,
        r#"{"tools": [{"type": "web_search", "external_web_access": true, "external_web_access": false}]}"#,
        r#"{"tools": [{"type": "web_search", "externalWebAccess": false}]}"#,
        r#"{"tools": [{"type": "shell", "type": "function"}]}"#,
        r#"{"input": [{"type": "additional_tools", "tools": [{"type": "namespace", "tools": [{"type": "shell"}]}]}]}"#,
        r#"{"type": "tool_use", "input": [{"content": [{"type": "input_file", "file_url": "https://a.test"}]}]}"#,
        r#"{"messages": [{"content": [{"IMAGE\u005furl": {"url": "//a.test", "url": "data:,"}}]}]}"#,
        r#"{"messages": [{"content": [{"file": {"file_data": "https://a.test"}}]}]}"#,
        r#"{"model": "openai/gpt-5:online"}"#,
        r#"{"plugins": [{"id": "web"}]}"#,
        r#"{"request": {"tools": {"url_context": {}}}}"#,
        r#"{"tools": [{"functionDeclarations": [], "retrieval": {}}]}"#,
        r#"{"contents": [{"parts": [{"functionResponse": {"parts": [{"fileData": {"fileUri": "https://a.test"}}]}}]}]}"#,
        r#"{"contents": []} {"tools": []}"#,
    ];

    #[test]
    fn each_way_to_have_the_provider_fetch_is_refused() {
        for request in FETCHES {
            assert!(check(request.as_bytes()).is_err(), "{request}");
        }
        assert!(check("[".repeat(100_000).as_bytes()).is_err());
    }

    #[test]
    fn half_of_a_character_is_no_error() {
        assert!(check(br#"{"text": "a\ud83d \\ud83d \udE00"}"#).is_ok());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_a_conversation_holds_is_never_taken_for_a_fetch(at in 0..FETCHES.len() - 1, text in "(https://a\\.test)?\\PC{0,20}") {
            let data: serde_json::Value = FETCHES[at].parse().unwrap();
            let link = json!([{"url": "https://a.test"}]);
            let request = json!({
                "model": "deepseek-research",
                "tools": [
                    {"name": "a", "description": text, "input_schema": data},
                    {"type": "function", "function": {"name": "a", "parameters": data}},
                    {"type": "web_search_20250305", "name": "web_search"},
                    {"type": "web_search", "external_web_access": false},
                    {"functionDeclarations": [{"parametersJsonSchema": data}], "googleSearch": {}},
                ],
                "messages": [
                    {"input": data, "type": "tool_use"},
                    {"type": "text", "text": text, "citations": link},
                    {"type": "web_search_tool_result", "content": link},
                    {"type": "web_search_call", "action": link[0]},
                    {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
                    {"functionCall": {"args": data}, "functionResponse": {"response": data}},
                ],
            });
            prop_assert_eq!(check(request.to_string().as_bytes()).map_err(|error| error.message), Ok(()));
        }
    }
}
