//! `--timings`: a picture of one build, as a page and as a Chrome trace.

mod page;
mod picture;
mod savings;
mod trace;

use std::path::Path;

use anyhow::Result;
use mlkiln_cache::write_for_user;
use mlkiln_graph::Visit;

/// The page's name in `out/`.
pub const PAGE: &str = "mlkiln-timings.html";
/// The trace's name in `out/`.
pub const TRACE: &str = "mlkiln-trace.json";

/// Writes the page to `page`, and the trace beside it.
pub fn write(page: &Path, visits: &[Visit], seconds: f32) -> Result<()> {
    let trace = if page.ends_with(PAGE) {
        page.with_file_name(TRACE)
    } else {
        page.with_extension("trace.json")
    };
    write_for_user(page, page::render(visits, seconds)?.as_bytes())?;
    // Nothing belongs beside a pipe or a device.
    if !page.is_file() {
        return Ok(());
    }
    write_for_user(&trace, &serde_json::to_vec(&trace::events(visits))?)?;
    mlkiln_exec::status("Timings", format_args!("{} and {}", page.display(), trace.display()));
    Ok(())
}
