//! Models in 8 bits on the Coral NPU's vector unit: their values, and how many instructions they take.

use std::fs;

use fastrand::Rng;
use mlkiln_c::{Element, Number, Options, Profile, Tensor, Trial, Type, npy};
use mlkiln_testkit::Project;

use crate::c_product_cases;

const SCALAR: &str = "-U__riscv_vector";

/// A quantised convolution of a square image whose channels come first.
#[derive(Clone, Copy, Debug)]
struct Layer {
    /// The type of the image: bytes, or floats that are quantised first.
    input: Element,
    side: usize,
    channels: usize,
    outputs: usize,
    groups: usize,
    size: usize,
    stride: usize,
    /// The scale of the first output channel. Each further one's is larger by `spread` times that.
    scale: f32,
    spread: f32,
    /// Whether the scaled sums get a bias, bounds and another scale, as a QDQ model's do.
    is_qdq: bool,
}

const DEPTHWISE: Layer = Layer {
    input: Element::I8,
    side: 8,
    channels: 16,
    outputs: 16,
    groups: 16,
    size: 3,
    stride: 1,
    scale: 0.002,
    spread: 0.1,
    is_qdq: false,
};

fn list<T: std::fmt::Debug>(count: usize, item: impl FnMut(usize) -> T) -> String {
    format!("{:?}", Vec::from_iter((0..count).map(item)))
}

/// The lines that make `%NAME_bytes` of the floats `%NAME`, both of `shape`.
fn quantised(name: &str, shape: &str, zero: i32) -> String {
    let [floats, wide, bytes] = ["f32", "i32", "i8"].map(|it| format!("tensor<{shape}x{it}>"));
    format!(
        "%{name}_zero = stablehlo.constant dense<{zero}.0> : {floats}
        %{name}_least = stablehlo.constant dense<-128.0> : {floats}
        %{name}_most = stablehlo.constant dense<127.0> : {floats}
        %{name}_whole = stablehlo.round_nearest_even %{name} : {floats}
        %{name}_moved = stablehlo.add %{name}_whole, %{name}_zero : {floats}
        %{name}_kept = stablehlo.clamp %{name}_least, %{name}_moved, %{name}_most : {floats}
        %{name}_wide = stablehlo.convert %{name}_kept : ({floats}) -> {wide}
        %{name}_bytes = stablehlo.convert %{name}_wide : ({wide}) -> {bytes}\n"
    )
}

impl Layer {
    fn image_shape(&self) -> String {
        format!("1x{}x{1}x{1}", self.channels, self.side)
    }

    fn result_shape(&self) -> String {
        format!("1x{}x{1}x{1}", self.outputs, self.side.div_ceil(self.stride))
    }

