//! Writes PTX that has kernels' signatures and no code.

use super::declarations::{Function, Parameter};

pub fn module(kernels: &[Function], capability: u32) -> String {
    let entries: String = kernels.iter().map(entry).collect();
    format!(
        "// Signatures only, from the stand-in compiler of `tallow sim`.\n\
         .version 9.0\n.target sm_{capability}\n.address_size 64\n{entries}"
    )
}

/// The body traps, so that such a build cannot give wrong answers quietly on a real card.
fn entry(kernel: &Function) -> String {
    let Function { name, .. } = kernel;
    let declare = |(index, parameter): (usize, &Parameter)| match parameter {
        Parameter::Pointer => format!("\t.param .u64 .ptr .global .align 1 {name}_param_{index}"),
        Parameter::Scalar { bits } => format!("\t.param .u{bits} {name}_param_{index}"),
        Parameter::Opaque => format!("\t.param .align 1 .b8 {name}_param_{index}[1]"),
    };
    let parameters: Vec<_> = kernel.parameters.iter().enumerate().map(declare).collect();
    let parameters = parameters.join(",\n");
    format!("\n.visible .entry {name}(\n{parameters}\n)\n{{\n\ttrap;\n}}\n")
}
