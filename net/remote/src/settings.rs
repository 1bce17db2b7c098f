//! Which servers a build uses: flags and variables first, then `[remote]`.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, bail};
use mlkiln_cache::{Remote, Store};
use mlkiln_exec::Executor;
use mlkiln_plan::{BuildFile, Fallback, Problem, Section, Setting, Settings, Type};
use serde::Serialize;

use crate::address::{Address, Scheme};
use crate::backend::{Backend, Folder, Http};
use crate::cache::SharedCache;
use crate::execute::Farm;
use crate::grpc::Grpc;
use crate::health::{Health, Totals};
use crate::proto::api::Platform;
use crate::proto::api::platform::Property;
use crate::trust::{advice, is_trusted};

/// The default timeout. A silent server may cost it three times (reading, writing and executing),
/// which together must stay under half a minute.
const TIMEOUT_SECONDS: u64 = 8;

/// `[remote]`.
pub const SECTION: Section = Section {
    name: "remote",
    about: "A cache shared between machines, and a farm to run commands on.",
    keys: &[
        Setting::new(
            "cache",
            Type::Text,
            "A shared cache: a file://, http(s)://, s3:// or grpc(s):// URL.",
        ),
        Setting::new("executor", Type::Text, "A Remote Execution API server: a grpc(s):// URL."),
        Setting::new("read_only", Type::Flag, "Upload no results to the shared cache."),
        Setting::new(
            "required",
            Type::Flag,
            "Fail on a server's fault, instead of building without it.",
        ),
        Setting::new("timeout", Type::Duration, "How long a server may be silent.")
            .or(Fallback::Integer(TIMEOUT_SECONDS)),
        Setting::new(
            "platform",
            Type::Map(&Type::Text),
            "The properties by which the farm picks a worker.",
        ),
    ],
};

/// What the command line and the environment say.
#[derive(Clone, Default)]
pub struct Choices {
    /// The shared cache.
    pub cache: Option<String>,
    /// The farm.
    pub executor: Option<String>,
    /// Upload no results.
    pub read_only: bool,
    /// Fail on a fault.
    pub required: bool,
    /// Use no server, whatever else is said.
    pub off: bool,
    /// URLs that the user has named, but which are not to be used themselves.
    pub also_named: Vec<String>,
}

/// A build's servers. Nothing is sent to them before it is needed.
pub struct Remotes {
    cache: Option<(String, SharedCache)>,
    farm: Option<(String, Arc<Farm>)>,
    totals: Arc<Totals>,
}

/// What a build has moved, without the protocols' own headers.
#[derive(Clone, Debug, Serialize)]
pub struct Traffic {
    /// Bytes received.
    pub downloaded_bytes: u64,
    /// Bytes sent.
    pub uploaded_bytes: u64,
    /// The first fault of a server.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault: Option<String>,
}

