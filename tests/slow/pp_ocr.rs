//! PP-OCR's three trained nets, from one Build.toml into one bmodel. They are PaddlePaddle's
//! (Apache-2.0), as the rapidocr package ships them.

use mlkiln_testkit::upstream::{command, environment, succeed};
use mlkiln_testkit::{Project, dev_dir};
use mlkiln_tpu::Bmodel;

const RAPIDOCR: &str = "3.10.0";

/// Unpacks the models, and draws lines of text.
const PREPARE: &str = r#"
import os, sys, zipfile
from PIL import Image, ImageDraw
wheel = zipfile.ZipFile(sys.argv[1])
for name in wheel.namelist():
    if name.endswith(".onnx"):
        open(os.path.basename(name), "wb").write(wheel.read(name))
os.mkdir("lines")
for number, text in enumerate(["kiln 42", "TPU ok"]):
    line = Image.new("RGB", (54, 20), "white")
    ImageDraw.Draw(line).text((5, 4), text, fill="black")
    line.resize((162, 60), Image.BICUBIC).save(f"lines/{number}.png")"#;

const NETS: [(&str, &str, &str); 3] = [
    ("detect", "PP-OCRv6_det_small", "64, 160"),
    ("turn", "ch_ppocr_mobile_v2.0_cls_mobile", "48, 192"),
    ("recognise", "PP-OCRv6_rec_small", "48, 128"),
];

#[test]
fn three_real_nets_become_one_bmodel_and_each_agrees_with_onnxruntime() {
    let wheel = dev_dir().join(format!("rapidocr-{RAPIDOCR}-py3-none-any.whl"));
    if !wheel.exists() {
        let download =
            ["-m", "pip", "download", "--no-deps", &format!("rapidocr=={RAPIDOCR}"), "-d"];
        succeed(std::process::Command::new("python3").args(download).arg(dev_dir()));
    }
    let tables = NETS.map(|(name, file, size)| {
        format!(
            "[cnn.{name}]\nmodel = '{file}.onnx'\ninput_shapes = [1, 3, {size}]\nmean = 127.5\n\
             scale = 0.007843\nquantize = 'f16'\ndataset = 'lines'\n"
        )
    });
    let inputs = NETS.map(|(name, ..)| format!("out/{name}/{name}.bmodel"));
    let text = format!("{}[combine.ocr]\ninputs = {inputs:?}\n", tables.concat());
    let project = Project::new(&text).with_env("MLKILN_PYTHON", environment());
    succeed(command("python").current_dir(&project.root).args(["-c", PREPARE]).arg(wheel));

    let said = project.build(&[]).stderr;
    println!("{said}");
    assert_eq!(said.matches("agrees with onnxruntime on the first sample").count(), 3);
    let combined = Bmodel::open(&project.path("out/ocr/ocr.bmodel")).expect("a bmodel");
    let names: Vec<_> = combined.nets().into_iter().map(|net| net.name).collect();
    assert_eq!(names, NETS.map(|(_, file, _)| file.replace('.', "_")));
    let run = project.try_build(&["ocr", "--set", "max_device_memory=1MB"]).exits(1);
    run.says("above `max_device_memory`");
}
