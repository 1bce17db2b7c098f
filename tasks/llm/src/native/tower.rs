//! What the Rust front end needs of `vision_config`, and of the rope settings that go with a tower.

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use crate::converters::Converter;
use crate::native::activation::Activation;
use crate::native::family::{Design, Vision};
use crate::native::json::Object;
use crate::native::language::with_defaults;
use crate::options::Options;

/// Limits far above any real tower's, which keep every product of sizes inside 64 bits.
const MAX_DEPTH: u64 = 1024;
const MAX_WIDTH: u64 = 1 << 16;
const MAX_SIDE: u64 = 256;
const MAX_PATCHES: u64 = 1 << 20;

/// A token of a vision model has a position in time, a row and a column.
pub const POSITION_AXES: u64 = 3;

/// The architecture of a vision tower.
#[derive(Debug)]
pub struct Tower {
    pub design: Design,
    /// The start of its tensors' names.
    pub path: &'static str,
    pub depth: u64,
    pub hidden: u64,
    pub ffn: u64,
    pub heads: u64,
    pub activation: &'static Activation,
    /// The channels, frames, rows and columns of a patch.
    pub patch: [u64; 4],
    /// How many patches become one token.
    pub patches_per_token: u64,
    /// The layers that attend to the whole image, in a design whose other layers attend to windows.
    pub full_attention: Vec<u64>,
    /// The layers whose results also go to the language model, in the order of their mergers.
    pub deepstack: Vec<u64>,
    /// The rows of the learnt table of positions, in a design that has one.
    pub learnt_positions: u64,
    /// `mrope_section`: how many of the language model's rotary frequencies follow each axis of a position.
    pub sections: [u64; 3],
    /// `max_pixels`, unless that is set.
    default_size: [u64; 2],
}

impl Tower {
    /// Reads the tower of the model whose config.json is `config`. `language` holds the settings of its
    /// other half, whose hidden state and heads have these widths.
    pub fn read(
        vision: &Vision,
        config: Object,
        language: Object,
        [language_hidden, head_dim]: [u64; 2],
    ) -> Result<Self> {
        let stated = config.object("vision_config")?.map_or_else(Map::new, |own| own.0.clone());
        let all = with_defaults(&stated, vision.tower_defaults);
        let converter = Converter::find(config.need("model_type", Object::text)?);
        let default_size = converter.context("upstream has no converter for it")?.max_pixels;
        let sections = sections(vision, language, head_dim).context("in its rope settings")?;
        let read = || {
            let json = Object(&all);
            let count = |key, limit| json.need(key, |json, key| json.count(key, limit));
            let (hidden, heads) =
                (count("hidden_size", MAX_WIDTH)?, count("num_heads", MAX_WIDTH)?);
            ensure!(
                hidden % (4 * heads) == 0,
                "a `hidden_size` of {hidden} does not give each of {heads} heads a multiple of 4 values"
            );
            let output = json.count("out_hidden_size", u64::MAX)?.unwrap_or(language_hidden);
            ensure!(
                output == language_hidden,
                "`out_hidden_size` is {output}, but the language model's `hidden_size` is {language_hidden}"
            );
            let (mut full_attention, mut deepstack, mut learnt_positions) = Default::default();
            match vision.design {
                Design::Qwen2_5 => {
                    full_attention = json.need("fullatt_block_indexes", Object::indices)?
                }
                Design::Qwen3 => {
                    deepstack = json.need("deepstack_visual_indexes", Object::indices)?;
                    learnt_positions = count("num_position_embeddings", MAX_PATCHES)?;
                }
            }
            let side = count("patch_size", MAX_SIDE)?;
            let frames = count("temporal_patch_size", MAX_SIDE)?;
            Ok(Self {
                design: vision.design,
                path: vision.path,
                depth: count("depth", MAX_DEPTH)?,
                hidden,
                ffn: count("intermediate_size", MAX_WIDTH)?,
                heads,
                activation: Activation::named(json.need("hidden_act", Object::text)?)?,
                patch: [count("in_channels", MAX_SIDE)?, frames, side, side],
                patches_per_token: count("spatial_merge_size", MAX_SIDE)?.pow(2),
                full_attention,
                deepstack,
                learnt_positions,
                sections,
                default_size,
            })
        };
        read().context("in `vision_config`")
    }

    /// The number of values in a patch.
    pub fn patch_width(&self) -> u64 {
        self.patch.iter().product()
    }

    /// The width of a head.
    pub fn head_dim(&self) -> u64 {
        self.hidden / self.heads
    }

    /// The layers whose results go to the language model besides the last one's, in ascending order.
    pub fn tapped_layers(&self) -> impl Iterator<Item = u64> {
        (0..self.depth).filter(|layer| self.deepstack.contains(layer))
    }

    /// The number of patches in the largest image.
    pub fn patches(&self, options: &Options) -> Result<u64> {
        let [width, height] = options.max_pixels.unwrap_or(self.default_size);
        let (pixels, side) = (width.saturating_mul(height), self.patch[3]);
        let patches = pixels / side.pow(2);
        ensure!(
            (1..=MAX_PATCHES).contains(&patches),
            "a `max_pixels` of {width} x {height} gives {patches} patches, and a tower takes from 1 to {MAX_PATCHES}"
        );
        let step = side * self.patches_per_token.isqrt();
        ensure!(
            patches % self.patches_per_token == 0,
            "a `max_pixels` of {width} x {height} is no whole number of tokens; use multiples of {step}"
        );
        Ok(patches)
    }
}

fn sections(vision: &Vision, language: Object, head_dim: u64) -> Result<[u64; 3]> {
    let ropes = [language.object("rope_scaling")?, language.object("rope_parameters")?];
    let stated = ropes.into_iter().flatten().find(|rope| rope.get("mrope_section").is_some());
    let stated = stated.map(|rope| rope.need("mrope_section", Object::indices)).transpose()?;
    let sections = stated.unwrap_or(vision.default_sections.to_vec());
    let pairs = head_dim / 2;
    // Interleaved sections need not add up: what the rows and columns leave follows the time.
    let fits = |sections: &[u64; 3]| {
        vision.design == Design::Qwen3
            || (!sections.contains(&0) && sections.iter().sum::<u64>() == pairs)
    };
    <[u64; 3]>::try_from(&sections[..]).ok().filter(fits).with_context(|| {
        format!(
            "`mrope_section` is {}, but must be three numbers that share out the {pairs} frequencies of a head",
            Value::from(sections)
        )
    })
}
