//! What each chip can do with a CNN, as tpu_mlir 1.30.2 compiles it.

use anyhow::{Context, Result, bail};
use mlkiln_plan::Settings;

/// A chip, with the number formats and the cores that it has.
#[derive(Debug)]
pub struct Chip {
    pub name: &'static str,
    formats: &'static [&'static str],
    cores: u64,
    /// The extension of its compiled models.
    pub extension: &'static str,
}

pub const BMODEL: &str = "bmodel";
const ALL: &[&str] = &["f32", "f16", "bf16", "int8"];
const NO_IEEE: &[&str] = &["bf16", "int8"];

const fn chip(name: &'static str, formats: &'static [&'static str], cores: u64) -> Chip {
    Chip { name, formats, cores, extension: BMODEL }
}

const fn cv18xx(name: &'static str) -> Chip {
    Chip { extension: "cvimodel", ..chip(name, NO_IEEE, 1) }
}

const CHIPS: &[Chip] = &[
    chip("bm1684x", ALL, 1),
    chip("bm1688", ALL, 2),
    chip("cv186x", ALL, 1),
    chip("bm1684x2", ALL, 4),
    chip("bm1690", ALL, 8),
    chip("bm1690e", ALL, 4),
    chip("bm1684", &["f32", "int8"], 1),
    chip("cv184x", NO_IEEE, 1),
    cv18xx("cv183x"),
    cv18xx("cv182x"),
    cv18xx("cv181x"),
    cv18xx("cv180x"),
];

pub const CHIP_NAMES: [&str; CHIPS.len()] = {
    let mut names = [""; CHIPS.len()];
    let mut index = 0;
    while index < CHIPS.len() {
        names[index] = CHIPS[index].name;
        index += 1;
    }
    names
};

impl Chip {
    /// The formats that single layers of an int8 model can be raised to, the most exact first.
    pub fn raised_formats(&self) -> &'static [&'static str] {
        match (self.formats.contains(&"f16"), self.formats.contains(&"bf16")) {
            (true, _) => &["F16", "BF16"],
            (false, true) => &["BF16"],
            (false, false) => &["F32"],
        }
    }

    /// The target's chip, unless it cannot do what the other settings ask.
    pub fn read(settings: &Settings) -> Result<&'static Self> {
        let found = CHIPS.iter().find(|chip| Some(chip.name) == settings.text("chip"));
        let chip @ Self { name, formats, cores, .. } = found.context("the chip is unknown")?;
        let quantize = settings.text("quantize").unwrap_or_default();
        if !formats.contains(&quantize) {
            let message = format!("the chip {name} cannot run {quantize} models");
            let choices = formats.join("\" or \"");
            let problem = settings.problem("quantize", message);
            bail!(problem.help(format_args!("set `quantize` to \"{choices}\" for it")));
        }
        if settings.integer("num_core") > Some(*cores) {
            let message = format!("`num_core` can be at most {cores} on {name}");
            bail!(settings.problem("num_core", message));
        }
        if chip.extension != BMODEL && settings.integers("batch_sizes").len() > 1 {
            let message =
                format!("a {} for {name} cannot hold several batch sizes", chip.extension);
            let problem = settings.problem("batch_sizes", message);
            bail!(problem.help("make a target of each, with `matrix`"));
        }
        if chip.extension != BMODEL && settings.has("max_device_memory") {
            let message = format!("the device memory of a {} is not known", chip.extension);
            bail!(settings.problem("max_device_memory", message).help("remove the key"));
        }
        if *formats == NO_IEEE && quantize == "int8" && settings.flag("asymmetric") {
            bail!(settings.problem("asymmetric", format_args!("{name} has only symmetric int8")));
        }
        Ok(chip)
    }
}
