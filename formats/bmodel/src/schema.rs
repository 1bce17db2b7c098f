//! The tables of a bmodel's flatbuffer: each field's name and type, in slot order.
//!
//! The format only ever gains fields at the end of a table, so older files are covered too.

/// What a field holds.
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    /// A number or a struct of numbers: its size and its alignment.
    Inline(usize, usize),
    /// A vector of numbers or of structs: the size and the alignment of an element.
    Array(usize, usize),
    Text,
    /// A range of the file's binary part.
    Binary,
    Binaries,
    Table(&'static Schema),
    Tables(&'static Schema),
}

/// A table type.
#[derive(Debug)]
pub struct Schema {
    pub name: &'static str,
    pub fields: &'static [(&'static str, Kind)],
}

use Kind::{Array, Binaries, Binary, Inline, Table, Tables, Text};

const N32: Kind = Inline(4, 4);
const N64: Kind = Inline(8, 8);
const BYTES: Kind = Array(1, 1);
const N32S: Kind = Array(4, 4);
const N64S: Kind = Array(8, 8);

macro_rules! tables {
    ($($name:ident { $($field:ident: $kind:expr),* })*) => {$(
        pub static $name: Schema =
            Schema { name: stringify!($name), fields: &[$((stringify!($field), $kind)),*] };
    )*};
}

tables! {
    MODEL {
        kind: Text, version: Text, time: Text, chip: Text, net: Tables(&NET), neuron_size: N64,
        kernel_module: Table(&KERNEL_MODULE), device_num: N32, cpuop_module: Table(&CPUOP_MODULE),
        bmodel_type: N32, lib_backend: Binary
    }
    KERNEL_MODULE { file_name: Text, binary: Binary, mode: N32 }
    CPUOP_MODULE { file_name: Text, binary: Binary }
    NET {
        name: Text, net_static: Tables(&RETIRED), net_dynamic: Tables(&RETIRED),
        parameter: Tables(&STAGE), cascade: Table(&CASCADE), addr_mode: N32
    }
    RETIRED {}
    CASCADE { device_id: N32, step: N32, main_name: Text }
    STAGE {
        input_tensor: Tables(&TENSOR), output_tensor: Tables(&TENSOR), ctx_addr: N64, ctx_size: N64,
        coeff_mem: Table(&COEFFICIENTS), is_dynamic: N32, n_dynamic: N32, h_w_dynamic: N32,
        cmd_group: Tables(&COMMANDS), net_profile: Binary, stage_ir: Tables(&STAGE_IR),
        binary_ir: Binary, sub_net: Tables(&SUBNET), cpu_mem_size: N32, ctx_sizes: N64S,
        net_stat: Binary, core_num: N32, io_addr: N64, io_size: N64, tensor_loc: Binary,
        dynamic_ctx_addr: N64, dynamic_coeff_offset: N64, dynamic_combined_coeff_offset: N64
    }
    TENSOR {
        name: Text, data_type: N32, gmem_stmode: N32, device_addr: N64, size: N64,
        shape: Tables(&SHAPE), mem_type: N32, scale: N32, cpu_addr: N32, pad_h: N32, zero_point: N32,
        hidden: N32, index: N32, relentry: Inline(12, 4)
    }
    SHAPE { dim: N64S }
    COEFFICIENTS {
        address: N64, check_code: BYTES, binary_coeff: Binary, location: Tables(&LOCATION),
        encrypt_mode: N32, decrypt_size: N64
    }
    LOCATION { name: Text, offset: N64, size: N64 }
    COMMANDS {
        bdc_num: N32, gdma_num: N32, binary_bdc: Binary, binary_gdma: Binary, bdc_cmd_byte: N32,
        gdma_cmd_byte: N32, reloc_entries: Array(12, 4)
    }
    CORE_COMMANDS {
        gdma_tiu_commands: Tables(&COMMANDS), sdma_commands: Binaries, hau_commands: Binaries,
        cdma_commands: Binaries
    }
    STAGE_IR { ir_info_len: N32, height_high: N32, height_low: N32, width_high: N32, width_low: N32 }
    SUBNET {
        subnet_mode: N32, cmd_group: Tables(&COMMANDS), cpu_param: Tables(&CPU_LAYER),
        input_tensor: Tables(&TENSOR), output_tensor: Tables(&TENSOR), is_dynamic: N32,
        ir_offset: N32, ir_len: N32, n_dynamic: N32, h_w_dynamic: N32, id: N32,
        next_subnet_ids: N32S, merge_param: Table(&MERGE), switch_param: Table(&SWITCH),
        core_commands: Tables(&CORE_COMMANDS), run_core: N32
    }
    CPU_LAYER { op_type: N32, binary_param: Binary, cpu_const: Tables(&CPU_CONSTANT), is_custom: N32 }
    CPU_CONSTANT { name: Text, const_data: Binary, check_code: BYTES }
    MERGE { output_from: Tables(&MERGE_SOURCE) }
    MERGE_SOURCE { indice: N32S }
    SWITCH { output_from: N32S, output_branch: N32S }
}
