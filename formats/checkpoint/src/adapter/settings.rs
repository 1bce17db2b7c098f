//! adapter_config.json: which modules an adapter changes and by what factor, as PEFT 0.21 decides it.

use std::fmt;

use anyhow::{Context, Result, anyhow, bail, ensure};
use fancy_regex::{Regex, RegexBuilder};
use serde::Deserialize;
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde_json::{Map, Value};

use crate::json;

/// The most entries of one list or table. A model of 500 layers has as many modules.
const MAX_ENTRIES: usize = 4096;
/// Limits on one regular expression, as written and as compiled. Real ones have a few hundred bytes.
const MAX_PATTERN_BYTES: usize = 4096;
const MAX_COMPILED_BYTES: usize = 1 << 20;
/// PEFT's default of both `r` and `lora_alpha`.
const DEFAULT_RANK: f64 = 8.0;

/// The settings of a LoRA adapter.
pub struct Settings {
    targets: Modules,
    excluded: Modules,
    saved: Vec<String>,
    /// `layers_to_transform`. None stands for all.
    layers: Vec<i64>,
    /// What finds a module's layer in its name.
    layer_patterns: Vec<Regex>,
    ranks: ByModule,
    alphas: ByModule,
    is_rank_stabilised: bool,
    /// Whether each row gets a length of its own.
    pub is_dora: bool,
    /// Whether a tied lm_head follows the adapted embedding.
    pub keeps_tie: bool,
}

/// A choice of modules.
enum Modules {
    /// Those whose whole name matches.
    Matching(Regex),
    /// Those whose name ends in one of these, at a dot.
    EndingIn(Vec<String>),
}

/// A number, and the patterns of the modules that have another. The first that matches counts.
struct ByModule(f64, Vec<(Regex, f64)>);

impl Settings {
    /// The size of the largest adapter_config.json that is read.
    pub const MAX_BYTES: u64 = 4 << 20;

    /// Reads the file's `bytes`. Gives all its keys too, for those that are not carried out here.
    pub fn read(bytes: &[u8]) -> Result<(Self, Map<String, Value>)> {
        let stated = json::parse(|_| Ok(bytes.to_vec()), bytes.len() as u64)?;
        ensure!(stated.contains_key("peft_type"), "`peft_type` is missing");
        let get = |key| stated.get(key).filter(|value| !value.is_null());
        let flag = |key| match get(key) {
            Some(value) => {
                value.as_bool().with_context(|| format!("`{key}` must be true or false"))
            }
            None => Ok(false),
        };
        let modules = |key, default: &[&str]| {
            anyhow::Ok(match get(key) {
                Some(Value::String(all)) if all.eq_ignore_ascii_case("all-linear") => {
                    Modules::Matching(pattern(key, r".*_proj$")?)
                }
                Some(Value::String(own)) => {
                    Modules::Matching(pattern(key, &format!("(?:{own})$"))?)
                }
                Some(_) => Modules::EndingIn(list(&stated, key, text)?),
                None => Modules::EndingIn(default.iter().map(|&name| name.to_owned()).collect()),
            })
        };
        let order: Order = serde_json::from_slice(json::without_mark(bytes))
            .context("`rank_pattern` and `alpha_pattern` must be objects")?;
        let by_module = |key, table, order: Option<Keys>| {
            let number = |value: &Value, key| {
                value.as_f64().ok_or_else(|| anyhow!("`{key}` holds {value}, which is no number"))
            };
            let names = order.map_or(Vec::new(), |keys| keys.0);
            ensure!(names.len() <= MAX_ENTRIES, "`{table}` has more than {MAX_ENTRIES} entries");
            let own = names.iter().map(|name| {
                Ok((
                    pattern(table, &format!(r"(.*\.)?({name})$"))?,
                    number(&stated[table][name], table)?,
                ))
            });
            let usual = get(key).map_or(Ok(DEFAULT_RANK), |value| number(value, key))?;
            Ok(ByModule(usual, own.collect::<Result<_>>()?))
        };
        let mut layer_names = list(&stated, "layers_pattern", text)?;
        layer_names.retain(|name| !name.is_empty());
        if layer_names.is_empty() {
            layer_names.push(r"(?<=\.)[^.]*".to_owned());
        }
        let layer_pattern =
            |name| pattern("layers_pattern", &format!(r"(?:|.*?\.){name}\.(?P<layer>\d+)\."));
        let settings = Self {
            targets: modules("target_modules", &["q_proj", "v_proj"])?,
            excluded: modules("exclude_modules", &[])?,
            saved: list(&stated, "modules_to_save", text)?,
            layers: list(&stated, "layers_to_transform", json::whole)?,
            layer_patterns: layer_names.iter().map(layer_pattern).collect::<Result<_>>()?,
            ranks: by_module("r", "rank_pattern", order.rank_pattern)?,
            alphas: by_module("lora_alpha", "alpha_pattern", order.alpha_pattern)?,
            is_rank_stabilised: flag("use_rslora")?,
            is_dora: flag("use_dora")?,
            keeps_tie: flag("ensure_weight_tying")?,
        };
        Ok((settings, stated))
    }

