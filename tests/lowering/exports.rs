//! `.pt2` files: loading runs none of their code, and their C is held against torch.

use mlkiln_testkit::upstream::{self, succeed};
use mlkiln_testkit::{Project, repository};

#[test]
fn an_export_is_checked_against_torch_and_one_with_code_needs_trust() {
    let project = Project::new(
        "[c.m]\nmodel = 'net.pt2'\ninput_shapes = [[5, 8], [5]]\nprofile = 'portable'
         flags = ['-O0', '-include', 'fault.h']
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

#[test]
fn every_mode_of_upsample_gives_torchs_values() {
    const EXPORT: &str = "
import torch
from torch.nn.functional import interpolate
class Net(torch.nn.Module):
    def forward(self, x):
        modes = [dict(mode=mode) for mode in ('nearest', 'nearest-exact', 'bilinear', 'bicubic')]
        modes += [dict(mode=mode, align_corners=True) for mode in ('bilinear', 'bicubic')]
        sizes = [dict(scale_factor=2), dict(scale_factor=(1.7, 0.6)), dict(size=(5, 11))]
        others = [interpolate(x[0], scale_factor=3, mode='linear'), interpolate(x[None], size=4, mode='trilinear')]
        return [interpolate(x, **mode, **size) for mode in modes for size in sizes] + others
torch.export.save(torch.export.export(Net(), (torch.randn(1, 2, 5, 7),)), 'net.pt2')";
    check_export(EXPORT, "true");
}

#[test]
fn a_nan_does_not_equal_itself() {
    const EXPORT: &str = "
import numpy, torch
class Net(torch.nn.Module):
    def forward(self, x):
        signs = (x > 0).long()
        return torch.where(x == x, x, 0), x == x.clone(), x != x, signs == signs
x = torch.tensor([torch.nan, -1, torch.inf])
numpy.save('x.npy', x.numpy())
torch.export.save(torch.export.export(Net(), (x,)), 'net.pt2')";
    check_export(EXPORT, "{ inputs = ['x.npy'] }");
}

#[test]
fn unsigned_bytes_are_not_taken_for_signed_ones() {
    const EXPORT: &str = "
import torch
class Net(torch.nn.Module):
    def forward(self, x):
        low, high = x[0], x[1]
        extremes = [x.amax(1), x.amin(1), x.argmax(1), x.argmin(1), low.max(), high.min(), *x.max(1), *x.min(1)]
        others = [torch.maximum(low, high), low < high, x.sum(1), x.float(), x.clamp(2, 201)]
        pooled = torch.nn.functional.max_pool2d(x[None, None], (1, 2))
        return [*extremes, *others, pooled, torch.bitwise_right_shift(high, low)]
x = torch.tensor([[1, 3, 2, 0], [200, 255, 130, 140]], dtype=torch.uint8)
torch.export.save(torch.export.export(Net(), (x,)), 'net.pt2')";
    check_export(EXPORT, "true");
}

/// Builds the net.pt2 that the Python program `export` writes, with this value for `check`.
fn check_export(export: &str, check: &str) {
    let toml = format!("[c.m]\nmodel = 'net.pt2'\nflags = ['-O0']\ncheck = {check}");
    let project = Project::new(&toml).with_env("MLKILN_PYTHON", upstream::environment());
    succeed(upstream::command("python").args(["-c", export]).current_dir(&project.root));
    assert_eq!(project.build(&[]).node("m:check")["status"], "ran");
}
