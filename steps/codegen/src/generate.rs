//! The generator as a function: text in, files out.

use anyhow::{Result, anyhow, ensure};

use crate::emit::emit;
use crate::interface::Generated;
use crate::lower::{is_supported, lower};
use crate::options::Options;

/// Room for the deepest nesting that the limits allow, whatever thread asks.
const STACK: usize = 256 << 20;

/// Turns StableHLO text into C. Faults of the module are [`Diagnostics`](mlkiln_stablehlo::Diagnostics).
pub fn generate(text: impl AsRef<[u8]> + Send, options: &Options) -> Result<Generated> {
    let usable = |c: char| !c.is_control() && !"\"'\\/?".contains(c);
    ensure!(options.name.chars().all(usable), "{:?} cannot be the name of a C file", options.name);
    let work = move || {
        let module = mlkiln_stablehlo::parse(text.as_ref(), is_supported)?;
        drop(text);
        let program = lower(&module, options)?;
        drop(module);
        emit(&program, options)
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK).spawn_scoped(scope, work)?;
        thread.join().map_err(|_| anyhow!("the C generator failed; this is a bug in mlkiln"))?
    })
}
