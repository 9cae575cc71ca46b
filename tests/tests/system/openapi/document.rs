//! Checks exchanges against `docs/openapi.json`, and notes which of its claims they have shown.
//!
//! It knows only as much of JSON Schema as that file uses, and panics on the rest rather than let it pass.

use std::{cell::RefCell, collections::BTreeSet};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use http::{Request, header::CONTENT_TYPE};
use percent_encoding::percent_decode_str;
use pombal_tests::{Member, Protocol, Reply};
use serde_json::{Map, Value, json};

/// It takes a failing disk.
const NOT_PROVOKED: &str = "500";

/// Headers that belong to HTTP itself, which an OpenAPI file does not list.
const IMPLIED_HEADERS: [&str; 3] = ["content-type", "content-length", "date"];

pub struct Document {
    pub root: Value,
    /// Each status and parameter of each operation, until an exchange has shown it.
    pub unseen: RefCell<BTreeSet<String>>,
}

fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flat_map(Map::iter)
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

impl Document {
    pub fn load() -> Document {
        let root = serde_json::from_str(include_str!("../../../../docs/openapi.json")).unwrap();
        let document = Document { root, unseen: RefCell::default() };
        document.audit(&document.root);
        for (path, methods) in entries(&document.root["paths"]) {
            for (method, operation) in entries(methods) {
                let statuses = entries(&operation["responses"]).map(|(status, _)| status.as_str());
                let parameters = document.parameters(operation).map(|parameter| parameter["name"].as_str().unwrap());
                let facts = statuses.filter(|status| *status != NOT_PROVOKED).chain(parameters);
                document.unseen.borrow_mut().extend(facts.map(|fact| format!("{method} {path} {fact}")));
            }
        }
        document
    }

    fn resolve<'a>(&'a self, value: &'a Value) -> &'a Value {
        let Some(reference) = value["$ref"].as_str() else { return value };
        let target = reference.strip_prefix('#').and_then(|pointer| self.root.pointer(pointer));
        target.unwrap_or_else(|| panic!("{reference} leads nowhere"))
    }

    fn parameters<'a>(&'a self, operation: &'a Value) -> impl Iterator<Item = &'a Value> {
        items(&operation["parameters"]).map(|parameter| self.resolve(parameter))
    }

    /// Panics on a broken reference or an unknown schema keyword, even where no response leads.
    fn audit(&self, value: &Value) {
        self.resolve(value);
        items(value).for_each(|item| self.audit(item));
        for (key, inner) in entries(value) {
            match key.as_str() {
                "schema" => self.audit_schema(inner),
                "schemas" => entries(inner).for_each(|(_, schema)| self.audit_schema(schema)),
                _ => self.audit(inner),
            }
        }
    }

    fn audit_schema(&self, schema: &Value) {
        for (keyword, rule) in schema.as_object().expect("a schema is not an object") {
            // Any value will do: what matters is that the keyword is known.
            let _ = self.apply(schema, keyword, rule, &Value::Null);
        }
        let properties = entries(&schema["properties"]).map(|(_, property)| property);
        properties.chain(items(&schema["anyOf"])).chain(schema.get("items")).for_each(|it| self.audit_schema(it));
    }

    fn validate(&self, schema: &Value, value: &Value) -> anyhow::Result<()> {
        entries(schema).try_for_each(|(keyword, rule)| self.apply(schema, keyword, rule, value))
    }

