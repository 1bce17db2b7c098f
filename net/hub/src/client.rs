//! Requests to the hub: what a revision is, which files it has, and their bytes.
//!
//! The token goes to the configured endpoint only, and into no message.

use std::io::Read;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result, anyhow, bail, ensure};
use mlkiln_http::{Failure, escape, escape_path, is_transient};
use serde::Deserialize;
use ureq::Body;
use ureq::http::{HeaderMap, Response};

use crate::checksum::Checksum;
use crate::environment::Environment;
use crate::hub::Hub;
use crate::listing::{ListedFile, MAX_FILES};
use crate::modelscope::listing as modelscope;
use crate::retry::{Unreachable, asked_wait, retrying};
use crate::spec::is_hex;

/// The largest real answers, a page of 1,000 files, are under 1 MB.
const MAX_ANSWER: u64 = 64 << 20;

pub(crate) struct Client {
    pub env: Environment,
    http: OnceLock<mlkiln_http::Client>,
    /// Whether the hub has refused the token, so that requests go without it.
    token_is_refused: AtomicBool,
}

impl Client {
    pub fn new(env: Environment) -> Client {
        Client { env, http: OnceLock::new(), token_is_refused: AtomicBool::new(false) }
    }

    /// The commit that `revision` names today, and its files.
    pub fn revision(&self, repo: &str, revision: &str) -> Result<(String, Vec<ListedFile>)> {
        match self.env.hub {
            Hub::HuggingFace => {
                let commit = self.resolve(repo, revision)?;
                self.list(repo, &commit).map(|files| (commit, files))
            }
            Hub::ModelScope => {
                let url = modelscope::listing_url(&self.env.endpoint, repo, revision);
                self.json::<modelscope::Listing>(repo, &url)?.0.read(repo, revision)
            }
        }
    }

    /// The files at `commit`.
    pub fn files(&self, repo: &str, commit: &str) -> Result<Vec<ListedFile>> {
        match self.env.hub {
            Hub::HuggingFace => self.list(repo, commit),
            Hub::ModelScope => Ok(self.revision(repo, commit)?.1),
        }
    }

