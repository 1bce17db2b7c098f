//! Loops that quantise sums or floats, with a head start on the Coral NPU's vector unit.
//!
//! Each turn first has the vector unit [estimate](super::scaling) the rest of the loop, as far as
//! it is sure of the results. Only an element that is next to a tie reaches the loop's own floats.

use mlkiln_stablehlo::{Element, Tensor};

use super::index::{Affine, Index};
use super::kernel::{Kernel, Place, Turn};
use super::scaling::{Line, Step};
use crate::dialect::literal;
use crate::fusion::Placement;
use crate::program::{Op, Scalar, Value, ValueId};

/// A call costs as much as about this many turns of the plain loop.
const SHORTEST_RUN: usize = 6;

/// What is done to each element of `source`, from the first step to the last.
struct Quantising<'a> {
    /// A buffer of `f32`s or `i32`s, or a product.
    source: ValueId,
    /// What is added to an `i32` before it becomes a float.
    bias: Option<&'a Tensor>,
    steps: Vec<Step<'a>>,
    /// The least and the greatest result of the rounding.
    bounds: [f64; 2],
    /// What is added to that.
    zero: f64,
}

impl<'a> Kernel<'a> {
    /// If the element of `id` that has just been computed is a quantised one, starts the turn with an
    /// estimate of it and its successors. Their place is `index` in `to`.
    pub fn estimate_run(&mut self, id: ValueId, to: ValueId, index: &Index) {
        let is_long = |turn: &Turn| self.vector_unit.quantises && turn.most >= SHORTEST_RUN;
        let turn = self.innermost.take().filter(is_long);
        if let Some((turn, quantising)) = turn.and_then(|turn| Some((turn, self.quantising(id)?))) {
            self.place(to, index, true);
            self.call_estimate(&turn, &quantising);
        }
    }

    /// `id` without the views and reshapes that are fused around it.
    fn unwrapped(&self, id: ValueId) -> ValueId {
        let value = &self.program[id];
        let is_fused = self.placements[id.0] == Placement::Fused;
        match value.op {
            Op::View(_) | Op::Reshape if is_fused => self.unwrapped(value.operands[0]),
            _ => id,
        }
    }

    /// The first operand of `value`, if that is computed in the same loop.
    fn fused_operand(&self, value: &Value) -> Option<&'a Value> {
        let id = self.unwrapped(*value.operands.first()?);
        (self.placements[id.0] == Placement::Fused).then_some(&self.program[id])
    }

    fn constant_operand(&self, value: &Value, place: usize) -> Option<&'a Tensor> {
        match &self.program[self.unwrapped(*value.operands.get(place)?)].op {
            Op::Constant(tensor) => Some(tensor),
            _ => None,
        }
    }

    fn number_operand(&self, value: &Value, place: usize) -> Option<f64> {
        let tensor = self.constant_operand(value, place)?;
        (tensor.ty().count() == 1).then(|| tensor.get(0).to_f64())
    }

    /// The steps of `id`, if it is a rounding to bytes, perhaps widened for the next product.
    fn quantising(&self, id: ValueId) -> Option<Quantising<'a>> {
        let mut value = &self.program[id];
        let mut taken_off = 0.0;
        // The values that the rounding may give, so that no conversion wraps.
        let mut room = (i128::MIN, i128::MAX);
        matches!(value.ty.element, Element::I8 | Element::U8 | Element::I16).then_some(())?;
        loop {
            match value.op {
                Op::Map(Scalar::Call("quantise" | "quantise_number")) => break,
                Op::View(_) | Op::Reshape | Op::Copy(_) => {}
                Op::Map(Scalar::Call("sub")) if room.1 == i128::MAX => {
                    taken_off += self.number_operand(value, 1)?;
                }
                Op::Map(Scalar::Convert) if value.ty.element.is_integer() => {
                    let (least, most) = value.ty.element.range();
                    room = (room.0.max(least), room.1.min(most));
                }
                _ => return None,
            }
            value = self.fused_operand(value)?;
        }
        let [zero, least, most] = [1, 2, 3].map(|place| self.number_operand(value, place));
        let (zero, least, most) = (zero?, least?, most?);
        (room.0 as f64 <= least && least <= most && most <= room.1 as f64).then_some(())?;

        let mut steps = Vec::new();
        let mut bias = None;
        while let Some(inner) = self.fused_operand(value) {
            let from = inner.operands.first().map(|&id| self.program[id].ty.element);
            match (&inner.op, inner.ty.element) {
                (Op::Product(_), _) => break,
                (Op::Map(Scalar::Call("rectify")), Element::F32) => steps.push(("rectify", None)),
                (Op::Map(Scalar::Call(name)), Element::F32) if from == Some(Element::F32) => {
                    steps.push((*name, Some(self.constant_operand(inner, 1)?)));
                }
                (Op::Map(Scalar::Convert), Element::F32) if from == Some(Element::I32) => {}
                (Op::Map(Scalar::Call("add")), Element::I32) if bias.is_none() => {
                    bias = Some(self.constant_operand(inner, 1)?);
                }
                _ => return None,
            }
            value = inner;
        }
        steps.reverse();
        let source = self.unwrapped(value.operands[0]);
        let bounds = [least - zero, most - zero];
        Some(Quantising { source, bias, steps, bounds, zero: zero - taken_off })
    }

    /// Puts the call at the start of the turn, unless the places or the numbers do not suit it.
    fn call_estimate(&mut self, turn: &Turn, quantising: &Quantising) -> Option<()> {
        let to = self.last_written.take()?;
        let (sources, constants): (Vec<_>, Vec<_>) =
            self.reads.drain(..).partition(|(id, _)| *id == quantising.source);
        let [(_, from)] = &sources[..] else { return None };
        // The constants that vary must all do so along the same channels.
        let mut channels =
            constants.iter().map(|(id, at)| (self.program[*id].ty.count(), &at.index));
        let only = Affine::default();
        let (count, channel) = channels.next().unwrap_or((1, &only));
        let used = quantising.steps.iter().filter_map(|step| step.1).chain(quantising.bias);
        let are_all_read = used.filter(|it| it.ty().count() > 1).count() == constants.len();
        (are_all_read && channels.all(|other| other == (count, channel))).then_some(())?;
        let steps = [&to.index, &from.index, channel].map(|index| turn.step_of(index));
        (steps[0] > 0 && steps[1] > 0 && self.has_even_steps(turn)).then_some(())?;

        let [low, high] = quantising.whole_bounds(count)?;
        let table = self.memory.scratch(Element::I32, 4 * count);
        let table = self.pointer(table, true);
        let program = self.program;
        let of_channel = |tensor: &Tensor| {
            let holds_it =
                |id: ValueId| matches!(&program[id].op, Op::Constant(it) if it == tensor);
            let read = constants.iter().find(|(id, _)| holds_it(*id));
            let element = read.map(|(_, place)| format!("{}[c]", place.pointer));
            element.or_else(|| (tensor.ty().count() == 1).then(|| literal(tensor, 0)))
        };
        let (function, filling) = match from.element {
            Element::I32 => ("sums", quantising.table_for_sums(&table, count, of_channel)?),
            Element::F32 if count == 1 => ("floats", quantising.table_for_floats(&table)?),
            _ => return None,
        };
        self.prepare_for_vector_unit(&table, filling);
        let [to_step, from_step, channel_step] = steps;
        let zero = quantising.zero;
        let Turn { counter, end, .. } = turn;
        let address = |place: &Place| format!("{} + {}", place.pointer, place.index);
        let lines = [
            format!(
                "static const struct mk_run run = {{{to_step}, {from_step}, {channel_step}, {low}, {high}, {zero}}};"
            ),
            format!(
                "const int done = mk_estimate_{function}_{}(&run, {end} - {counter}, {}, {}, {table} + {});",
                to.element,
                address(&to),
                address(from),
                Affine::default().plus(channel, 4),
            ),
            format!("if (done > 0) {{ {counter} += done - 1; continue; }}"),
        ];
        self.start_turn_with_vector_unit(turn, lines);
        // Without the vector unit, the compiler would call it unused.
        self.line(format!("(void){table};"));
        Some(())
    }
}

