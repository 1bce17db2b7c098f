//! The variables that the hub's own client reads, with the same meanings and defaults.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

/// Where the hub and the user's cache of it are.
pub(crate) struct Environment {
    pub endpoint: String,
    pub cache: PathBuf,
    pub offline: bool,
    /// Whether the user lets their token be sent at all.
    pub sends_token: bool,
    pub timeout: Duration,
    token_file: PathBuf,
}

impl Environment {
    pub fn read() -> Result<Environment> {
        let home = path("HF_HOME")
            .or_else(|| Some(path("XDG_CACHE_HOME")?.join("huggingface")))
            .or_else(|| Some(std::env::home_dir()?.join(".cache/huggingface")))
            .context("there is no home folder to keep models in; set HF_HOME")?;
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        ensure!(
            endpoint.starts_with("https://") || endpoint.starts_with("http://"),
            "HF_ENDPOINT must start with https:// or http://"
        );
        let offline = text("HF_HUB_OFFLINE").or_else(|| text("TRANSFORMERS_OFFLINE"));
        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
        Ok(Environment {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: std::path::absolute(cache.unwrap_or_else(|| home.join("hub")))?,
            offline: offline.is_some_and(is_true),
            sends_token: !text("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_true),
            timeout: Duration::from_secs(seconds.unwrap_or(15).clamp(1, 3600)),
            token_file: path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token")),
        })
    }

    /// The token in the environment, else the one that `hf auth login` saved.
    pub fn token(&self) -> Result<Option<String>> {
        if !self.sends_token {
            return Ok(None);
        }
        let token = text("HF_TOKEN")
            .or_else(|| text("HUGGING_FACE_HUB_TOKEN"))
            .or_else(|| std::fs::read_to_string(&self.token_file).ok())
            .map(|token| token.trim().to_owned())
            .filter(|token| !token.is_empty());
        ensure!(
            token.iter().flat_map(|token| token.bytes()).all(|byte| byte.is_ascii_graphic()),
            "the token in HF_TOKEN or {} holds characters that no token has",
            self.token_file.display()
        );
        Ok(token)
    }
}

fn is_true(value: String) -> bool {
    matches!(&*value.to_uppercase(), "1" | "ON" | "YES" | "TRUE")
}

fn text(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The path in a variable, with `~`, `$NAME` and `${NAME}` expanded. An unset name stays as written.
fn path(name: &str) -> Option<PathBuf> {
    let written = std::env::var_os(name).filter(|value| !value.is_empty())?;
    let Some(written) = written.to_str() else { return Some(written.into()) };
    let home = || std::env::home_dir()?.into_os_string().into_string().ok();
    let value = |name: &str| std::env::var(name).ok();
    Some(shellexpand::full_with_context_no_errors(written, home, value).as_ref().into())
}
