//! Derives PTX that holds only signatures from CUDA source, without compiling it.

use std::fmt::Write;

const QUALIFIERS: [&str; 4] = ["const", "volatile", "struct", "__grid_constant__"];
const SCALARS: [&str; 14] = [
    "bool",
    "char",
    "short",
    "int",
    "long",
    "unsigned",
    "signed",
    "float",
    "double",
    "size_t",
    "half",
    "__half",
    "__nv_bfloat16",
    "uint",
];

/// PTX with an empty `.entry` for each kernel in `source` whose pointers can all be found.
///
/// A parameter that holds no pointer is given as one byte, since nothing will read it.
pub fn signatures_only(source: &str) -> String {
    let mut ptx = String::from(
        "// Signatures only, for tallow's simulated driver.\n\
         .version 8.0\n.target sm_80\n.address_size 64\n",
    );
    for (name, parameters) in source.split("__global__").skip(1).filter_map(kernel) {
        let declare = |(index, parameter)| {
            let kind = parameter_kind(parameter, source)?;
            Some(format!(".param {kind} {name}_param_{index}"))
        };
        let declared: Option<Vec<_>> = parameters.into_iter().enumerate().map(declare).collect();
        if let Some(declared) = declared {
            let declared = declared.join(", ");
            let _ = writeln!(ptx, ".visible .entry {name}({declared}) {{ ret; }}");
        }
    }
    ptx
}

/// The name and parameters of the function declared at the start of `text`.
fn kernel(mut text: &str) -> Option<(&str, Vec<&str>)> {
    loop {
        let (before, rest) = text.split_once('(')?;
        let name = words(before).last()?;
        let (parameters, rest) = arguments(rest)?;
        // Attributes such as __launch_bounds__(256) come before the name.
        if !(name.starts_with("__") && name.ends_with("__")) {
            return Some((name, parameters));
        }
        text = rest;
    }
}

/// The comma-separated items up to the closing parenthesis, and the text after it.
fn arguments(text: &str) -> Option<(Vec<&str>, &str)> {
    let (mut items, mut start, mut depth) = (Vec::new(), 0, 0);
    for (at, character) in text.char_indices() {
        match (character, depth) {
            (',' | ')', 0) => {
                let item = text[start..at].trim();
                items.extend(Some(item).filter(|item| !["", "void"].contains(item)));
                start = at + 1;
                if character == ')' {
                    return Some((items, &text[start..]));
                }
            }
            ('(' | '<', _) => depth += 1,
            (')' | '>', _) => depth -= 1,
            _ => {}
        }
    }
    None
}

/// The PTX type of a parameter, unless it may hide a pointer.
fn parameter_kind(parameter: &str, source: &str) -> Option<&'static str> {
    if parameter.contains(['*', '[', '&']) {
        return Some(".u64");
    }
    let kind = words(parameter).find(|word| !QUALIFIERS.contains(word))?;
    let sized = kind
        .trim_end_matches("_t")
        .trim_end_matches(char::is_numeric);
    let is_plain = SCALARS.contains(&kind)
        || SCALARS.contains(&sized)
        || fields(kind, source).is_some_and(|fields| !fields.contains('*'));
    is_plain.then_some(".b8")
}

fn fields<'a>(name: &str, source: &'a str) -> Option<&'a str> {
    source.split("struct").skip(1).find_map(|definition| {
        let (head, body) = definition.split_once('{')?;
        let (fields, _) = body.split_once('}')?;
        (head.trim() == name).then_some(fields)
    })
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_')
        .filter(|word| !word.is_empty())
}

#[cfg(test)]
mod tests {
    use super::super::ptx::signatures;
    use super::*;

    #[test]
    fn finds_the_pointers_or_leaves_the_kernel_out() {
        let found = signatures(&signatures_only(
            r#"
            struct info_st { uint32 lengths[2]; };
            struct View { float* data; };
            extern "C" __global__ void __launch_bounds__(64) __cluster_dims__(1, 1, 1) add(
                array<float, 4> const* const __restrict__ a, const uint64_t n,
                __grid_constant__ info_st const info) {}
            extern "C" __global__ void idle(void) {}
            extern "C" __global__ void hidden(View view) {}
            "#,
        ));
        assert_eq!(found["add"], [8, 1, 1]);
        assert_eq!(found["idle"], []);
        assert!(!found.contains_key("hidden"));
    }
}
