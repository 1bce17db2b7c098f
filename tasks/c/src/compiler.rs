//! The C compiler: finding it, identifying it by content, and its flags.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use mlkiln_cache::CacheKey;
use mlkiln_exec::{Command, Job, Tool, find_program};
use mlkiln_graph::Node;
use mlkiln_plan::{Planner, Settings};

use crate::{Profile, coral};

/// The source and the executable of the program around a model. No target's files have these names.
pub const HARNESS: &str = ".harness.c";
pub const PROGRAM: &str = ".program";

/// The programs that a compiler's driver runs.
const PARTS: [&str; 4] = ["cc1", "as", "ld", "ar"];

impl Profile {
    pub(crate) fn compiler(self) -> &'static str {
        if self == Self::Coral { coral::COMPILER } else { "cc" }
    }

    /// Nothing here depends on the machine: the host profile picks its vector width when it runs.
    pub(crate) fn flags(self) -> &'static [&'static str] {
        match self {
            Self::Portable => &["-std=c99", "-O2", "-fPIC", "-fno-math-errno"],
            Self::Host => &["-std=c99", "-O3", "-fPIC", "-fno-math-errno", "-fno-trapping-math"],
            Self::Coral => coral::FLAGS,
        }
    }

    /// What compiling and linking the harness needs besides.
    pub(crate) fn program_flags(self) -> &'static [&'static str] {
        match self {
            Self::Coral => &["-static", "-Wl,--no-warn-rwx-segments"],
            _ => &["-D_POSIX_C_SOURCE=200112L", "-lm"],
        }
    }
}

struct Part {
    tool: Tool,
    /// It is called by its bare name, so a job must have it on PATH.
    on_path: bool,
}

/// A compiler with a target's flags.
#[derive(Clone)]
pub struct Compiler {
    /// The driver, then those of its parts that exist.
    tools: Arc<Vec<Part>>,
    flags: Vec<String>,
}

impl Compiler {
    pub fn find(planner: &Planner, settings: &Settings, profile: Profile) -> Result<Self> {
        let name = settings.text("compiler").unwrap_or(profile.compiler());
        let path = match name.contains('/') {
            true => Some(planner.path(settings, "compiler", name)?).filter(|path| path.is_file()),
            false => find_program(name),
        };
        let Some(path) = path else {
            let package = if profile == Profile::Coral { "gcc-riscv64-unknown-elf" } else { "gcc" };
            bail!(
                "the C compiler `{name}` was not found\non Debian and Ubuntu, run `apt install {package}`; \
                 or name one with `compiler`; `build = \"source\"` without `check` needs none"
            );
        };
        let tools = planner.shared(&path.to_string_lossy(), || identify(planner, &path))?;
        let flags = profile.flags().iter().copied().chain(settings.texts("flags"));
        Ok(Self { tools, flags: flags.map(Into::into).collect() })
    }

    /// Keys `node` on the compiler and the flags.
    pub fn declare(&self, node: Node) -> Node {
        self.tools
            .iter()
            .map(|part| &part.tool)
            .fold(node, Node::tool)
            .setting("flags", shell_words::join(&self.flags))
    }

    pub fn job(&self) -> Job<'static> {
        let mut job = Job::default();
        for Part { tool, on_path } in self.tools.iter() {
            if *on_path { &mut job.programs } else { &mut job.tools }.push(tool.clone());
        }
        job
    }

    pub fn command(&self) -> Command {
        Command::new(self.tools[0].tool.path("")).args(&self.flags)
    }
}

/// The driver alone changes too rarely to stand for the compiler, so it is asked for its parts.
fn identify(planner: &Planner, driver: &Path) -> Result<Vec<Part>> {
    let mut tools =
        vec![Part { tool: Tool::program("cc", driver, planner.files())?, on_path: false }];
    let ask = |part: &str| {
        let mut command = std::process::Command::new(driver);
        let output = command.arg(format!("-print-prog-name={part}")).output();
        let output = output.with_context(|| format!("cannot run {}", driver.display()))?;
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    };
    let key =
        CacheKey::of("c compiler parts 1", &(driver.to_string_lossy(), tools[0].tool.digest()));
    let places: Vec<String> = planner.store().memo(key, || PARTS.into_iter().map(ask).collect())?;
    for (part, place) in PARTS.into_iter().zip(places) {
        let path =
            if place.contains('/') { Some(PathBuf::from(&place)) } else { find_program(&place) };
        if let Some(path) = path.filter(|path| path.is_file()) {
            let on_path = part == "ar" || !place.contains('/');
            tools.push(Part { tool: Tool::program(part, &path, planner.files())?, on_path });
        }
    }
    Ok(tools)
}