impl Quantising<'_> {
    /// The bounds that all `channels` share, if they do.
    fn whole_bounds(&self, channels: usize) -> Option<[i64; 2]> {
        let of = |channel| Line::of(&self.steps, channel)?.whole_bounds(self.bounds);
        of(0).filter(|&bounds| (1..channels).all(|channel| of(channel) == Some(bounds)))
    }

    fn reach(&self) -> f64 {
        self.bounds[0].abs().max(self.bounds[1].abs())
    }

    /// The C that fills `table` with the runtime's numbers for floats.
    fn table_for_floats(&self, table: &str) -> Option<Vec<String>> {
        let [factor, shift] = Line::of(&self.steps, 0)?.for_floats(self.reach())?;
        Some(vec![format!("{table}[0] = {factor}, {table}[1] = {shift};")])
    }

    /// The C that fills `table` with the runtime's numbers for each channel of sums. As constants they
    /// would add a third to a small model's weights. `of_channel` gives a constant's element `c`.
    fn table_for_sums(
        &self,
        table: &str,
        channels: usize,
        of_channel: impl Fn(&Tensor) -> Option<String>,
    ) -> Option<Vec<String>> {
        let suits = |channel| Some(Line::of(&self.steps, channel)?.suits_sums(self.reach()));
        (0..channels).all(|channel| suits(channel) == Some(true)).then_some(())?;
        let mut lines = vec![
            format!("for (int c = 0; c < {channels}; c++) {{"),
            "  float factor = 1, offset = 0;".to_owned(),
        ];
        for &(name, constant) in &self.steps {
            let number = || of_channel(constant?);
            lines.push(match name {
                "mul" => format!("  factor *= {0}, offset *= {0};", number()?),
                "div" => format!("  factor /= {0}, offset /= {0};", number()?),
                "add" => format!("  offset += {};", number()?),
                "sub" => format!("  offset -= {};", number()?),
                _ => continue,
            });
        }
        let bias = self.bias.map_or(Some("0".to_owned()), of_channel)?;
        lines.extend([
            format!("  mk_set_line({table} + 4 * c, {bias}, factor, offset);"),
            "}".into(),
        ]);
        Some(lines)
    }
}
