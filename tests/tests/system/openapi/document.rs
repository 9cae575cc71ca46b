//! Checks exchanges against `docs/openapi.json`, and notes which of its claims they have shown.
//!
//! It is stricter than JSON Schema in two ways: a keyword that the standard does not know is an error, and 1.0 is not
//! an integer.

use std::{cell::RefCell, collections::BTreeSet, sync::LazyLock};

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use http::{Request, header::CONTENT_TYPE};
use jsonschema::{Validator, draft202012};
use percent_encoding::percent_decode_str;
use pombal_tests::{Member, Protocol, Reply};
use serde_json::{Map, Value, json};

/// It takes a failing disk.
const NOT_PROVOKED: &str = "500";

/// Headers that belong to HTTP itself, which an OpenAPI file does not list.
const IMPLIED_HEADERS: [&str; 3] = ["content-type", "content-length", "date"];

/// OpenAPI 3.1's dialect, closed to other keywords at every depth. The standard ignores them, so a misspelt one would
/// check nothing. The URL is only a name: the library has that schema built in.
static DIALECT: LazyLock<Validator> = LazyLock::new(|| {
    let dialect = json!({
        "$dynamicAnchor": "meta",
        "$ref": "https://json-schema.org/draft/2020-12/schema",
        "unevaluatedProperties": false,
    });
    draft202012::new(&dialect).unwrap()
});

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
        DIALECT.validate(schema).unwrap_or_else(|error| panic!("a schema is malformed: {error}"));
        self.compile(schema);
    }

    fn compile(&self, schema: &Value) -> Validator {
        // References are relative to the file's root, so the components go where they are in the file.
        let rooted = json!({ "allOf": [schema], "components": { "schemas": self.root["components"]["schemas"] } });
        let options = draft202012::options().should_validate_formats(true).should_ignore_unknown_formats(false);
        options.build(&rooted).unwrap_or_else(|error| panic!("a schema does not compile: {error}"))
    }

    fn validate(&self, schema: &Value, value: &Value) -> anyhow::Result<()> {
        let checked = with_fractions(value);
        self.compile(schema).validate(&checked).map_err(|error| anyhow!("at \"{}\": {error}", error.instance_path()))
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

/// Turns 1.0 into 0.5, since JSON Schema takes it for an integer and a typed client does not. The file has no schema
/// for other numbers, so nothing else depends on the value.
fn with_fractions(value: &Value) -> Value {
    match value {
        Value::Number(number) if number.is_f64() && number.as_f64().unwrap().fract() == 0.0 => json!(0.5),
        Value::Array(items) => items.iter().map(with_fractions).collect(),
        Value::Object(fields) => fields.iter().map(|(name, field)| (name, with_fractions(field))).collect(),
        other => other.clone(),
    }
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
        ("timestamp", json!(1.0)),
        ("sequenceNumber", json!(-1)),
        ("publisherId", json!("ab")),
        ("publisherId", json!("0xAB")),
        ("publisherId", json!("0xab\n")),
        ("unheardOf", json!(1)),
    ] {
        let mut spoiled = row.clone();
        spoiled[key] = value;
        assert!(document.validate(&schema, &json!([spoiled])).is_err(), "{spoiled}");
    }
    assert!(document.validate(&schema, &json!([{ "timestamp": 1 }])).is_err());
}

#[test]
#[should_panic(expected = "a schema is malformed")]
fn validator_refuses_a_keyword_that_it_does_not_know() {
    Document::load().audit(&json!({ "schema": { "items": { "properties": { "name": { "minLenght": 1 } } } } }));
}

#[test]
#[should_panic(expected = "a schema does not compile")]
fn validator_refuses_a_reference_that_leads_nowhere() {
    Document::load().audit(&json!({ "schema": { "items": { "$ref": "#/components/schemas/UnheardOf" } } }));
}