    /// Whether PEFT gives the module of this name a LoRA.
    pub fn targets(&self, module: &str) -> Result<bool> {
        let is_within_saved =
            |saved: &String| format!(".{module}.").contains(&format!(".{saved}."));
        if self.excluded.has(module)? || self.saved.iter().any(is_within_saved) {
            return Ok(false);
        }
        match &self.targets {
            Modules::EndingIn(names)
                if !self.layers.is_empty() && !names.iter().any(|name| name == module) =>
            {
                let layer = self.layer_of(module)?;
                Ok(self.targets.has(module)?
                    && layer.is_some_and(|layer| self.layers.contains(&layer)))
            }
            targets => targets.has(module),
        }
    }

    /// Whether the module was trained as a copy of its own, which no tied module shares.
    pub fn saves(&self, module: &str) -> bool {
        self.saved.iter().any(|saved| module.ends_with(saved))
    }

    /// The rank of a module's LoRA, and the factor on its product.
    pub fn rank_and_scale(&self, module: &str) -> Result<(u64, f32)> {
        let rank = self.ranks.of(module)?;
        ensure!(rank >= 1.0 && rank.fract() == 0.0, "the rank `r` of {module} is {rank}");
        let divisor = if self.is_rank_stabilised { rank.sqrt() } else { rank };
        let scale = (self.alphas.of(module)? / divisor) as f32;
        ensure!(scale.is_finite(), "the `lora_alpha` of {module} is too large");
        Ok((rank as u64, scale))
    }

    fn layer_of(&self, module: &str) -> Result<Option<i64>> {
        for pattern in &self.layer_patterns {
            if let Some(found) = pattern.captures(module).with_context(|| too_hard(pattern))? {
                return Ok(found.name("layer").and_then(|layer| layer.as_str().parse().ok()));
            }
        }
        Ok(None)
    }
}

impl Modules {
    fn has(&self, module: &str) -> Result<bool> {
        let ends_in = |name: &String| {
            module.strip_suffix(name).is_some_and(|start| start.is_empty() || start.ends_with('.'))
        };
        match self {
            Self::Matching(pattern) => pattern.is_match(module).with_context(|| too_hard(pattern)),
            Self::EndingIn(names) => Ok(names.iter().any(ends_in)),
        }
    }
}

impl ByModule {
    fn of(&self, module: &str) -> Result<f64> {
        for (pattern, own) in &self.1 {
            if pattern.is_match(module).with_context(|| too_hard(pattern))? {
                return Ok(*own);
            }
        }
        Ok(self.0)
    }
}

/// A regular expression under `key`, which matches at the start of a name as Python's `match` does.
fn pattern(key: &str, text: &str) -> Result<Regex> {
    ensure!(
        text.len() <= MAX_PATTERN_BYTES,
        "`{key}` has a pattern of more than {MAX_PATTERN_BYTES} bytes"
    );
    let built =
        RegexBuilder::new(&format!("^{text}")).delegate_size_limit(MAX_COMPILED_BYTES).build();
    built.with_context(|| format!("`{key}` holds a pattern that cannot be read: {text}"))
}

fn too_hard(pattern: &Regex) -> String {
    format!("the pattern {} takes too long to match", pattern.as_str())
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned)
}