impl Remotes {
    /// Checks the settings, and puts the shared cache, if there is one, behind `store`.
    pub fn connect(file: &BuildFile, choices: &Choices, store: &Store) -> Result<Self> {
        if choices.off {
            return Ok(Self { cache: None, farm: None, totals: Arc::default() });
        }
        let settings = file.section(SECTION.name);
        let required = choices.required || settings.flag("required");
        let totals = Arc::new(Totals { required, ..Totals::default() });
        let timeout = settings.duration("timeout").unwrap_or(Duration::from_secs(TIMEOUT_SECONDS));
        let timeout = timeout.min(Duration::from_secs(24 * 3600));
        let health = |name: String| Arc::new(Health::new(name, totals.clone()));
        let cache = address(settings, "cache", choices.cache.as_deref())?;
        let executor = address(settings, "executor", choices.executor.as_deref())?;
        if required && cache.is_none() && executor.is_none() {
            let problem = Problem::new("a remote is required, but none is set");
            bail!(problem.help("set MLKILN_REMOTE_CACHE, or `cache` in Build.toml's [remote]"));
        }
        let writable = !(choices.read_only || settings.flag("read_only"));
        let (cache, executor) = withhold(file, choices, required, writable, cache, executor)?;
        let farm =
            executor.map(|at| (Arc::new(Grpc::new(&at, timeout)), health(at.to_string()), at));
        let mut remotes = Self { cache: None, farm: None, totals: totals.clone() };
        if let Some(at) = cache {
            let (backend, health): (Arc<dyn Backend>, _) = match (&farm, at.scheme) {
                // One server in both roles is given up once.
                (Some((server, health, same)), _) if *same == at => {
                    (server.clone(), health.clone())
                }
                (_, Scheme::Grpc { .. }) => {
                    (Arc::new(Grpc::new(&at, timeout)), health(at.to_string()))
                }
                (_, Scheme::File) => {
                    let base = if choices.cache.is_some() { Path::new(".") } else { file.root() };
                    let folder = std::path::absolute(base.join(&at.path))?;
                    (
                        Arc::new(Folder(folder.clone())),
                        health(format!("file://{}", folder.display())),
                    )
                }
                _ => {
                    let unusable =
                        |error| Problem::new(format_args!("cannot use the remote {at}: {error}"));
                    (Arc::new(Http::new(&at, timeout).map_err(unusable)?), health(at.to_string()))
                }
            };
            let writable = writable && !at.anonymous;
            let name = health.name.clone();
            let cache = SharedCache::new(backend, health, writable, store);
            store.set_remote(Arc::new(cache.clone()));
            remotes.cache = Some((name, cache));
        }
        if let Some((server, health, at)) = farm {
            remotes.farm = Some((
                at.to_string(),
                Arc::new(Farm::new(server, health, store.clone(), platform(settings))),
            ));
        }
        Ok(remotes)
    }

    /// Makes the shared cache read-only, for a command that only looks.
    pub fn stop_uploads(&self) {
        self.cache.iter().for_each(|(_, cache)| cache.stop_uploads());
    }

    /// Waits for the uploads. Fails if a required server has had a fault.
    pub fn finish(&self) -> Result<()> {
        self.cache.as_ref().map_or(Ok(()), |(_, cache)| cache.finish())
    }

    /// The farm, for a [`Runner`](mlkiln_exec::Runner).
    pub fn executor(&self) -> Option<Arc<dyn Executor>> {
        Some(self.farm.as_ref()?.1.clone())
    }

    /// What has been moved so far; `None` if there is no server.
    pub fn traffic(&self) -> Option<Traffic> {
        (self.cache.is_some() || self.farm.is_some()).then(|| Traffic {
            downloaded_bytes: self.totals.received.load(Relaxed),
            uploaded_bytes: self.totals.sent.load(Relaxed),
            fault: self.totals.first_fault.get().cloned(),
        })
    }

    /// Tries each server that is set, as a build would use it. Gives a sentence on each that works,
    /// and an error for each that does not.
    pub fn check(file: &BuildFile, choices: &Choices, store: &Store) -> Vec<Result<String>> {
        let settings = file.section(SECTION.name);
        let is_set = |chosen: &Option<String>, key| {
            !choices.off
                && chosen.as_deref().or(settings.text(key)).is_some_and(|url| !url.is_empty())
        };
        let off = Some(String::new());
        let also_named = choices.cache.iter().chain(&choices.executor).cloned().collect();
        let strict = Choices { required: true, also_named, ..choices.clone() };
        let cache = is_set(&choices.cache, "cache")
            .then(|| Choices { executor: off.clone(), ..strict.clone() });
        let farm =
            is_set(&choices.executor, "executor").then_some(Choices { cache: off, ..strict });
        let check = |choices: Choices| {
            // A handle of its own keeps the strict cache out of the caller's store.
            let store = Store::open(store.folder())?;
            let remotes = Self::connect(file, &choices, &store)?;
            let checked = match (&remotes.cache, &remotes.farm) {
                (Some((name, cache)), _) => {
                    cache.check(&store).map(|how| format!("the shared cache {name} {how}"))
                }
                (_, Some((name, farm))) => {
                    farm.check().map(|how| format!("the executor {name} {how}"))
                }
                (None, None) => unreachable!("a required remote is set"),
            };
            checked.map_err(|error| {
                remotes.totals.first_fault.get().cloned().map_or(error, anyhow::Error::msg)
            })
        };
        cache.into_iter().chain(farm).map(check).collect()
    }
}

