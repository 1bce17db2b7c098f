//! The JSON Schema of Build.toml, made from the same tables of keys that check the file.
//!
//! It describes the usual spellings. mlkiln also accepts a choice in any case, and a number or a
//! flag in quotes.

use serde_json::{Map, Value, json};

use crate::build_file::Grammar;
use crate::kind::Kind;
use crate::setting::{ABSTRACT, COMMON_KEYS, Fallback, Setting, Type};

/// The schema for `grammar`.
pub fn json_schema(grammar: Grammar) -> Value {
    let mut top = Map::new();
    let mut defaults = Map::new();
    for kind in grammar.kinds {
        let target = json!({"type": "object", "description": kind.about, "additionalProperties": target(kind)});
        top.insert(kind.name.into(), target);
        defaults.insert(kind.name.into(), closed(properties(keys_of(kind))));
    }
    for section in grammar.sections {
        top.insert(
            section.name.into(),
            described(of_type(Type::Table(section.keys)), section.about),
        );
    }
    top.insert(
        "defaults".into(),
        described(closed(defaults), "Settings for every target of a kind."),
    );
    let include = of_type(Type::List(&Type::Path));
    top.insert(
        "include".into(),
        described(include, "Files with more targets; a path may hold `*` and `**`."),
    );
    let mut schema = closed(top);
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    schema["title"] = "Build.toml of mlkiln".into();
    schema
}

/// Required keys are not marked, since defaults, variants or a matrix may supply them.
fn target(kind: &Kind) -> Value {
    let axis = |key: &Setting| {
        let values = json!({"type": "array", "minItems": 1, "items": of_type(key.accepts)});
        let inner = json!({"type": "object", "additionalProperties": {"type": "array"}});
        (
            key.name.to_owned(),
            if takes_table(key.accepts) { json!({"anyOf": [values, inner]}) } else { values },
        )
    };
    let mut axes: Map<_, _> = keys_of(kind).map(axis).collect();
    let exclude = json!({"type": "array", "items": {"type": "object"}});
    axes.insert("exclude".into(), described(exclude, "Combinations to leave out."));

    let mut keys = properties(keys_of(kind));
    keys.insert(
        "matrix".into(),
        described(closed(axes), "One target per combination of these values."),
    );
    let variants = json!({"type": "object", "additionalProperties": closed(keys.clone())});
    keys.insert(
        "variant".into(),
        described(variants, "Targets that are the same but for these keys."),
    );
    keys.extend(properties([ABSTRACT].iter()));
    closed(keys)
}

fn keys_of(kind: &Kind) -> impl Iterator<Item = &'static Setting> {
    kind.keys.iter().chain(COMMON_KEYS).filter(|key| key.is_offered())
}

fn properties<'a>(keys: impl Iterator<Item = &'a Setting>) -> Map<String, Value> {
    let property = |key: &Setting| {
        let mut schema = described(of_type(key.accepts), key.about);
        if let Some(default) = key.default_json() {
            schema["default"] = default;
        }
        (key.name.to_owned(), schema)
    };
    keys.filter(|key| key.is_offered()).map(property).collect()
}

fn of_type(accepts: Type) -> Value {
    match accepts {
        Type::Flag => json!({"type": "boolean"}),
        Type::Integer(low, high) => json!({"type": "integer", "minimum": low, "maximum": high}),
        Type::Float => json!({"type": "number"}),
        Type::Text | Type::Path | Type::Program => json!({"type": "string"}),
        Type::Choice(choices) => json!({"enum": choices}),
        Type::Pair => json!({"anyOf": [
            {"type": "array", "items": {"type": "integer", "minimum": 1}, "minItems": 2, "maxItems": 2},
            {"type": "string", "pattern": "^ *[0-9]+ *[,xX] *[0-9]+ *$"},
        ]}),
        Type::Duration => json!({"type": ["number", "string"]}),
        Type::Size => json!({"type": ["integer", "string"]}),
        Type::List(item) => {
            json!({"anyOf": [{"type": "array", "items": of_type(*item)}, of_type(*item)]})
        }
        Type::Table(keys) => {
            let mut table = closed(properties(keys.iter()));
            let required: Vec<_> =
                keys.iter().filter(|k| k.fallback == Fallback::Required).map(|k| k.name).collect();
            if !required.is_empty() {
                table["required"] = required.into();
            }
            table
        }
        Type::Map(item) => json!({"type": "object", "additionalProperties": of_type(*item)}),
        Type::Either(options) => {
            json!({"anyOf": options.iter().map(|&o| of_type(o)).collect::<Vec<_>>()})
        }
        Type::Refused(_) => json!({"not": {}}),
    }
}

fn takes_table(accepts: Type) -> bool {
    match accepts {
        Type::Either(options) => options.iter().any(|&option| takes_table(option)),
        other => matches!(other, Type::Table(_) | Type::Map(_)),
    }
}

fn closed(properties: Map<String, Value>) -> Value {
    json!({"type": "object", "properties": properties, "additionalProperties": false})
}

fn described(mut schema: Value, about: &str) -> Value {
    schema["description"] = about.into();
    schema
}
