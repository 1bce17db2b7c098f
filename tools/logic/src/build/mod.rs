//! Works out a crate's digests, in its build script.

mod locked;
mod tokens;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use self::locked::Locked;
use self::tokens::Code;

/// Our crates that are in no digest. They move bytes and keys about, and never shape an output.
pub const ENGINE: &[&str] = &[
    "mlkiln_cache",
    "mlkiln_exec",
    "mlkiln_graph",
    "mlkiln_http",
    "mlkiln_hub",
    "mlkiln_logic",
    "mlkiln_observe",
    "mlkiln_plan",
    "mlkiln_remote",
    "mlkiln_toolchain",
];

/// A `logic.toml`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Declarations {
    digest: BTreeMap<String, Declaration>,
    /// Files and folders that are in no digest, each with the reason.
    #[serde(default)]
    exempt: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Declaration {
    about: String,
    #[serde(default)]
    without: Vec<String>,
    #[serde(default)]
    uses: Vec<String>,
    #[serde(default)]
    crates: Vec<String>,
}

/// The whole of a build script: writes the constants that `include_digests!` includes.
pub fn write_digests() -> Result<()> {
    let folder = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?);
    for path in [folder.join("src"), folder.join("logic.toml"), Locked::file_for(&folder)?] {
        println!("cargo::rerun-if-changed={}", path.display());
    }
    let constants = constants(&folder, &env::var("CARGO_PKG_NAME")?)?;
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("logic.rs"), constants)?)
}

/// The Rust text of the constants for the crate `package`, which lies in `folder`.
pub fn constants(folder: &Path, package: &str) -> Result<String> {
    let declarations: Declarations =
        toml::from_str(&fs::read_to_string(folder.join("logic.toml"))?)?;
    let mut files = read_sources(folder)?;
    let without = declarations.digest.values().flat_map(|declaration| &declaration.without);
    for named in without.chain(declarations.exempt.keys()) {
        let exists = files.keys().any(|path| path.starts_with(named));
        ensure!(exists, "logic.toml names {named}, which does not exist");
    }
    for (named, reason) in &declarations.exempt {
        ensure!(!reason.trim().is_empty(), "logic.toml gives no reason why {named} is exempt");
        files.retain(|path, _| !path.starts_with(named));
    }
    for path in files.keys() {
        ensure!(
            declarations.digest.values().any(|declaration| declaration.covers(path)),
            "{} is in no digest; add it to one in logic.toml, or to [exempt] with the reason",
            path.display()
        );
    }

    let locked = Locked::read(folder, package)?;
    let mut text = String::new();
    for (name, declaration) in &declarations.digest {
        let own = declaration.digest(&files, &locked).with_context(|| format!("digest {name}"))?;
        let uses = declaration.uses.join(", ");
        writeln!(text, "#[doc = {:?}]", declaration.about)?;
        writeln!(text, "pub const {name}: mlkiln_logic::Logic =")?;
        writeln!(text, "    mlkiln_logic::Logic {{ own: {own:?}, uses: &[{uses}] }};")?;
    }
    Ok(text)
}

impl Declaration {
    fn covers(&self, path: &Path) -> bool {
        !self.without.iter().any(|left_out| path.starts_with(left_out))
    }

    fn digest(&self, files: &BTreeMap<PathBuf, Code>, locked: &Locked) -> Result<[u8; 32]> {
        let mut hasher = blake3::Hasher::new();
        let mut add = |bytes: &[u8]| _ = hasher.update(blake3::hash(bytes).as_bytes());
        let mut path_roots = BTreeSet::new();
        for (path, code) in files.iter().filter(|(path, _)| self.covers(path)) {
            add(path.as_os_str().as_encoded_bytes());
            add(&code.bytes);
            path_roots.extend(code.path_roots.iter().map(String::as_str));
        }
        for ours in path_roots.iter().filter(|root| root.starts_with("mlkiln_")) {
            let prefix = format!("{ours}::");
            ensure!(
                ENGINE.contains(ours) || self.uses.iter().any(|used| used.starts_with(&prefix)),
                "its code calls {ours}; name a digest of that crate in `uses`"
            );
        }
        for version in path_roots.iter().filter_map(|root| locked.direct(root)) {
            add(version.as_bytes());
        }
        for name in &self.crates {
            add(locked.indirect(name)?.as_bytes());
        }
        Ok(hasher.finalize().into())
    }
}

/// The files below `src/` by their paths in the crate, without tests and without what editors and
/// Python leave there.
fn read_sources(folder: &Path) -> Result<BTreeMap<PathBuf, Code>> {
    let is_source = |entry: &walkdir::DirEntry| {
        let name = entry.file_name().to_string_lossy();
        !name.starts_with('.') && !["tests", "tests.rs", "__pycache__"].contains(&&*name)
    };
    let mut files = BTreeMap::new();
    for entry in walkdir::WalkDir::new(folder.join("src")).into_iter().filter_entry(is_source) {
        let path = entry?.into_path();
        if path.is_file() {
            let code = Code::read(&path).with_context(|| format!("{}", path.display()))?;
            files.insert(path.strip_prefix(folder)?.to_owned(), code);
        }
    }
    Ok(files)
}

#[cfg(test)]
mod tests;
