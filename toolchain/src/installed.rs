//! A package as jobs see it.

use mlkiln_exec::Tool;

/// A tool for jobs to use. It is installed when the first of them runs.
#[derive(Clone, Debug)]
pub struct Installed {
    /// The tool's identity and its root folder.
    pub tool: Tool,
    /// The tool's version; `local` for an existing install that does not say.
    pub version: String,
}