    /// The function `@NAME`.
    fn function(&self, name: &str, random: &mut Rng) -> String {
        let Self { input, outputs, groups, size, stride, .. } = *self;
        let from = self.image_shape();
        let to = self.result_shape();
        let kernel = format!("{outputs}x{}x{size}x{size}", self.channels / groups);
        let count = outputs * self.channels / groups * size * size;
        let weights: String = (0..count).map(|_| format!("{:02X}", random.u8(..))).collect();
        let for_each_channel = |name: &str, element: &str, numbers: String| {
            format!(
                "%{name}s = stablehlo.constant dense<{numbers}> : tensor<{outputs}x{element}>
                %{name} = stablehlo.broadcast_in_dim %{name}s, dims = [1] : (tensor<{outputs}x{element}>) -> tensor<{to}x{element}>\n"
            )
        };
        let mut text =
            format!("func.func @{name}(%x: tensor<{from}x{input}>) -> tensor<{to}xi8> {{\n");
        let (image, bytes) = if input == Element::F32 {
            text += &format!(
                "%step = stablehlo.constant dense<0.05> : tensor<{from}xf32>
                %steps = stablehlo.divide %x, %step : tensor<{from}xf32>\n"
            );
            text += &quantised("steps", &from, -3);
            ("steps_bytes", Element::I8)
        } else {
            ("x", input)
        };
        let zero = if bytes == Element::U8 { 125 } else { -3 };
        let pad = size / 2;
        text += &for_each_channel("bias", "i32", list(outputs, |_| random.i32(-3000..3000)));
        let scale = |channel| self.scale * (1.0 + self.spread * channel as f32);
        text += &for_each_channel("scale", "f32", list(outputs, scale));
        text += &for_each_channel("shift", "f32", list(outputs, |_| random.f32() * 40.0 - 10.0));
        text += &format!(
            "%wide = stablehlo.convert %{image} : (tensor<{from}x{bytes}>) -> tensor<{from}xi32>
            %zero = stablehlo.constant dense<{zero}> : tensor<{from}xi32>
            %image = stablehlo.subtract %wide, %zero : tensor<{from}xi32>
            %bytes = stablehlo.constant dense<\"0x{weights}\"> : tensor<{kernel}xi8>
            %weights = stablehlo.convert %bytes : (tensor<{kernel}xi8>) -> tensor<{kernel}xi32>
            %sums = stablehlo.convolution(%image, %weights) dim_numbers = [b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1],
                window = {{stride = [{stride}, {stride}], pad = [[{pad}, {pad}], [{pad}, {pad}]]}}
                {{batch_group_count = 1 : i64, feature_group_count = {groups} : i64}}
                : (tensor<{from}xi32>, tensor<{kernel}xi32>) -> tensor<{to}xi32>
            %biased = stablehlo.add %sums, %bias : tensor<{to}xi32>
            %real = stablehlo.convert %biased : (tensor<{to}xi32>) -> tensor<{to}xf32>
            %scaled = stablehlo.multiply %real, %scale : tensor<{to}xf32>
            %shifted = stablehlo.add %scaled, %shift : tensor<{to}xf32>
            %none = stablehlo.constant dense<0.0> : tensor<{to}xf32>
            %cap = stablehlo.constant dense<60.0> : tensor<{to}xf32>
            %bounded = stablehlo.clamp %none, %shifted, %cap : tensor<{to}xf32>
            %unit = stablehlo.constant dense<0.7> : tensor<{to}xf32>
            %rescaled = stablehlo.divide %bounded, %unit : tensor<{to}xf32>\n"
        );
        let last = if self.is_qdq { "rescaled" } else { "scaled" };
        text + &quantised(last, &to, 5) + &format!("return %{last}_bytes : tensor<{to}xi8>\n}}\n")
    }

    /// Among floats, there are ties, their neighbours, and the ends of the range.
    fn image(&self, random: &mut Rng) -> Tensor {
        let odd = [f32::NAN, -f32::NAN, f32::INFINITY, f32::MIN, 1e-42, -0.0, 3e9, -300.0];
        let ty = Type::new(self.input, [1, self.channels, self.side, self.side]);
        Tensor::from_fn(ty, &mut |at| {
            let tie = (random.i32(-140..140) as f32 + 0.5) * 0.05;
            let float = match at % 64 {
                0 => odd[at / 64 % odd.len()],
                1 => f32::from_bits(tie.to_bits() + random.u32(..3) - 1),
                _ => tie + random.f32() * 0.05,
            };
            match self.input {
                Element::F32 => Number::Float(float.into()),
                _ => Number::Integer(random.u8(..).into()),
            }
        })
    }
}

#[test]
fn products_of_bytes_are_exact_on_the_vector_unit() {
    let options = Options { fold: Some(true), ..Options::new("m", Profile::Coral) };
    let folder = tempfile::tempdir().unwrap();
    let trial =
        Trial::compile(c_product_cases::module(1, 8), &options, &["-Wextra"], folder.path());
    trial.unwrap().run(&[]).unwrap();
    let source = fs::read_to_string(folder.path().join("m.c")).unwrap();
    assert!(source.contains("vwmacc.vx") && source.contains("vwmacc.vv"));
}