    /// The commit that `revision` names on Hugging Face.
    fn resolve(&self, repo: &str, revision: &str) -> Result<String> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
        }
        let url = format!("{}/api/models/{repo}/revision/{}", self.env.endpoint, escape(revision));
        let (info, _) = self.json::<Info>(repo, &url)?;
        ensure!(is_hex(&info.sha, 40), "the hub gave no commit for {repo}@{revision}");
        Ok(info.sha)
    }

    /// The files at `commit` on Hugging Face.
    fn list(&self, repo: &str, commit: &str) -> Result<Vec<ListedFile>> {
        #[derive(Deserialize)]
        struct Item {
            r#type: String,
            path: String,
            oid: String,
            #[serde(default)]
            size: u64,
            lfs: Option<Large>,
        }
        #[derive(Deserialize)]
        struct Large {
            oid: String,
            size: u64,
        }
        let endpoint = &self.env.endpoint;
        let first = format!("{endpoint}/api/models/{repo}/tree/{commit}");
        let mut url = format!("{first}?recursive=true&expand=false");
        let mut entries = Vec::new();
        let mut seen = 0;
        loop {
            let (items, next) = self.json::<Vec<Item>>(repo, &url)?;
            seen += items.len().max(1);
            ensure!(
                seen <= MAX_FILES,
                "{repo} has over {MAX_FILES} files; download what you need, and name that folder"
            );
            for item in items.into_iter().filter(|item| item.r#type == "file") {
                let (oid, size) = item.lfs.map_or((item.oid, item.size), |lfs| (lfs.oid, lfs.size));
                // A gated repository lists its large files with their hashes masked.
                let checksum = Checksum::from_hex(&oid).with_context(|| {
                    format!("the hub withholds the hash of {}: {}", item.path, self.access(repo))
                })?;
                entries.push(ListedFile::new(item.path, size, checksum)?);
            }
            // Mirrors pass on the hub's own address in this link, so only its query is taken.
            match next.as_deref().and_then(|next| next.split_once('?')) {
                Some((_, query)) => url = format!("{first}?{query}"),
                None => return Ok(entries),
            }
        }
    }

    /// The bytes of a file from `offset` to its end, or to the byte `last`. A server that knows no
    /// ranges sends the whole file, so this also gives where the bytes start.
    pub fn open(
        &self,
        repo: &str,
        commit: &str,
        name: &str,
        offset: u64,
        last: Option<u64>,
    ) -> Result<(u64, impl Read + use<>)> {
        let endpoint = &self.env.endpoint;
        let url = match self.env.hub {
            Hub::HuggingFace => format!("{endpoint}/{repo}/resolve/{commit}/{}", escape_path(name)),
            Hub::ModelScope => modelscope::file_url(endpoint, repo, commit, name),
        };
        let range = match last {
            Some(last) => Some(format!("bytes={offset}-{last}")),
            None => (offset > 0).then(|| format!("bytes={offset}-")),
        };
        let response = self.get(repo, &url, range.as_deref())?;
        let start = if response.status() == 206 { offset } else { 0 };
        Ok((start, response.into_body().into_reader()))
    }

    /// An answer, and the link to its next page.
    fn json<T: for<'a> Deserialize<'a>>(
        &self,
        repo: &str,
        url: &str,
    ) -> Result<(T, Option<String>)> {
        retrying(|| {
            let mut response = self.get(repo, url, None)?;
            let next = header(&response, "link").and_then(next_link).map(str::to_owned);
            let body = response.body_mut().with_config().limit(MAX_ANSWER).read_to_vec();
            let value = serde_json::from_slice(&body.map_err(|error| self.unreachable(error))?)
                .with_context(|| format!("{} does not answer as a model hub does", self.name()))?;
            Ok((value, next))
        })
    }

    fn get(&self, repo: &str, url: &str, range: Option<&str>) -> Result<Response<Body>> {
        ensure!(!self.env.offline, self.env.hub.not_cached());
        let token = self.env.token()?.filter(|_| !self.token_is_refused.load(Relaxed));
        let mut response = self.request(url, range, token.as_deref())?;
        // With a good token, a model that is private or missing is a 404.
        if response.status() == 401 && token.is_some() {
            let is_news = !self.token_is_refused.swap(true, Relaxed);
            response = self.request(url, range, None)?;
            if is_news && response.status().is_success() {
                mlkiln_exec::warn(format_args!("{}; {repo} needs none", self.refused_token()));
            }
        }
        let hub = self.name();
        let status = response.status();
        match (status.as_u16(), header(&response, "x-error-code")) {
            (200 | 206, _) => Ok(response),
            (code, _) if is_transient(code) => {
                let asked_wait = asked_wait(response.headers());
                let cause = if code == 429 { ", which is its rate limit" } else { "" };
                let message = format!("{hub} answered {status}{cause}");
                bail!(Unreachable { message, asked_wait })
            }
            (_, Some("RevisionNotFound")) => {
                bail!("{repo} has no such revision; check what follows `@`, or run `mlkiln update`")
            }
            (_, Some("EntryNotFound")) => bail!("{hub} has no such file"),
            (401 | 403 | 404, _) if self.token_is_refused.load(Relaxed) => {
                bail!("{}; without a token, it answered {status} for {repo}", self.refused_token())
            }
            (407, _) => bail!(
                "the proxy answered {status}; check its login, as in \
                 HTTP_PROXY=http://USER:PASSWORD@HOST:PORT"
            ),
            (_, Some("GatedRepo")) => bail!("{repo} is gated: {}", self.access(repo)),
            (401 | 403 | 404, _) => bail!(
                "{hub} answered {status}; check the name and the revision, and if the model is \
                 private or gated, {}",
                self.access(repo)
            ),
            _ => bail!("{hub} answered {status}"),
        }
    }

    fn request(
        &self,
        url: &str,
        range: Option<&str>,
        token: Option<&str>,
    ) -> Result<Response<Body>> {
        let http = self.http.get_or_init(|| {
            mlkiln_http::Client::new(self.env.timeout, true, |it| it.input_buffer_size(1 << 18))
        });
        let mut headers = HeaderMap::new();
        headers.insert("accept-encoding", "identity".parse()?);
        if let Some(token) = token {
            headers.insert("authorization", format!("Bearer {token}").parse()?);
            if self.env.hub == Hub::ModelScope {
                headers.insert("cookie", format!("m_session_id={token}").parse()?);
            }
        }
        if let Some(range) = range {
            headers.insert("range", range.parse()?);
        }
        http.get(url, headers).map_err(|error| self.unreachable(error))
    }

    fn refused_token(&self) -> String {
        format!(
            "{} refuses your token, which has expired or was revoked: set {} to a new one",
            self.name(),
            self.env.hub.words().token_variable
        )
    }

    pub fn unreachable(&self, failure: impl Into<Failure>) -> anyhow::Error {
        let failure = failure.into();
        let error = failure.to_string().replace(&self.env.endpoint, &self.name());
        let advice = match failure.proxy {
            Some(_) => "; check the proxy's variable, or name the host in NO_PROXY to go direct",
            None => "",
        };
        anyhow!(Unreachable {
            message: format!("cannot reach {}: {error}{advice}", self.name()),
            asked_wait: None
        })
    }

    fn access(&self, repo: &str) -> String {
        let unset =
            if self.env.sends_token { "" } else { ", without HF_HUB_DISABLE_IMPLICIT_TOKEN" };
        let variable = self.env.hub.words().token_variable;
        format!(
            "ask for access to {repo} at {} and set {variable} to your token{unset}",
            self.name()
        )
    }

    fn name(&self) -> String {
        mlkiln_http::redact(&self.env.endpoint)
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn next_link(links: &str) -> Option<&str> {
    let link = links.split('<').find(|link| link.contains("rel=\"next\""))?;
    Some(link.split_once('>')?.0)
}
