//! A model's chat template, rendered as transformers renders it.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use jiff::civil::DateTime;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, Value};
use minijinja::{Environment, Error, ErrorKind};

const NAME: &str = "the chat template";
/// How many instructions one conversation may take. Real templates need a few hundred a message.
const FUEL: u64 = 20_000_000;
/// transformers' own tag, which only marks the assistant's words, and a tag that does nothing.
const MARKERS: [(&str, &str); 2] = [("endgeneration", "endif"), ("generation", "if true")];
/// What Jinja's `tojson` escapes for HTML, and transformers' does not.
const HTML_ESCAPES: [(&str, &str); 4] =
    [("\\u003c", "<"), ("\\u003e", ">"), ("\\u0026", "&"), ("\\u0027", "'")];

/// Turns messages into the text that the model was trained on.
pub struct ChatTemplate(Environment<'static>);

impl ChatTemplate {
    /// Compiles `source`, which may use the `special_tokens` by names such as `bos_token`.
    pub fn new(
        source: &str,
        special_tokens: &BTreeMap<String, String>,
        now: DateTime,
    ) -> Result<Self> {
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_fuel(Some(FUEL));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |message: String| -> Result<String, Error> {
            Err(Error::new(ErrorKind::InvalidOperation, message))
        });
        jinja.add_function("strftime_now", move |format: String| {
            jiff::fmt::strtime::format(format, now)
                .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
        });
        jinja.add_filter("tojson", to_json);
        for (name, token) in special_tokens {
            jinja.add_global(name.clone(), token.clone());
        }
        jinja.add_template_owned(NAME, without_markers(source)).map_err(unusable)?;
        Ok(Self(jinja))
    }

    /// The text of `messages`, followed if asked by the start of the assistant's answer.
    pub fn render(
        &self,
        messages: &[serde_json::Value],
        add_generation_prompt: bool,
    ) -> Result<String> {
        let context = serde_json::json!({
            "messages": messages,
            "add_generation_prompt": add_generation_prompt,
            "tools": null,
            "documents": null,
        });
        self.0.get_template(NAME)?.render(Serde(&context)).map_err(unusable)
    }
}

fn unusable(error: Error) -> anyhow::Error {
    anyhow!("the model's chat template fails: {error}")
}

fn to_json(value: &Value, indent: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let _: Option<bool> = options.get("ensure_ascii")?;
    let json = minijinja::filters::tojson(value, indent, options)?.to_string();
    Ok(HTML_ESCAPES.iter().fold(json, |json, (escape, letter)| json.replace(escape, letter)))
}

fn without_markers(source: &str) -> String {
    let replace_in = |part: &str| {
        let tag = part.split("%}").next().unwrap_or_default().trim_matches([' ', '-', '+']);
        let marker = MARKERS.iter().find(|(marker, _)| *marker == tag);
        marker.map_or_else(|| part.to_owned(), |(marker, tag)| part.replacen(marker, tag, 1))
    };
    source.split("{%").map(replace_in).collect::<Vec<_>>().join("{%")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str) -> Result<String> {
        let tokens = BTreeMap::from([("bos_token".to_owned(), "<s>".to_owned())]);
        let template =
            ChatTemplate::new(source, &tokens, jiff::civil::datetime(2025, 3, 4, 0, 0, 0, 0))?;
        template.render(&[serde_json::json!({"role": "user", "content": " a<b "})], true)
    }

    #[test]
    fn what_transformers_offers_a_template_is_there() {
        let source = "{{ bos_token }}{{ strftime_now('%d %b %Y') }}\n  {% for m in messages %}\n\
            {%- generation %}{{ m.content.strip() | tojson }}{% endgeneration -%} {% endfor %}\n\
            {% if add_generation_prompt and tools is none %}!{% endif %}\n";
        assert_eq!(render(source).unwrap(), "<s>04 Mar 2025\n\"a<b\"!");
    }

    #[test]
    fn a_template_that_refuses_or_never_ends_is_an_error() {
        let refusal = render("{{ raise_exception('roles must alternate') }}").unwrap_err();
        assert!(refusal.to_string().contains("roles must alternate"));
        let endless =
            "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
        assert!(render(endless).unwrap_err().to_string().contains("fuel"));
    }
}