/// The items under `key`. A value alone is a list of one.
fn list<T>(
    stated: &Map<String, Value>,
    key: &str,
    read: fn(&Value) -> Option<T>,
) -> Result<Vec<T>> {
    let items = match stated.get(key) {
        None | Some(Value::Null) => &[],
        Some(Value::Array(items)) if items.len() > MAX_ENTRIES => {
            bail!("`{key}` has more than {MAX_ENTRIES} entries")
        }
        Some(Value::Array(items)) => &items[..],
        Some(one) => std::slice::from_ref(one),
    };
    items
        .iter()
        .map(|item| read(item).with_context(|| format!("`{key}` cannot hold {item}")))
        .collect()
}

/// The patterns in the order of the file, which a JSON map does not keep.
#[derive(Deserialize)]
struct Order {
    rank_pattern: Option<Keys>,
    alpha_pattern: Option<Keys>,
}

/// The keys of an object.
struct Keys(Vec<String>);

impl<'de> Deserialize<'de> for Keys {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Keys {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((key, IgnoredAny)) = map.next_entry()? {
            self.0.push(key);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUERY: &str = "model.layers.1.self_attn.q_proj";

    fn read(keys: &str) -> Result<Settings> {
        Ok(Settings::read(format!(r#"{{"peft_type": "LORA", {keys}}}"#).as_bytes())?.0)
    }

    #[test]
    fn modules_are_chosen_as_peft_chooses_them() {
        for (keys, expected) in [
            (r#""r": 4"#, true),
            (r#""target_modules": ["proj"]"#, false),
            (r#""target_modules": "q_proj""#, false),
            (r#""target_modules": "^(?!.*visual).*(k|q)_proj""#, true),
            (r#""target_modules": "all-linear", "exclude_modules": ["self_attn.q_proj"]"#, false),
            (r#""layers_to_transform": 1"#, true),
            (r#""layers_to_transform": [0, 11]"#, false),
            (r#""layers_to_transform": [1], "layers_pattern": ["h", "layers"]"#, true),
            (r#""layers_to_transform": [1], "layers_pattern": "h""#, false),
            (r#""modules_to_save": ["self_attn"]"#, false),
        ] {
            assert_eq!(read(keys).unwrap().targets(QUERY).unwrap(), expected, "{keys}");
        }
    }

    #[test]
    fn the_first_pattern_of_the_file_counts() {
        let keys = r#""use_rslora": true, "rank_pattern": {"proj": 2, "q_proj": 16, "1.self_attn.q_proj": 4},
                      "alpha_pattern": {"^model.layers.[01].*": 2}"#;
        let settings = read(keys).unwrap();
        assert_eq!(settings.rank_and_scale(QUERY).unwrap(), (16, 0.5));
        assert_eq!(settings.rank_and_scale("lm_head").unwrap(), (8, 8_f32.sqrt()));
    }

    #[test]
    fn patterns_past_the_limits_are_refused() {
        let many: Vec<_> = (0..=MAX_ENTRIES).map(|at| format!("\"{at}\": 1")).collect();
        for (keys, expected) in [
            (format!(r#""rank_pattern": {{{}}}"#, many.join(",")), "4096 entries"),
            (format!(r#""target_modules": "{}""#, "a".repeat(5000)), "4096 bytes"),
            (r#""target_modules": "((a{999}){999}){999}""#.to_owned(), "cannot be read"),
            (r#""target_modules": "((.+)+\\2?)+(?=x)x""#.to_owned(), "too long"),
        ] {
            let error = read(&keys).and_then(|settings| settings.targets(QUERY)).unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
        }
    }

    #[test]
    fn no_mutation_panics_or_gives_a_scale_that_is_not_finite() {
        let good = br#"{"peft_type":"LORA","r":4,"lora_alpha":1e9,"target_modules":["q_proj"],
            "layers_to_transform":[1],"layers_pattern":"layers","rank_pattern":{"q_proj":2}}"#;
        let (mut random, mut accepted) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..600 {
            let mut bytes = good.to_vec();
            for _ in 0..random.usize(1..3) {
                bytes[random.usize(..good.len())] = *random.choice(b"09-e.(*[\\\"{,").unwrap();
            }
            let Ok((settings, _)) = Settings::read(&bytes) else { continue };
            if let (Ok(_), Ok((rank, scale))) =
                (settings.targets(QUERY), settings.rank_and_scale(QUERY))
            {
                assert!(rank > 0 && scale.is_finite());
                accepted += 1;
            }
        }
        assert!(accepted > 30, "{accepted}");
    }
}