/// Leaves a cache that only the project names without credentials, and drops such an executor. It
/// says how to name them: in a warning, or in an error if the remote is `required`.
fn withhold(
    file: &BuildFile,
    choices: &Choices,
    required: bool,
    writable: bool,
    mut cache: Option<Address>,
    mut executor: Option<Address>,
) -> Result<(Option<Address>, Option<Address>), Problem> {
    let urls = [&choices.cache, &choices.executor].into_iter().flatten().chain(&choices.also_named);
    let chosen: Vec<_> = urls.filter_map(|url| Address::parse(url).ok()).collect();
    let tell = |key: &str, at: &Address, withheld: &str| {
        let fact = format!("the remote {at} is named only by this project, so it gets {withheld}");
        let advice = advice(key, at, file.root());
        if required {
            return Err(Problem::new(fact).help(advice));
        }
        mlkiln_exec::warn(format_args!("{fact}; {advice}"));
        Ok(())
    };
    if let Some(at) = cache.as_ref().filter(|_| choices.cache.is_none())
        && !is_trusted(at, file.root(), &chosen)?
    {
        if executor.as_ref() == Some(at) {
            tell("cache", at, "no credentials, uploads or jobs")?;
            executor = None;
        } else if writable || at.has_credentials() {
            tell("cache", at, "no credentials and no uploads")?;
        }
        cache = cache.map(Address::without_credentials);
    }
    if let Some(at) = executor.as_ref().filter(|_| choices.executor.is_none())
        && !is_trusted(at, file.root(), &chosen)?
    {
        tell("executor", at, "no jobs")?;
        executor = None;
    }
    Ok((cache, executor))
}

fn address(
    settings: &Settings,
    key: &str,
    chosen: Option<&str>,
) -> Result<Option<Address>, Problem> {
    let Some(url) = chosen.or(settings.text(key)).filter(|url| !url.is_empty()) else {
        return Ok(None);
    };
    if chosen.is_none() && url.contains('@') && !url.starts_with("file:") {
        // Pointing at the line would print the password.
        let problem = Problem::new(format_args!("`{key}` in [remote] holds a password"));
        return Err(
            problem.help(format_args!("put the URL in MLKILN_REMOTE_{}", key.to_uppercase()))
        );
    }
    let address = Address::parse(url).and_then(|address| {
        let fits = key != "executor" || matches!(address.scheme, Scheme::Grpc { .. });
        anyhow::ensure!(fits, "it must start with grpc:// or grpcs://");
        Ok(address)
    });
    address.map(Some).map_err(|error| {
        let message = format!("the URL of the remote {key} cannot be used: {error}");
        match chosen {
            Some(_) => Problem::new(message).help(format_args!(
                "it comes from --remote-{key} or MLKILN_REMOTE_{}",
                key.to_uppercase()
            )),
            None => settings.problem(key, message),
        }
    })
}

fn platform(settings: &Settings) -> Platform {
    let mut properties = Vec::new();
    if let Some(table) = settings.table("platform") {
        let property = |name: &str| Property {
            name: name.to_owned(),
            value: table.text(name).unwrap_or_default().to_owned(),
        };
        properties.extend(table.written().map(property));
    }
    properties.sort_by(|a, b| a.name.cmp(&b.name));
    Platform { properties }
}
