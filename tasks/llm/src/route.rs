//! Which front end converts a model.

use anyhow::{Result, bail};
use mlkiln_plan::{Planner, Settings};

use crate::checkpoint::Checkpoint;
use crate::converters::Converter;
use crate::options::{Frontend, Options};

/// The version of tpu_mlir whose converters the Rust front end is tested to agree with.
pub const PROVEN_VERSION: &str = "1.30.2";

/// The first major and minor version of tpu_mlir that has all that the bridge imports.
const OLDEST_BRIDGED: [u32; 2] = [1, 30];

/// Refuses a version in `[toolchain]` that the bridge cannot drive, before it is downloaded.
pub fn check_version(planner: &Planner, options: &Options) -> Result<()> {
    let toolchain = planner.section(mlkiln_toolchain::SECTION.name);
    let version = toolchain.text("tpu_mlir").unwrap_or(PROVEN_VERSION);
    let numbers: Result<Vec<u32>, _> = version.split('.').map(str::parse).collect();
    if options.frontend != Frontend::Native && numbers.is_ok_and(|it| it[..] < OLDEST_BRIDGED[..]) {
        let message = format_args!("mlkiln cannot drive the converters of tpu_mlir {version}");
        bail!(toolchain.problem("tpu_mlir", message).help(format_args!(
            "use {PROVEN_VERSION}; or, for a family of the Rust front end, try frontend = \"native\""
        )));
    }
    Ok(())
}

/// Fails if nothing can convert the checkpoint's family, before any Python is installed.
pub fn check_family(
    settings: &Settings,
    options: &Options,
    checkpoint: &Checkpoint,
    toolchain: &str,
) -> Result<()> {
    let Some(model_type) = checkpoint.model_type().filter(|_| toolchain == PROVEN_VERSION) else {
        return Ok(());
    };
    if let Some(fault) = converter_for(settings, model_type, options.max_pixels)?.fault {
        let message = format_args!(
            "the converter of tpu_mlir {PROVEN_VERSION} is wrong for model_type {model_type:?}: {fault}"
        );
        bail!(settings.problem("model", message).help(
            "no setting builds it, not even runtime = \"own\"; docs/families.md lists the families that work"
        ));
    }
    Ok(())
}

/// Why the bridge converts a model that has this `obstacle` for the Rust front end, if it does.
pub fn why_bridged(
    settings: &Settings,
    options: &Options,
    obstacle: Option<String>,
    toolchain: &str,
) -> Result<Option<String>> {
    match (options.frontend, obstacle) {
        (Frontend::Native, Some(obstacle)) => {
            let message = format_args!("the Rust front end cannot convert {obstacle}");
            bail!(
                settings
                    .problem("frontend", message)
                    .help("remove `frontend`, and upstream's converter is used")
            )
        }
        (Frontend::Native, None) => Ok(None),
        (Frontend::Upstream, _) => Ok(Some("frontend = \"upstream\"".to_owned())),
        (Frontend::Auto, None) if toolchain != PROVEN_VERSION => {
            Ok(Some(format!("tpu_mlir {toolchain}")))
        }
        (Frontend::Auto, obstacle) => Ok(obstacle),
    }
}

/// The converter of [`PROVEN_VERSION`] for a family, which must take images of `max_pixels`.
pub fn converter_for(
    settings: &Settings,
    model_type: &str,
    max_pixels: Option<[u64; 2]>,
) -> Result<&'static Converter> {
    let Some(converter) = Converter::find(model_type) else {
        let mut known: Vec<_> = Converter::all().flat_map(|row| row.model_types).copied().collect();
        known.sort_unstable();
        let message =
            format_args!("tpu_mlir {PROVEN_VERSION} cannot convert model_type {model_type:?}");
        bail!(
            settings.problem("model", message).help(format_args!("it knows {}", known.join(", ")))
        );
    };
    let size @ [width, height] = max_pixels.unwrap_or(converter.max_pixels);
    if !converter.fits(size) {
        let step = converter.pixel_multiple;
        let message = format_args!(
            "{model_type} needs the area of `max_pixels` to be a multiple of {step} x {step}, and {width} x {height} is not"
        );
        let nearest = converter.nearest_fit(size);
        bail!(
            settings
                .problem("max_pixels", message)
                .help(format_args!("write max_pixels = {nearest:?}"))
        );
    }
    Ok(converter)
}
