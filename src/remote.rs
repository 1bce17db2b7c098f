//! The flags that choose a shared cache and a farm.

use clap::Args;
use clap::builder::FalseyValueParser;
use mlkiln_remote::Choices;

#[derive(Args)]
#[command(next_help_heading = "Remote options")]
pub struct RemoteFlags {
    // clap does not read the variable, since `cache gc` must tell it from the flag.
    /// A shared cache: file://, http(s)://, s3:// or grpc(s):// [env: MLKILN_REMOTE_CACHE]
    #[arg(long, global = true, value_name = "URL")]
    remote_cache: Option<String>,
    /// A Remote Execution API server to run commands on: grpc(s)://
    #[arg(
        long,
        global = true,
        value_name = "URL",
        env = "MLKILN_REMOTE_EXECUTOR",
        hide_env_values = true
    )]
    remote_executor: Option<String>,
    /// Upload no results to the shared cache
    #[arg(long, global = true, env = "MLKILN_REMOTE_READ_ONLY", value_parser = FalseyValueParser::new())]
    remote_read_only: bool,
    /// Fail on a server's fault, instead of warning and building without it
    #[arg(long, global = true, env = "MLKILN_REMOTE_REQUIRED", value_parser = FalseyValueParser::new())]
    remote_required: bool,
    /// Use no shared cache and no executor, whatever is set
    #[arg(long, global = true)]
    no_remote: bool,
}

impl RemoteFlags {
    /// The shared cache that the command line itself names.
    pub fn cache_by_flag(&self) -> Option<&str> {
        self.remote_cache.as_deref().filter(|url| !url.is_empty() && !self.no_remote)
    }

    /// The flags as the remotes take them.
    pub fn choices(&self) -> Choices {
        // CI systems set a variable to nothing when they have no value for it.
        let given = |url: &Option<String>| url.clone().filter(|url| !url.is_empty());
        let variable = std::env::var_os("MLKILN_REMOTE_CACHE");
        let variable = variable.map(|url| url.to_string_lossy().into_owned());
        Choices {
            cache: given(&self.remote_cache.clone().or(variable)),
            executor: given(&self.remote_executor),
            read_only: self.remote_read_only,
            required: self.remote_required,
            off: self.no_remote,
            also_named: Vec::new(),
        }
    }
}
