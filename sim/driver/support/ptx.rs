//! Reads kernels' signatures from PTX.

use std::collections::HashMap;

/// The size in bytes of each parameter of each `.entry` in `ptx`.
pub fn signatures(ptx: &str) -> HashMap<String, Vec<usize>> {
    ptx.split(".entry").skip(1).filter_map(signature).collect()
}

fn signature(entry: &str) -> Option<(String, Vec<usize>)> {
    let (name, rest) = entry.split_once('(')?;
    let (parameters, _) = rest.split_once(')')?;
    let parameters = parameters.split(',').filter(|text| !text.trim().is_empty());
    let sizes = parameters.map(size).collect::<Option<_>>()?;
    Some((name.trim().to_owned(), sizes))
}

/// The size of a parameter such as `.param .u64 .ptr .align 1 a` or `.param .align 8 .b8 b[24]`.
fn size(parameter: &str) -> Option<usize> {
    let bits: usize = parameter.split('.').find_map(|word| {
        let kind = word.split_whitespace().next()?;
        kind.strip_prefix(['u', 's', 'b', 'f'])?.parse().ok()
    })?;
    let count: usize = match parameter.split_once('[') {
        Some((_, count)) => count.split_once(']')?.0.trim().parse().ok()?,
        None => 1,
    };
    count.checked_mul(bits / 8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_scalars_pointers_and_structures() {
        let found = signatures(
            ".version 9.0\n.visible .entry add(\n\t.param .u64 .ptr .align 1 add_param_0,\n\
             \t.param .f32 add_param_1,\n\t.param .align 8 .b8 add_param_2[24]\n)\n{ ret; }\n\
             .entry idle() {}\n.entry odd(.param .texref t) {}",
        );
        assert_eq!(found["add"], [8, 4, 24]);
        assert_eq!(found["idle"], []);
        assert!(!found.contains_key("odd"));
    }
}
