//! A zoo of models as C with the `host` profile, beside onnxruntime, each on one thread.
//!
//! `cargo bench --bench c [-- NAME...]`. A name may also be any classifier of torchvision, and may
//! end in `_qdq`, `_qlinear` or `_dynamic` for its 8-bit form. Needs upstream's Python to export the
//! models, which are kept between runs. benches/c/zoo.py does the measuring.

#![allow(clippy::unwrap_used)]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use mlkiln_testkit::upstream::{self, succeed};
use mlkiln_testkit::{binary, dev_dir, onnx, repository, toolchain_dir};

#[rustfmt::skip]
const ZOO: &[&str] = &[
    "resnet18", "mobilenet_v2", "mobilenet_v3_large", "efficientnet_b0", "regnet_x_400mf",
    "shufflenet_v2_x1_0", "yolov8n", "ocr_det", "ocr_rec", "ocr_cls", "magika", "whisper_encoder",
    "minilm", "squeezenet1_1", "densenet121", "convnext_tiny", "vit_tiny", "unet", "lstm", "ds_cnn",
    "mobilenet_v2_qdq", "resnet18_qlinear", "minilm_dynamic", "ds_cnn_qdq",
];

fn main() {
    let asked: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let names = if asked.is_empty() { ZOO.to_vec() } else { asked.iter().map(|s| &**s).collect() };
    let makers = ["networks.py", "quantise.py"].map(|name| fs::read(script(name)).unwrap());
    let folder = dev_dir().join(format!("zoo-{:.16}", blake3::hash(&makers.concat()).to_hex()));
    fs::create_dir_all(&folder).unwrap();
    names.iter().for_each(|name| drop(model(&folder, name)));

    let cache = tempfile::tempdir().unwrap();
    let mut measure = onnx::python();
    measure.arg(script("zoo.py")).arg(binary()).arg(&folder).args(names);
    measure.env("MLKILN_CACHE_DIR", cache.path()).env("MLKILN_TOOLCHAIN_DIR", toolchain_dir());
    measure.env("PYTHONPATH", repository().join("steps/import/src/python"));
    assert!(measure.stdout(Stdio::inherit()).status().unwrap().success());
}

fn script(name: &str) -> PathBuf {
    repository().join("benches/c").join(name)
}

/// The ONNX file of the model `name` in `folder`, which is made if it is not there.
fn model(folder: &Path, name: &str) -> PathBuf {
    let file = folder.join(format!("{name}.onnx"));
    if file.exists() {
        return file;
    }
    let partial = folder.join("partial.onnx");
    match name.rsplit_once('_') {
        Some((float, form @ ("qdq" | "qlinear" | "dynamic"))) => {
            let float = model(folder, float);
            succeed(onnx::python().arg(script("quantise.py")).arg(form).arg(float).arg(&partial));
        }
        _ => {
            let mut export = upstream::command("python");
            succeed(export.arg("-B").arg(script("networks.py")).arg(name).arg(&partial));
        }
    }
    fs::rename(partial, &file).unwrap();
    file
}
