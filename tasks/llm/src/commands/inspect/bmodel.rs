//! A bmodel's nets, with their inputs and outputs.

use std::path::Path;

use anyhow::Result;
use mlkiln_cache::Size;
use mlkiln_plan::commands::{Host, count};
use mlkiln_tpu::Bmodel;
use mlkiln_tpu::bmodel::{Net, Port, Stage};
use serde_json::{Value, json};

pub fn show(host: &dyn Host, path: &Path, json: bool) -> Result<()> {
    let bmodel = Bmodel::open(path)?;
    let nets = bmodel.nets();
    let size = fs_err::metadata(path)?.len();
    if json {
        let nets: Vec<_> = nets.iter().map(net_json).collect();
        return host.answer_json(
            &json!({"chip": bmodel.chip(), "version": bmodel.version(), "bytes": size, "nets": nets}),
        );
    }
    host.answer(&format_args!(
        "{}, {}, {}, format {}",
        bmodel.chip(),
        count(nets.len(), "net"),
        Size(size),
        bmodel.version()
    ));
    for net in &nets {
        for (index, stage) in net.stages.iter().enumerate() {
            let mut notes = vec![if stage.dynamic { "dynamic" } else { "static" }.to_owned()];
            notes.extend((net.stages.len() > 1).then(|| format!("stage {index}")));
            notes.extend(
                net.part_of.as_ref().map(|(whole, device)| format!("{whole} on device {device}")),
            );
            host.answer(&format_args!(
                "\n{} ({}, {} of weights)",
                net.name,
                notes.join(", "),
                Size(stage.weight_bytes)
            ));
            for (side, ports) in [("in", &stage.inputs), ("out", &stage.outputs)] {
                for Port { name, data_type, shape } in ports {
                    host.answer(&format_args!("  {side:4}{name:24} {data_type:9}{shape:?}"));
                }
            }
        }
    }
    Ok(())
}

fn net_json(net: &Net) -> Value {
    let port =
        |port: &Port| json!({"name": port.name, "dtype": port.data_type, "shape": port.shape});
    let stage = |stage: &Stage| {
        let [inputs, outputs] =
            [&stage.inputs, &stage.outputs].map(|ports| ports.iter().map(port).collect::<Value>());
        json!({"dynamic": stage.dynamic, "weight_bytes": stage.weight_bytes, "inputs": inputs, "outputs": outputs})
    };
    let part_of = net.part_of.as_ref().map(|(net, device)| json!({"net": net, "device": device}));
    json!({"name": net.name, "part_of": part_of, "stages": net.stages.iter().map(stage).collect::<Value>()})
}
