//! `eval` and its limits for `[c]`.

use mlkiln_testkit::Project;

use crate::models::{python, write_onnx};

#[test]
fn c_is_measured_on_samples_and_held_to_its_limits() {
    let project = Project::new(
        "[c.m]\nmodel = 'net.onnx'\nflags = ['-O0', '-include', 'fault.h']\ncheck = false\n\
         eval = { dataset = 'samples', labels = 'labels.csv', min_top1 = 1 }",
    );
    write_onnx(&project, "net.onnx", 18, "g (float[1,3] x) => (float[1,3] y) { y = Sin(x) }");
    project.write("samples/notes.txt", "no sample");
    python(&project, "for n in range(3): np.save(f'samples/{n}', np.eye(3)[n])");
    project.write("labels.csv", "file,class\r\n0.npy,0\r\n1.npy,1\r\n2.npy,0\r\n");
    // The fault: the C calls sinf, and gets cosf.
    project.write("fault.h", "#include <math.h>\n#define sinf cosf\n");
    project
        .try_build(&[])
        .exits(1)
        .says("top1 is 0.0000, below `eval.min_top1` = 1")
        .says("0.npy (");
    assert!(!project.path("out/m/m.c").exists());

    project.write("fault.h", "");
    project.build(&[]).says("meets its limits: top-1 100.0%, cosine 1.00000, accuracy 66.7%");
    project.edit("labels.csv", "2.npy,0", "2.npy,2");
    project.build(&[]).ran_only(&["m:eval", "m:gate"]);
    let figures = &project.run(&["eval", "--json"]).ok().json()["targets"]["m"];
    assert!(figures["samples"] == 3 && figures["reference_accuracy"] == 1.0, "{figures}");
    project.run(&["eval", "--layers"]).ok().says("m: only its outputs are measured");
    project.run(&["run", "m", "-i", "samples/0.npy"]).ok().says("y: tensor<1x3xf32> [0.84");

    python(&project, "np.save('samples/long', np.ones(4))");
    project.run(&["run", "m", "-i", "samples/long.npy"]).exits(2).says("but input `x` is");
    project.run(&["eval"]).exits(1).says("the sample `long.npy` has the shape [4]");
}
