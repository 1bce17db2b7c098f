//! The converters of tpu_mlir [`PROVEN_VERSION`](crate::route::PROVEN_VERSION), as a table, so that much can be
//! said of a model before any Python is installed. A test holds it to upstream's own.

/// A class of upstream's that converts some families.
#[derive(Debug)]
pub struct Converter {
    /// The values of `model_type` that it takes.
    pub model_types: &'static [&'static str],
    /// The name of the class, and of its module.
    pub class: &'static str,
    /// The pieces that it can make besides those of a language model.
    pub towers: &'static [&'static str],
    /// What `max_pixels` is unless it is set.
    pub max_pixels: [u64; 2],
    /// An image's area must be a multiple of this number's square.
    pub pixel_multiple: u64,
    /// Whether it is `dynamic` whatever the settings say.
    pub always_dynamic: bool,
    /// Why no checkpoint comes out of it as the same model, if that is so.
    pub fault: Option<&'static str>,
}

const VIT: &[&str] = &["vit"];

const fn row(
    model_types: &'static [&'static str],
    class: &'static str,
    towers: &'static [&'static str],
) -> Converter {
    Converter {
        model_types,
        class,
        towers,
        max_pixels: [768, 768],
        pixel_multiple: 1,
        always_dynamic: false,
        fault: None,
    }
}

/// Every converter, in the order of upstream's table.
#[rustfmt::skip]
pub const CONVERTERS: &[Converter] = &[
    row(&["qwen3", "qwen2", "llama", "minicpm", "qwen2_moe"], "LlmConverter", &[]),
    row(&["mllama"], "Llama3_2VConverter", VIT),
    row(&["chatglm"], "Chatglm3Converter", &[]),
    row(&["phi3"], "Phi3Converter", &[]),
    row(&["qwen2_vl"], "Qwen2VLConverter", VIT).multiple(28),
    row(&["qwen2_5_vl"], "Qwen2_5VLConverter", VIT).multiple(28).pixels(672, 896),
    row(&["qwen3_vl"], "Qwen3VLConverter", &["vit", "add"]).multiple(32),
    row(&["qwen3_5", "qwen3_5_moe"], "Qwen3_5Converter", VIT).multiple(32).dynamic(),
    row(&["qwen2_5_omni"], "Qwen2_5OConverter", &["vit", "audio"]),
    row(&["qwen3_asr"], "Qwen3AsrConverter", &["audio"]),
    row(&["internvl_chat"], "InternVL3Converter", VIT),
    row(&["gemma3"], "Gemma3Converter", VIT),
    row(&["gemma4"], "Gemma4Converter", &["vit_image", "vit_video", "audio"]),
    row(&["glm4v"], "GLM4VConverter", VIT).multiple(28),
    row(&["minicpmv"], "MiniCPMV4Converter", VIT).multiple(28).pixels(980, 980),
    row(&["minicpmv4_6"], "MiniCPMV4_6Converter", &["vit_4x", "vit_16x"]).multiple(56).pixels(448, 448).dynamic(),
    row(&["janus"], "JanusConverter", VIT),
    row(&["paddleocr_vl"], "PaddleOCRVLConverter", VIT),
    row(&["lfm2_vl"], "LFM2VLConverter", VIT)
        .faulty("its convolution blocks are not valid, and its attention leaves out the new token"),
    row(&["locateanything"], "LocateAnythingConverter", VIT).multiple(28).pixels(896, 896),
    row(&["falcon_perception"], "FalconPerceptionConverter", &["coord_head", "size_head", "seg_head", "mask_head", "coord_encoder", "size_encoder", "anyup"]).multiple(16).pixels(256, 256),
    row(&["step_robotics"], "Step3VLConverter", &["vit_global", "vit_patch"]).pixels(728, 728),
    row(&["unlimited-ocr", "unlimitedocr", "deepseek2-ocr", "deepseek2ocr"], "UnlimitedOCRConverter", VIT)
        .faulty("its vision tower lacks the windows and the relative positions of SAM's attention"),
];

/// The families that upstream does not know, and that the bridge fits to one of its converters.
const ADAPTED: &[Converter] = &[
    row(&["mistral", "qwen3_moe"], "LlmConverter", &[]),
    row(&["gemma3_text"], "Gemma3Converter", &[]),
    row(&["multi_modality"], "JanusConverter", VIT),
];

impl Converter {
    /// Upstream's converters, then the adapted ones.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        CONVERTERS.iter().chain(ADAPTED)
    }

    /// The converter for a `model_type`.
    pub fn find(model_type: &str) -> Option<&'static Self> {
        Self::all().find(|converter| converter.model_types.contains(&model_type))
    }

    /// Whether it makes a tower for images.
    pub fn sees(&self) -> bool {
        self.towers.iter().any(|tower| *tower != "audio")
    }

    /// Whether it makes a tower for sound.
    pub fn hears(&self) -> bool {
        self.towers.contains(&"audio")
    }

    /// Whether it takes images of this size.
    pub fn fits(&self, [width, height]: [u64; 2]) -> bool {
        width.checked_mul(height).is_some_and(|area| area % self.pixel_multiple.pow(2) == 0)
    }

    /// The nearest size that it takes, whose sides are whole patches.
    pub fn nearest_fit(&self, size: [u64; 2]) -> [u64; 2] {
        let step = self.pixel_multiple;
        size.map(|side| (side.saturating_add(step / 2) / step).max(1) * step)
    }

    const fn multiple(self, pixel_multiple: u64) -> Self {
        Self { pixel_multiple, ..self }
    }

    const fn pixels(self, width: u64, height: u64) -> Self {
        Self { max_pixels: [width, height], ..self }
    }

    const fn faulty(self, fault: &'static str) -> Self {
        Self { fault: Some(fault), ..self }
    }

    const fn dynamic(self) -> Self {
        Self { always_dynamic: true, ..self }
    }
}
