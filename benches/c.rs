//! ResNet-18 as C with the `host` profile, beside onnxruntime, each on one thread.
//!
//! `cargo bench --bench c`. The two take turns, and the best run of each counts, since other
//! programs can only add time. Needs upstream's Python to export the model.

#![allow(clippy::unwrap_used)]

use std::fs;
use std::process::Command;

use mlkiln_c::{Element, Number, Tensor, Type, compare, npy};
use mlkiln_testkit::upstream::succeed;
use mlkiln_testkit::{Project, onnx};

const ROUNDS: usize = 7;
const RUNS: &str = "20";

const BUILD: &str = "
[lower.text]
model = 'resnet18.onnx'
to = 'stablehlo'

[c.resnet]
model = 'out/text/text.mlir'
build = 'library'";

/// With all of its optimisations. Like `mlkiln run`, it prints processor time after one run.
const PEER: &str = "
import sys, time, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = options.inter_op_num_threads = 1
session = onnxruntime.InferenceSession('resnet18.onnx', options, providers=['CPUExecutionProvider'])
feed = {session.get_inputs()[0].name: numpy.load('x.npy')}
numpy.save('theirs.npy', session.run(None, feed)[0])
def once():
    start = time.thread_time()
    session.run(None, feed)
    return time.thread_time() - start
print(f'least {1e3 * min(once() for _ in range(int(sys.argv[1])))} ms')";

/// Runs a command, and prints its seconds and the peak bytes of its largest process.
const MEASURE: &str = "
import resource, subprocess, sys, time
start = time.monotonic()
subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)
print(time.monotonic() - start, 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)";

fn main() {
    let project = Project::new(BUILD);
    fs::copy(onnx::resnet18(), project.path("resnet18.onnx")).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let mut pixel = |_| Number::Float(4.0 * random.f64() - 2.0);
    let image = Tensor::from_fn(Type::new(Element::F32, [1, 3, 224, 224]), &mut pixel);
    project.write("x.npy", npy::write(&image));
    project.build(&["text"]);
    let (seconds, memory) = cost(&project.command(&["build", "resnet"]));
    let source = project.read("out/resnet/resnet.c").len() as f64;

    let (mut ours, mut theirs) = (f64::MAX, f64::MAX);
    for _ in 0..ROUNDS {
        let run = ["run", "resnet", "-i", "x.npy", "-o", "ours.npy", "--repeat", RUNS];
        ours = ours.min(least(&project.run(&run).ok().stdout));
        let peer = succeed(onnx::python().args(["-c", PEER, RUNS]).current_dir(&project.root));
        theirs = theirs.min(least(&peer));
    }
    let read = |file| npy::read(&fs::read(project.path(file)).unwrap()).unwrap();
    let error = compare(&read("ours.npy"), &read("theirs.npy"), 1e-4).unwrap();

    let ratio = ours / theirs;
    println!("| ResNet-18 | Measured |\n|---|--:|");
    println!("| Generated C | {ours:.1} ms |\n| onnxruntime | {theirs:.1} ms |");
    println!("| C / onnxruntime | {ratio:.2}x |");
    println!("| Largest error | {error:.1e} |");
    println!("| C source | {:.0} kB |", source / 1e3);
    println!("| Generating and compiling | {seconds:.1} s |");
    println!("| Their peak memory | {:.0} MB |", memory / 1e6);
}

fn least(printed: &str) -> f64 {
    printed.split_once("least ").unwrap().1.split(' ').next().unwrap().parse().unwrap()
}

/// The seconds and the peak bytes of `command`.
fn cost(command: &Command) -> (f64, f64) {
    let mut measure = onnx::python();
    measure.args(["-c", MEASURE]).arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => measure.env(name, value),
            None => measure.env_remove(name),
        };
    }
    let printed = succeed(measure.current_dir(command.get_current_dir().unwrap()));
    let (seconds, bytes) = printed.trim().split_once(' ').unwrap();
    (seconds.parse().unwrap(), bytes.parse().unwrap())
}
