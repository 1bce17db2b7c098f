//! `.pt2` files: loading runs none of their code, and their C is held against torch.

use mlkiln_testkit::upstream::{self, succeed};
use mlkiln_testkit::{Project, repository};

#[test]
fn an_export_is_checked_against_torch_and_one_with_code_needs_trust() {
    let project = Project::new(
        "[c.m]\nmodel = 'net.pt2'\ninput_shapes = [[5, 8], [5]]\nflags = ['-O0', '-include', 'fault.h']
         [lower.code]\nmodel = 'pickle.pt2'\nto = 'torch'",
    );
    let project = project.with_env("MLKILN_PYTHON", upstream::environment());
    let mark = project.outside("mark");
    let mut write = upstream::command("python");
    write.arg("-B").arg(repository().join("tests/lowering/exports.py")).arg(&mark);
    write.env("PYTHONPATH", repository().join("steps/import/src/python"));
    succeed(write.current_dir(&project.root));

    project.try_build(&["code"]).exits(1).says("set `trust_remote_code = true`");
    assert!(!mark.exists());
    project.try_build(&["code", "--set", "trust_remote_code=true"]);
    assert!(mark.exists());

    project.write("fault.h", "");
    assert_eq!(project.build(&["m"]).node("m:check")["status"], "ran");
    project.write("fault.h", "#include <math.h>\n#define expf exp2f\n");
    project.try_build(&["m"]).exits(1).says("output 0 differs from torch's");
}