    fn apply(&self, schema: &Value, keyword: &str, rule: &Value, value: &Value) -> anyhow::Result<()> {
        let size = match keyword {
            "minItems" | "maxItems" => value.as_array().map(|items| items.len() as f64),
            "minLength" | "maxLength" => value.as_str().map(|text| text.chars().count() as f64),
            _ => value.as_f64(),
        };
        let holds = match keyword {
            "description" | "default" => true,
            "$ref" => return self.validate(self.resolve(schema), value),
            "items" => return items(value).try_for_each(|item| self.validate(rule, item)),
            "properties" => {
                let mut present = entries(rule).filter_map(|(name, schema)| Some((name, schema, value.get(name)?)));
                return present.try_for_each(|(name, schema, it)| self.validate(schema, it).context(name.clone()));
            }
            "additionalProperties" if rule == false => {
                entries(value).all(|(name, _)| schema["properties"].get(name).is_some())
            }
            "required" => !value.is_object() || items(rule).all(|name| value.get(name.as_str().unwrap()).is_some()),
            "anyOf" => items(rule).any(|schema| self.validate(schema, value).is_ok()),
            "type" => items(rule).chain(rule.is_string().then_some(rule)).any(|name| has_type(value, name)),
            "const" => rule == value,
            "enum" => items(rule).any(|choice| choice == value),
            "minimum" | "minItems" | "minLength" => size.is_none_or(|size| size >= rule.as_f64().unwrap()),
            "maxItems" | "maxLength" => size.is_none_or(|size| size <= rule.as_f64().unwrap()),
            "pattern" => matches(rule.as_str().unwrap(), value.as_str().unwrap_or_default()) || !value.is_string(),
            _ => panic!("the validator does not know {keyword}: {rule}"),
        };
        ensure!(holds, "{value} breaks {keyword}: {rule}");
        Ok(())
    }

    /// For a parameter or header, which is text whatever its type.
    fn validate_text(&self, described: &Value, text: &str) -> anyhow::Result<()> {
        let schema = self.resolve(&described["schema"]);
        let value = if schema["type"] == "integer" { json!(text.parse::<i64>()?) } else { json!(text) };
        self.validate(schema, &value)
    }

    /// Sends the request, which must get `status`, and checks the exchange against the file.
    pub async fn exchange(&self, member: &Member, mut request: Request<Bytes>, status: u16) -> Reply {
        request.headers_mut().insert("origin", "https://app.example".parse().unwrap());
        let reply = member.send(Protocol::Http2, &request).await.unwrap();
        let line = format!("{} {}", request.method(), request.uri());
        assert_eq!(reply.status, status, "{line}: {reply:?}");
        self.check(&request, &reply).unwrap_or_else(|error| panic!("{line}: {error:#}\n{reply:?}"));
        reply
    }

    fn check(&self, request: &Request<Bytes>, reply: &Reply) -> anyhow::Result<()> {
        let segments: Vec<_> = request.uri().path().split('/').collect();
        let fits = |template: &str| {
            template.split('/').count() == segments.len()
                && template.split('/').zip(&segments).all(|(part, segment)| part == *segment || part.starts_with('{'))
        };
        let (path, methods) = entries(&self.root["paths"]).find(|(path, _)| fits(path)).context("no such path")?;
        let method = request.method().as_str().to_lowercase();
        let operation = methods.get(&method).context("no such method")?;
        let saw = |fact: &str| self.unseen.borrow_mut().remove(&format!("{method} {path} {fact}"));

        let response = operation["responses"].get(reply.status.as_str()).context("the status is not listed")?;
        self.check_reply(self.resolve(response), reply)?;
        saw(reply.status.as_str());
        if !reply.status.is_success() {
            return Ok(());
        }

        // What the server accepted, the file must allow.
        let in_path = path.split('/').zip(segments.iter().copied());
        let in_path =
            in_path.filter_map(|(part, text)| Some(("path", part.strip_prefix('{')?.strip_suffix('}')?, text)));
        let in_query = request.uri().query().into_iter().flat_map(|query| query.split('&'));
        let in_query = in_query.filter_map(|pair| pair.split_once('=')).map(|(name, text)| ("query", name, text));
        let in_headers = request.headers().iter().filter(|(name, _)| *name != CONTENT_TYPE);
        let in_headers = in_headers.map(|(name, text)| ("header", name.as_str(), text.to_str().unwrap()));
        let mut sent: Vec<_> = in_path.chain(in_query).chain(in_headers).collect();
        for parameter in self.parameters(operation) {
            let name = parameter["name"].as_str().unwrap();
            match sent.iter().position(|(place, it, _)| parameter["in"] == *place && it.eq_ignore_ascii_case(name)) {
                Some(index) => {
                    let text = percent_decode_str(sent.remove(index).2).decode_utf8()?;
                    self.validate_text(parameter, &text).context(name.to_owned())?;
                    saw(name);
                }
                None => ensure!(parameter["required"] != true, "{name} is not required after all"),
            }
        }
        ensure!(sent.is_empty(), "these parameters are not listed: {sent:?}");
        let content = &self.resolve(&operation["requestBody"])["content"];
        self.check_body(content, request.headers(), request.body()).context("in the request")
    }

