//! A task's environment: its `env` and its `secrets`.

use std::collections::{BTreeMap, BTreeSet};

use globset::Glob;
use mlkiln_cache::Digest;
use mlkiln_exec::Job;
use mlkiln_graph::Node;
use mlkiln_plan::{PASSED_VARIABLE, Problem, Settings, WILDCARDS, is_only_looking};

/// What makes archives repeatable, unless `env` says otherwise. The time is that of the inputs.
/// GNU tar does not read `SOURCE_DATE_EPOCH`, and lists a folder in the order of its file system.
const REPEATABLE: &[(&str, &str)] = &[
    ("SOURCE_DATE_EPOCH", "946684800"),
    ("TAR_OPTIONS", "--sort=name --mtime=@946684800 --owner=0 --group=0 --numeric-owner"),
];

/// A task's variables, by name.
pub(crate) struct Variables {
    values: BTreeMap<String, Value>,
    /// The items of `secrets`, which are keyed in place of what they pass.
    secret_names: BTreeSet<String>,
}

enum Value {
    /// It stands in Build.toml.
    Written(String),
    /// It is the caller's, who may have none. Only its digest enters the key.
    Passed(Option<String>),
    /// It is the caller's, and in no key.
    Secret(String),
}

impl Variables {
    pub(crate) fn read(settings: &Settings) -> Result<Self, Problem> {
        let mut values = BTreeMap::new();
        let mut add = |key: &str, item: &str, name: &str, value| {
            let problem = |message: String| settings.item_problem(key, item, message);
            if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || "_.-".contains(c)) {
                return Err(problem(format!("{name:?} cannot be a variable's name")).help(
                    "write one name to an item, without `$` or spaces, as in [\"A\", \"B_*\"]",
                ));
            }
            match values.insert(name.to_owned(), value) {
                None => Ok(()),
                Some(Value::Secret(_)) => Err(problem(format!("`secrets` names {name} twice"))),
                Some(_) if key == "env" => Err(problem(format!("`env` names {name} twice"))),
                Some(_) => Err(problem(format!("both `env` and `secrets` name {name}"))
                    .help("remove it from `env`")),
            }
        };
        for (name, value) in settings.text_pairs("env") {
            add("env", name, name, Value::Written(value))?;
        }
        let (env_patterns, env) = split_patterns(settings.texts("env"));
        for item in env {
            match item.split_once('=') {
                Some((name, value)) => add("env", item, name, Value::Written(value.to_owned()))?,
                None => add("env", item, item, Value::Passed(callers(settings, "env", item)?))?,
            }
        }
        let (secret_patterns, secrets) = split_patterns(settings.texts("secrets"));
        for name in secrets {
            if name.contains('=') {
                let problem = settings.item_problem("secrets", name, "`secrets` takes only names");
                return Err(problem.help("set the value in the environment that mlkiln runs in"));
            }
            let value = callers(settings, "secrets", name)?.unwrap_or_default();
            // CI services give an empty value for a secret that they lack or withhold.
            let is_set = !value.is_empty();
            add("secrets", name, name, Value::Secret(value))?;
            ensure_set(settings, name, is_set)?;
        }
        // A name beats a pattern, and a pattern of `secrets` one of `env`.
        for pattern in secret_patterns {
            let found = matching(settings, "secrets", pattern)?;
            ensure_set(settings, pattern, found.iter().any(|(_, value)| !value.is_empty()))?;
            for (name, value) in found {
                values.entry(name).or_insert(Value::Secret(value));
            }
        }
        for pattern in env_patterns {
            for (name, value) in matching(settings, "env", pattern)? {
                values.entry(name).or_insert(Value::Passed(Some(value)));
            }
        }
        let secret_names = settings.texts("secrets").into_iter().map(str::to_owned).collect();
        Ok(Self { values, secret_names })
    }

    /// The `PATH` that `env` gives the task, if it gives one.
    pub(crate) fn search_path(&self) -> Option<&str> {
        match self.values.get("PATH")? {
            Value::Written(path) | Value::Secret(path) => Some(path),
            Value::Passed(path) => path.as_deref(),
        }
    }

    /// Whether a folder on the `PATH` that `env` gives is relative.
    pub(crate) fn has_relative_search_path(&self) -> bool {
        self.search_path().is_some_and(|path| path.split(':').any(|it| !it.starts_with('/')))
    }

    /// Gives them to `job`.
    pub(crate) fn assign(&self, job: &mut Job<'_>) {
        job.default_env = REPEATABLE;
        for (name, value) in &self.values {
            match value {
                Value::Passed(None) => {}
                Value::Written(value) => drop(job.env.insert(name.clone(), value.into())),
                Value::Passed(Some(value)) => {
                    job.env.insert(name.clone(), value.into());
                    job.passed.insert(name.clone());
                }
                Value::Secret(value) => drop(job.secrets.insert(name.clone(), value.clone())),
            }
        }
        // A farm would keep the values in its store.
        job.local_only |= !job.passed.is_empty() || !job.secrets.is_empty();
    }

    /// Keys `node` on them one by one, so that an explanation can name the one that changed.
    pub(crate) fn declare(&self, mut node: Node) -> Node {
        for (name, value) in &self.values {
            node = match value {
                Value::Written(value) => node.setting(format!("variable {name}"), value),
                Value::Passed(None) => node.absent(format!("{PASSED_VARIABLE}{name}")),
                Value::Passed(Some(value)) => node.digest(
                    format!("{PASSED_VARIABLE}{name}"),
                    Digest::of_value("variable", &(name, value)),
                ),
                Value::Secret(_) => node,
            };
        }
        if self.secret_names.is_empty() {
            return node;
        }
        node.setting("secrets", shell_words::join(&self.secret_names))
    }
}

/// The items that are patterns such as `QUANT_*`, and the others.
fn split_patterns(items: Vec<&str>) -> (Vec<&str>, Vec<&str>) {
    items.into_iter().partition(|item| item.contains(WILDCARDS) && !item.contains(['=', '$', ' ']))
}

/// The caller's value of the variable `name`.
fn callers(settings: &Settings, key: &str, name: &str) -> Result<Option<String>, Problem> {
    let not_text =
        |_| settings.item_problem(key, name, format!("the value of {name} is not UTF-8"));
    std::env::var_os(name).map(|value| value.into_string().map_err(not_text)).transpose()
}

/// The caller's variables whose names match `pattern`.
fn matching(
    settings: &Settings,
    key: &str,
    pattern: &str,
) -> Result<Vec<(String, String)>, Problem> {
    let glob = Glob::new(pattern).map_err(|error| settings.item_problem(key, pattern, error))?;
    let matcher = glob.compile_matcher();
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let with_value = |name: String| {
        let value = callers(settings, key, &name)?.unwrap_or_default();
        Ok((name, value))
    };
    names.filter(|name| matcher.is_match(name)).map(with_value).collect()
}

/// Refuses a secret without a value, unless nothing is going to run.
fn ensure_set(settings: &Settings, item: &str, is_set: bool) -> Result<(), Problem> {
    if is_set || is_only_looking() {
        return Ok(());
    }
    let message = format!("the secret {item} is not set, or is empty");
    let problem = settings.item_problem("secrets", item, message);
    Err(problem.help("export it in the environment that mlkiln runs in"))
}
