//! Several bmodels as one, the way `model_tool --combine` does it, from their tables alone.

use anyhow::{Context, Result, ensure};

use crate::net::Port;
use crate::schema::Kind;
use crate::table::{Table, Value};

/// One bmodel with the nets of all `parts`, in order. Nets of the same name become stages of one.
pub fn combine<B: Clone>(mut parts: Vec<Table<B>>) -> Result<Table<B>> {
    let mut nets: Vec<Table<B>> = Vec::new();
    for mut net in parts.iter_mut().flat_map(|part| part.take_tables("net")) {
        net.edit_fields(&mut drop_if_empty);
        match nets.iter_mut().find(|known| known.bytes("name") == net.bytes("name")) {
            Some(known) => add_stages(known, net).with_context(|| {
                format!("two nets named {} cannot be stages of one", known.text("name"))
            })?,
            None => nets.push(net),
        }
    }
    let mut root = parts.first().context("there is nothing to combine")?.clone();
    for part in &parts {
        let chip = root.text("chip");
        let other = part.text("chip");
        ensure!(chip == other, "cannot combine a bmodel for {chip} with one for {other}");
    }
    let stages = nets.iter().flat_map(|net| net.tables("parameter"));
    root.set_number("neuron_size", stages.map(|stage| stage.number("ctx_size")).max().unwrap_or(0));
    root.set_number(
        "device_num",
        parts.iter().map(|part| part.number("device_num")).max().unwrap_or(0),
    );
    root.set("net", Value::Tables(nets));
    Ok(root)
}

/// The runtime tells an absent vector from an empty one, and `model_tool` leaves none empty.
fn drop_if_empty<B>(field: &str, kind: Kind, value: &mut Option<Value<B>>) {
    let required = matches!(field, "name" | "input_tensor" | "output_tensor");
    let empty = match (kind, &*value) {
        (Kind::Array(..) | Kind::Text, Some(Value::Bytes(bytes))) => bytes.is_empty(),
        (_, Some(Value::Binaries(binaries))) => binaries.is_empty(),
        (_, Some(Value::Tables(tables))) => tables.is_empty(),
        _ => false,
    };
    if empty && !required {
        *value = None;
    }
}

fn add_stages<B>(known: &mut Table<B>, mut net: Table<B>) -> Result<()> {
    ensure!(net.tables("cascade").is_empty(), "a net that is split over devices has one stage");
    ensure!(known.number("addr_mode") == net.number("addr_mode"), "their address modes differ");
    let mut stages = known.take_tables("parameter");
    for stage in net.take_tables("parameter") {
        stages.iter().try_for_each(|earlier| check_stages(earlier, &stage))?;
        stages.push(stage);
    }
    known.set("parameter", Value::Tables(stages));
    Ok(())
}

fn check_stages<B>(a: &Table<B>, b: &Table<B>) -> Result<()> {
    for field in ["is_dynamic", "n_dynamic", "h_w_dynamic"] {
        ensure!(a.number(field) == b.number(field), "one is dynamic and the other is not");
    }
    let column = |stage: &Table<B>, side, field| -> Vec<Vec<u8>> {
        stage.tables(side).iter().map(|tensor| tensor.bytes(field).to_vec()).collect()
    };
    for field in ["name", "data_type", "scale", "zero_point"] {
        let same = column(a, "input_tensor", field) == column(b, "input_tensor", field);
        ensure!(same, "their inputs differ in {field}");
    }
    let same = column(a, "output_tensor", "name") == column(b, "output_tensor", "name");
    ensure!(same, "their outputs differ in name");
    let inputs = |stage: &Table<B>| -> Vec<_> {
        stage.tables("input_tensor").iter().map(Port::of).collect()
    };
    ensure!(inputs(a) != inputs(b), "their inputs have the same shapes");
    let divided = |stage: &Table<B>| stage.tables("sub_net").len() > 1;
    ensure!(divided(a) == divided(b), "one has sub-nets and the other has none");
    Ok(())
}
