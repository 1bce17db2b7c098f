//! Which addresses may be sent credentials, results and jobs.
//!
//! Somebody else may have written a project's files, so an address in them counts only once the
//! user has named it too: in a flag, in a variable, or in their own settings.

use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

use mlkiln_plan::Problem;
use serde::Deserialize;

use crate::address::{Address, Scheme};

/// The user's own settings.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct UserSettings {
    /// URLs, each of which stands for itself and all below it.
    #[serde(default)]
    trusted_remotes: Vec<String>,
}

/// Whether the user has named `address`, which the Build.toml in `project` gives. `chosen` are the
/// addresses in flags and variables, each of which stands for its whole server.
pub fn is_trusted(address: &Address, project: &Path, chosen: &[Address]) -> Result<bool, Problem> {
    if address.scheme != Scheme::File {
        let is_chosen = chosen.iter().any(|named| server(named) == server(address));
        return Ok(is_chosen || in_settings()?.iter().any(|named| covers(named, address)));
    }
    let Some(folder) = real_path(&project.join(&address.path)) else { return Ok(false) };
    let lies_in = |outer: &Path| real_path(outer).is_some_and(|outer| folder.starts_with(outer));
    // What goes to a folder of the project stays with the user, unless a link leads out of it.
    if lies_in(project) && !has_links(&folder) {
        return Ok(true);
    }
    let names_folder =
        |named: &Address| named.scheme == Scheme::File && lies_in(named.path.as_ref());
    Ok(in_settings()?.iter().any(names_folder))
}

/// One line on how to name `address`, the `key` of `[remote]` in `project`.
pub fn advice(key: &str, address: &Address, project: &Path) -> String {
    let url = match address.scheme {
        Scheme::File => {
            let folder = project.join(&address.path);
            format!("file://{}", real_path(&folder).unwrap_or(folder).display())
        }
        _ => address.to_string(),
    };
    let file = settings_file().unwrap_or_else(|| "$XDG_CONFIG_HOME/mlkiln/config.toml".into());
    format!(
        "if you trust it, put `trusted_remotes = [{url:?}]` in {}, or name it in --remote-{key} or \
         MLKILN_REMOTE_{}",
        file.display(),
        key.to_uppercase()
    )
}

fn settings_file() -> Option<PathBuf> {
    let chosen = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from);
    let usual = std::env::home_dir().map(|home| home.join(".config"));
    // A relative folder would be looked for in the project.
    let folder = chosen.into_iter().chain(usual).find(|folder| folder.is_absolute())?;
    Some(folder.join("mlkiln/config.toml"))
}

fn in_settings() -> Result<Vec<Address>, Problem> {
    let Some(path) = settings_file() else { return Ok(Vec::new()) };
    let wrong = |cause: &dyn std::fmt::Display| {
        Problem::new(format_args!("cannot use {}: {cause}", path.display()))
            .help("it holds one setting, as in `trusted_remotes = [\"https://host/path\"]`")
    };
    let text = match std::fs::read_to_string(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        other => other.map_err(|error| wrong(&error))?,
    };
    // The whole error would quote the line, which may hold a password.
    let settings: UserSettings = toml::from_str(&text).map_err(|error| wrong(&error.message()))?;
    let parse = |url: &String| match Address::parse(url.trim()) {
        Ok(folder) if folder.scheme == Scheme::File && !folder.path.starts_with('/') => {
            Err(wrong(&"a folder in it must start with file:///"))
        }
        other => other.map_err(|error| wrong(&format_args!("a URL in it is wrong: {error}"))),
    };
    settings.trusted_remotes.iter().map(parse).collect()
}

/// The scheme, host and port, or the bucket. Naming a host with TLS does not name it without.
fn server(address: &Address) -> (Scheme, String) {
    let authority = address.authority.to_lowercase();
    let usual_port = match address.scheme {
        Scheme::Http { tls: true } | Scheme::Grpc { tls: true } => ":443",
        _ => ":80",
    };
    (address.scheme, authority.trim_end_matches(usual_port).to_owned())
}

/// Whether `address` is `named`, or lies below it.
fn covers(named: &Address, address: &Address) -> bool {
    let path = mlkiln_http::unescape(&address.path);
    server(named) == server(address)
        && Path::new(&path).starts_with(mlkiln_http::unescape(&named.path))
        && !path.split(['/', '\\']).any(|part| part == "..")
}

/// Where `path` leads, or would lead once its missing folders were made.
fn real_path(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    let existing = path.ancestors().find(|path| path.symlink_metadata().is_ok())?;
    let missing = path.strip_prefix(existing).ok()?;
    let mut real = existing.canonicalize().ok()?;
    real.extend(missing);
    missing.components().all(|part| part != Component::ParentDir).then_some(real)
}

/// Whether a link is among the folders that hold the entries of the shared cache in `folder`.
fn has_links(folder: &Path) -> bool {
    let mut entries = walkdir::WalkDir::new(folder).max_depth(2).into_iter().flatten();
    entries.any(|entry| entry.path_is_symlink())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_named_url_covers_what_lies_below_it_and_nothing_like_it() {
        let covered =
            |named, url| covers(&Address::parse(named).unwrap(), &Address::parse(url).unwrap());
        for url in ["https://a.test/team", "https://A.test:443/team/", "https://a.test/team/x"] {
            assert!(covered("https://a.test/team", url) && covered("https://a.test", url), "{url}");
        }
        for url in [
            "http://a.test/team",
            "https://a.test:8443/team",
            "https://a.test.b.test/team",
            "https://a.test/team2",
            "https://a.test/team/../other",
            "https://a.test/team/%2e%2e/other",
            "https://a.test",
            "s3://a.test/team",
        ] {
            assert!(!covered("https://a.test/team", url), "{url}");
        }
    }
}