    fn check_reply(&self, response: &Value, reply: &Reply) -> anyhow::Result<()> {
        let mut headers = reply.headers.clone();
        for (name, header) in entries(&response["headers"]) {
            let header = self.resolve(header);
            match headers.remove(name) {
                Some(text) => self.validate_text(header, text.to_str()?).context(name.clone())?,
                None => ensure!(header["required"] != true, "{name} is missing"),
            }
        }
        ensure!(headers.keys().all(|name| IMPLIED_HEADERS.contains(&name.as_str())), "not all listed: {headers:?}");
        self.check_body(&response["content"], &reply.headers, &reply.body)
    }

    fn check_body(&self, content: &Value, headers: &http::HeaderMap, body: &[u8]) -> anyhow::Result<()> {
        let Some(content_type) = headers.get(CONTENT_TYPE) else {
            ensure!(content.is_null() && body.is_empty(), "there is no content type");
            return Ok(());
        };
        let media_type = content_type.to_str()?.split(';').next().unwrap_or_default();
        match (media_type, content.get(media_type)) {
            (_, None) => bail!("{media_type} is not listed"),
            ("application/json", Some(media)) => {
                self.validate(media.get("schema").context("there is no schema")?, &serde_json::from_slice(body)?)
            }
            (_, Some(_)) => Ok(()),
        }
    }
}

fn has_type(value: &Value, name: &Value) -> bool {
    match name.as_str().unwrap() {
        "object" => value.is_object(),
        "array" => value.is_array(),
        "string" => value.is_string(),
        "integer" => value.is_i64() || value.is_u64(),
        "null" => value.is_null(),
        other => panic!("the validator does not know the type {other}"),
    }
}

/// Knows one shape of pattern: `^`, an optional `0x`, a class of hex digits, `+` or `{n}`, and `$`.
fn matches(pattern: &str, text: &str) -> bool {
    let parse = || {
        let (prefix, rest) = pattern.strip_prefix('^')?.strip_suffix('$')?.split_once('[')?;
        let (class, repeat) = rest.split_once(']')?;
        let lengths = match repeat {
            "+" => 1..=usize::MAX,
            _ => repeat.strip_prefix('{')?.strip_suffix('}')?.parse().ok().map(|count| count..=count)?,
        };
        (["", "0x"].contains(&prefix) && ["0-9a-f", "0-9a-fA-F"].contains(&class)).then_some((prefix, class, lengths))
    };
    let (prefix, class, lengths) = parse().unwrap_or_else(|| panic!("the validator does not know {pattern}"));
    let is_digit = |c: char| c.is_ascii_hexdigit() && (class.ends_with('F') || !c.is_ascii_uppercase());
    text.strip_prefix(prefix).is_some_and(|digits| lengths.contains(&digits.len()) && digits.chars().all(is_digit))
}

#[test]
fn validator_refuses_what_the_schemas_forbid() {
    let document = Document::load();
    let schema = json!({ "$ref": "#/components/schemas/Rows" });
    let row = json!({ "timestamp": 1, "sequenceNumber": 0, "publisherId": "0xab", "size": null });
    document.validate(&schema, &json!([row])).unwrap();
    for (key, value) in [
        ("timestamp", json!("1")),
        ("timestamp", json!(1.5)),
        ("sequenceNumber", json!(-1)),
        ("publisherId", json!("ab")),
        ("publisherId", json!("0xAB")),
        ("unheardOf", json!(1)),
    ] {
        let mut spoiled = row.clone();
        spoiled[key] = value;
        assert!(document.validate(&schema, &json!([spoiled])).is_err(), "{spoiled}");
    }
    assert!(document.validate(&schema, &json!([{ "timestamp": 1 }])).is_err());
}

#[test]
#[should_panic(expected = "the validator does not know oneOf")]
fn validator_refuses_a_keyword_that_it_does_not_know() {
    Document::load().audit(&json!({ "schema": { "items": { "oneOf": [] } } }));
}
