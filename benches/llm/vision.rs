//! A vision model of a published shape, with random weights.

use mlkiln_testkit::checkpoint::Model;
use mlkiln_testkit::checkpoint::vision::VisionModel;
use mlkiln_testkit::{Project, upstream};

use crate::builds::{build, start_afresh};
use crate::real_sizes::{
    SEQ_LENGTH, copy, print_header, print_row, require_disk, time_upstream, write,
};

/// The published model of a `family`.
pub fn published(family: &str) -> VisionModel {
    match family {
        "qwen2_5_vl" => VisionModel::qwen2_5_vl_3b(),
        "qwen3_vl" => VisionModel::qwen3_vl_2b(),
        other => panic!("--vision takes qwen2_5_vl or qwen3_vl, not {other}"),
    }
}

/// Times a cold build and a fine-tune beside one run of upstream. Both are of upstream's checkpoint, with
/// the family's default `max_pixels`, and are compared with its bmodel.
pub fn beside_upstream(project: Project, model: &VisionModel) {
    let project = &project.with_env("MLKILN_PYTHON", "/nowhere");
    require_disk(project, &model.checkpoint(), 7.0);
    let tuned = write(project, "tuned", model.checkpoint());
    let (peer, kept) = time_upstream(project, &tuned);
    print_header();
    print_row("llm_convert.py, cold", peer, None);

    let time = |name| {
        // Copying brings the checkpoint into the page cache, where it was for upstream.
        copy(project, &tuned);
        print_row(name, build(project, &tuned, SEQ_LENGTH, &[]), Some(peer));
        upstream::assert_same_model(&project.path("out/m/m.bmodel"), &kept);
    };
    time("empty cache");

    start_afresh(project);
    let base = VisionModel { language: Model { seed: 2, ..model.language }, ..model.clone() };
    build(project, &write(project, "base", base.checkpoint()), SEQ_LENGTH, &[]);
    time("a fine-tune");
    assert!(!project.read("report.json").contains("\"compiled\""), "a fine-tune was compiled");
    print_row("cp of the checkpoint", copy(project, &tuned), Some(peer));
    println!("\nboth bmodels are the same model as upstream's");
}
