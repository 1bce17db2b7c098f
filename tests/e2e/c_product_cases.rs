//! A module of seeded convolutions and matrix products that holds the tiles against plain loops.
//!
//! Each is computed three times from the same bytes: as integers in tiles, as floats, and as `i32`s
//! whose origin the generator cannot see. The sums are small enough for all three to be exact.

use std::fmt::Write;

use fastrand::Rng;

fn ty(shape: &[usize], element: &str) -> String {
    format!("tensor<{}{element}>", shape.iter().map(|n| format!("{n}x")).collect::<String>())
}

/// An op's text without its operands and types, and the shapes of its operands and its result.
struct Case {
    op: &'static str,
    attributes: String,
    shapes: [Vec<usize>; 3],
}

fn convolution(random: &mut Rng) -> Case {
    let (groups, inputs, outputs) = match random.usize(..4) {
        0 => (random.usize(2..40), 1, random.usize(1..3)),
        1 => (random.usize(2..4), random.usize(1..6), random.usize(4..20)),
        _ => (1, random.usize(1..9), random.usize(1..150)),
    };
    let window = [1..4, 1..3, 1..3, 0..3, 0..2].map(|n| random.usize(n));
    convolution_of([groups, inputs, outputs], window, random)
}

fn convolution_of(
    [groups, inputs, outputs]: [usize; 3],
    [size, stride, dilation, low, high]: [usize; 5],
    random: &mut Rng,
) -> Case {
    let [batch, height, width] = [1..3, 5..12, 5..9].map(|n| random.usize(n));
    let places = |extent: usize| (extent + low + high - (size - 1) * dilation - 1) / stride + 1;
    let attributes = format!(
        " dim_numbers = [b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1], window = {{stride = [{stride}, {stride}], \
         pad = [[{low}, {high}], [{low}, {high}]], rhs_dilate = [{dilation}, {dilation}]}} \
         {{batch_group_count = 1 : i64, feature_group_count = {groups} : i64}}"
    );
    let shapes = [
        vec![batch, groups * inputs, height, width],
        vec![groups * outputs, inputs, size, size],
        vec![batch, groups * outputs, places(height), places(width)],
    ];
    Case { op: "convolution(%LEFT, %RIGHT)", attributes, shapes }
}

fn matrices(random: &mut Rng) -> Case {
    matrices_of([1..3, 1..110, 1..40, 4..140].map(|n| random.usize(n)))
}

fn matrices_of([batch, rows, depth, columns]: [usize; 4]) -> Case {
    Case {
        op: "dot_general %LEFT, %RIGHT",
        attributes: ", batching_dims = [0] x [0], contracting_dims = [2] x [1]".into(),
        shapes: [[rows, depth], [depth, columns], [rows, columns]].map(|[a, b]| vec![batch, a, b]),
    }
}

/// The lines that give `%NAME` as `element`s, less a zero point. Only `%RIGHT` is constant.
fn operand(name: &str, shape: &[usize], element: &str, bytes: &str, zero: i32) -> String {
    let wide = ty(shape, element);
    let zero = if element == "f32" { format!("{zero}.0") } else { zero.to_string() };
    format!(
        "%{name}_wide = stablehlo.convert %{} : ({}) -> {wide}
        %{name}_zero = stablehlo.constant dense<{zero}> : {wide}
        %{name} = stablehlo.subtract %{name}_wide, %{name}_zero : {wide}\n",
        &name[..1],
        ty(shape, bytes)
    )
}

/// The function `@caseNUMBER`. The zero point of its left operand is `raised` by so much.
fn function(number: usize, case: Case, raised: i32, random: &mut Rng) -> String {
    let Case { op, attributes, shapes: [left, right, result] } = case;
    let bytes = [0, 1].map(|_| if random.bool() { "i8" } else { "ui8" });
    let zeros =
        [raised + random.i32(0..100), if bytes[1] == "i8" { 0 } else { random.i32(90..160) }];
    let flat = ty(&[left.iter().product()], "i32");
    let weights: String =
        (0..right.iter().product()).map(|_| format!("{:02X}", random.u8(..))).collect();
    let mut text = format!(
        "func.func private @case{number}() {{
        %place = stablehlo.iota dim = 0 : {flat}
        %square = stablehlo.multiply %place, %place : {flat}
        %prime = stablehlo.constant dense<257> : {flat}
        %mixed = stablehlo.remainder %square, %prime : {flat}
        %shaped = stablehlo.reshape %mixed : ({flat}) -> {wide}
        %x = stablehlo.convert %shaped : ({wide}) -> {}
        %w = stablehlo.constant dense<\"0x{weights}\"> : {}\n",
        ty(&left, bytes[0]),
        ty(&right, bytes[1]),
        wide = ty(&left, "i32"),
    );
    for (way, element) in [("bytes", "i32"), ("floats", "f32"), ("loops", "i32")] {
        let [a, b, c] = [&left, &right, &result].map(|shape| ty(shape, element));
        text += &operand(&format!("x_{way}"), &left, element, bytes[0], zeros[0]);
        text += &operand(&format!("w_{way}"), &right, element, bytes[1], zeros[1]);
        // Negating twice hides that the values are bytes.
        let x = if way == "bytes" { "x" } else { "hidden" };
        let op = op.replace("LEFT", &format!("{x}_{way}")).replace("RIGHT", &format!("w_{way}"));
        let _ = writeln!(
            text,
            "%minus_{way} = stablehlo.negate %x_{way} : {a}
            %hidden_{way} = stablehlo.negate %minus_{way} : {a}
            %sums_{way} = stablehlo.{op}{attributes} : ({a}, {b}) -> {c}
            %{way} = stablehlo.convert %sums_{way} : ({c}) -> {}",
            ty(&result, "i64")
        );
    }
    let result = ty(&result, "i64");
    format!(
        "{text}check.expect_eq %bytes, %loops : {result}\ncheck.expect_eq %floats, %loops : {result}\nreturn\n}}\n"
    )
}

/// A module with `count` cases, each with two checks.
pub fn module(seed: u64, count: usize) -> String {
    let mut random = Rng::with_seed(seed);
    let drawn = |number: usize| {
        let case = if number % 4 == 3 { matrices(&mut random) } else { convolution(&mut random) };
        function(number, case, 0, &mut random)
    };
    with_main((0..count).map(drawn).collect())
}

/// A module of products that are deep and wide enough for AVX-512's tiles of bytes.
#[allow(dead_code, reason = "only the suite that runs on x86-64 has those")]
pub fn deep_module() -> String {
    let random = &mut Rng::with_seed(1);
    let cases = [
        (matrices_of([1, 13, 320, 64]), 0),
        (matrices_of([2, 101, 128, 192]), 0),
        (convolution_of([1, 64, 64], [3, 1, 1, 1, 1], random), 0),
        (convolution_of([1, 96, 128], [2, 1, 2, 1, 0], random), 0),
        // With the zeros of its padding, the left operand spans more than a byte.
        (convolution_of([1, 64, 64], [3, 1, 1, 1, 1], random), 280),
    ];
    let cases = cases.into_iter().enumerate();
    with_main(
        cases.map(|(number, (case, raised))| function(number, case, raised, random)).collect(),
    )
}

fn with_main(functions: Vec<String>) -> String {
    let calls = (0..functions.len()).map(|n| format!("func.call @case{n}() : () -> ()\n"));
    format!("{}func.func @main() {{\n{}return\n}}\n", functions.concat(), String::from_iter(calls))
}