#[test]
fn quantising_in_fixed_point_gives_what_the_floats_give_also_at_ties() {
    let mut random = Rng::with_seed(1);
    let wide = Layer { side: 12, channels: 37, outputs: 37, groups: 37, ..DEPTHWISE };
    // The first layer's sums are quantised in their blocks, and the second's in another order.
    for (first, second) in [
        (Layer { input: Element::F32, ..wide }, Layer { is_qdq: true, ..wide }),
        (Layer { is_qdq: true, ..wide }, Layer { scale: 1.0 / 128.0, spread: 0.0, ..wide }),
    ] {
        let image = format!("tensor<{}x{}>", first.image_shape(), first.input);
        let bytes = format!("tensor<{}xi8>", second.result_shape());
        let module = format!(
            "{}{}func.func @main(%x: {image}) -> {bytes} {{
              %y = func.call @first(%x) : ({image}) -> {bytes}
              %z = func.call @second(%y) : ({bytes}) -> {bytes}
              return %z : {bytes}
            }}",
            first.function("first", &mut random),
            second.function("second", &mut random)
        );
        let images = [(); 4].map(|()| first.image(&mut random));
        // Without Coral's own functions, the portable C is a second opinion on the scalar code.
        let ways =
            [(Profile::Coral, "-Wextra"), (Profile::Coral, SCALAR), (Profile::Portable, "-O0")];
        let [vector, scalar, portable] = ways.map(|(profile, flag)| {
            let folder = tempfile::tempdir().unwrap();
            let options = Options::new("m", profile);
            let flags = ["-ffp-contract=off", flag];
            let trial = Trial::compile(&module, &options, &flags, folder.path()).unwrap();
            let source = fs::read_to_string(folder.path().join("m.c")).unwrap();
            let expected = 2 + usize::from(first.input == Element::F32);
            assert!(
                profile != Profile::Coral || source.matches("= mk_estimate_").count() == expected
            );
            images.clone().map(|image| trial.run(&[image]).unwrap()[0].bytes().to_vec())
        });
        assert!(vector == scalar && scalar == portable, "{first:?}");
    }
}

#[test]
fn an_int8_convolution_takes_under_a_quarter_of_the_scalar_codes_instructions() {
    let mut random = Rng::with_seed(2);
    let project = Project::new("");
    let dense = Layer { groups: 1, ..DEPTHWISE };
    for layer in [
        Layer { side: 6, channels: 8, ..dense },
        Layer { side: 12, channels: 4, size: 1, ..dense },
        Layer { side: 1, channels: 64, size: 1, ..dense },
        DEPTHWISE,
        Layer { input: Element::U8, side: 12, stride: 2, is_qdq: true, ..DEPTHWISE },
        Layer { input: Element::F32, side: 16, stride: 2, is_qdq: true, ..DEPTHWISE },
    ] {
        project.write("m.mlir", layer.function("main", &mut random));
        project.write("x.npy", npy::write(&layer.image(&mut random)));
        let [vector, scalar] = ["-Wextra", SCALAR].map(|flag| {
            // qemu logs a line for each instruction.
            let log = project.outside("trace");
            let runner =
                format!("['qemu-riscv32', '-singlestep', '-d', 'nochain,exec', '-D', {log:?}]");
            let keys = format!("profile = 'coral'\nflags = ['{flag}']\nrunner = {runner}");
            project.write("Build.toml", format!("[c.m]\nmodel = 'm.mlir'\n{keys}"));
            project.run(&["run", "m", "-i", "x.npy", "-o", "y.npy"]).ok();
            let instructions = fs::read_to_string(&log).unwrap().lines().count();
            fs::remove_file(log).unwrap();
            (instructions, fs::read(project.path("y.npy")).unwrap())
        });
        println!("{}% for {layer:?}", (100 * vector.0).div_ceil(scalar.0));
        assert!(vector.1 == scalar.1, "{layer:?}");
        assert!(4 * vector.0 <= scalar.0, "{} against {} for {layer:?}", vector.0, scalar.0);
    }
}

#[test]
fn a_layer_whose_weights_nearly_fill_the_code_memory_quantises_in_floats_and_fits() {
    let layer = Layer { outputs: 32, groups: 1, ..DEPTHWISE };
    let project = Project::new(
        "[c.m]\nmodel = 'm.mlir'\nprofile = 'coral'\n[c.large]\nmodel = 'm.mlir'\nprofile = 'coral'\nmemory = 'large'",
    );
    project.write("m.mlir", layer.function("main", &mut Rng::with_seed(3)));
    project.build(&[]);
    assert!(!project.read("out/m/m.c").contains("mk_estimate_"));
    assert!(project.read("out/large/large.c").contains("mk_estimate_"));
}
