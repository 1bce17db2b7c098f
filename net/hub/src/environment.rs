//! The variables that a hub's own client reads, with the same meanings and defaults.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::hub::Hub;

/// How long a request may make no progress, unless the user says otherwise.
const TIMEOUT_SECONDS: u64 = 15;

/// Where the hub and the user's cache of it are.
pub(crate) struct Environment {
    pub hub: Hub,
    pub endpoint: String,
    pub cache: PathBuf,
    pub offline: bool,
    /// Whether the user lets their token be sent at all.
    pub sends_token: bool,
    pub timeout: Duration,
    token_file: Option<PathBuf>,
}

impl Environment {
    pub fn read(hub: Hub) -> Result<Environment> {
        match hub {
            Hub::HuggingFace => Self::of_hugging_face(),
            Hub::ModelScope => Self::of_model_scope(),
        }
    }

    fn of_model_scope() -> Result<Environment> {
        let cache = path("MODELSCOPE_CACHE")
            .or_else(|| Some(std::env::home_dir()?.join(".cache/modelscope")))
            .context("there is no home folder to keep models in; set MODELSCOPE_CACHE")?;
        let named = text("MODELSCOPE_ENDPOINT").or_else(|| text("MODELSCOPE_DOMAIN"));
        let endpoint = named.as_deref().unwrap_or("modelscope.cn").trim().trim_end_matches('/');
        let scheme = if endpoint.contains("://") { "" } else { "https://" };
        Ok(Environment {
            hub: Hub::ModelScope,
            endpoint: format!("{scheme}{endpoint}"),
            cache: std::path::absolute(cache)?,
            offline: text(Hub::ModelScope.words().offline_variable).is_some_and(is_true),
            sends_token: true,
            timeout: Duration::from_secs(TIMEOUT_SECONDS),
            token_file: None,
        })
    }

    fn of_hugging_face() -> Result<Environment> {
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
            hub: Hub::HuggingFace,
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: std::path::absolute(cache.unwrap_or_else(|| home.join("hub")))?,
            offline: offline.is_some_and(is_true),
            sends_token: !text("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_true),
            timeout: Duration::from_secs(seconds.unwrap_or(TIMEOUT_SECONDS).clamp(1, 3600)),
            token_file: Some(path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"))),
        })
    }

    /// The token in the environment, else the one that `hf auth login` saved.
    pub fn token(&self) -> Result<Option<String>> {
        if !self.sends_token {
            return Ok(None);
        }
        let variable = self.hub.words().token_variable;
        let older = || text("HUGGING_FACE_HUB_TOKEN").filter(|_| self.hub == Hub::HuggingFace);
        let token = text(variable)
            .or_else(older)
            .or_else(|| std::fs::read_to_string(self.token_file.as_ref()?).ok())
            .map(|token| token.trim().to_owned())
            .filter(|token| !token.is_empty());
        ensure!(
            token.iter().flat_map(|token| token.bytes()).all(|byte| byte.is_ascii_graphic()),
            "the token in {variable}{} holds characters that no token has",
            self.token_file
                .iter()
                .map(|file| format!(" or {}", file.display()))
                .collect::<String>()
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
