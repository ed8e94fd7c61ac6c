//! Finds the `extern "C"` function definitions in preprocessed CUDA source. Only those can be named
//! from Rust, so the rest of the language need not be understood, only skipped.

const C_LINKAGE: [&str; 2] = ["extern", "\"C\""];

/// Words that are followed by parentheses and yet do not name the function.
const ATTRIBUTES: [&str; 5] = [
    "__attribute__",
    "__cluster_dims__",
    "__declspec",
    "__launch_bounds__",
    "__maxnreg__",
];

/// Words that keep a function out of the module's symbols.
const NOT_EXPORTED: [&str; 4] = ["__device__", "inline", "static", "template"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Kernel,
    Host,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parameter {
    Pointer,
    Scalar {
        bits: u8,
    },
    /// A structure or a type alias, whose size is not known.
    Opaque,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Function {
    pub name: String,
    pub kind: Kind,
    pub parameters: Vec<Parameter>,
}

pub fn with_c_linkage(source: &str) -> Vec<Function> {
    let tokens = tokens(source);
    let mut functions = Vec::new();
    let mut rest = tokens.as_slice();
    while let Some(start) = rest.windows(2).position(|pair| pair == C_LINKAGE) {
        rest = &rest[start + C_LINKAGE.len()..];
        if rest.first() == Some(&"{") {
            let (mut block, after) = split_group(rest);
            while !block.is_empty() {
                functions.extend(take_item(&mut block));
            }
            rest = after;
        } else {
            functions.extend(take_item(&mut rest));
        }
    }
    functions
}

/// Takes one declaration or definition off `rest`, and returns it if it defines a function.
fn take_item(rest: &mut &[&str]) -> Option<Function> {
    let mut words: Vec<&str> = Vec::new();
    let mut signature = None;
    loop {
        match *rest.first()? {
            ";" => {
                *rest = &rest[1..];
                return None;
            }
            "{" => {
                *rest = split_group(rest).1;
                break;
            }
            "(" => {
                let (inside, after) = split_group(rest);
                let name = words.last().filter(|word| !ATTRIBUTES.contains(word));
                signature = signature.or(name.map(|name| (*name, inside)));
                *rest = after;
            }
            word => {
                words.push(word);
                *rest = &rest[1..];
            }
        }
    }
    let (name, parameter_list) = signature?;
    let is_exported = !words.iter().any(|word| NOT_EXPORTED.contains(word));
    (is_exported && name.chars().all(is_word_character)).then(|| Function {
        name: name.to_owned(),
        kind: if words.contains(&"__global__") {
            Kind::Kernel
        } else {
            Kind::Host
        },
        parameters: parameters(parameter_list),
    })
}

fn parameters(list: &[&str]) -> Vec<Parameter> {
    if matches!(list, [] | ["void"]) {
        return Vec::new();
    }
    // What is nested, such as a template's arguments, neither ends a parameter nor decides its kind.
    let mut depth = 0;
    let mut outermost = list.to_vec();
    outermost.retain(|token| {
        depth += i32::from(matches!(*token, "<" | "(")) - i32::from(matches!(*token, ">" | ")"));
        depth == 0
    });
    outermost
        .split(|token| *token == ",")
        .map(classify)
        .collect()
}

fn classify(parameter: &[&str]) -> Parameter {
    let mut declaration = parameter.iter().take_while(|token| **token != "=");
    if (declaration.clone()).any(|token| matches!(*token, "*" | "[" | "&")) {
        return Parameter::Pointer;
    }
    let is_unsigned = parameter.contains(&"unsigned");
    let bits = declaration.find_map(|word| bits_of(word));
    match bits.or(is_unsigned.then_some(32)) {
        Some(bits) => Parameter::Scalar { bits },
        None => Parameter::Opaque,
    }
}

fn bits_of(type_name: &str) -> Option<u8> {
    match type_name {
        "bool" | "char" | "int8_t" | "uint8_t" | "__nv_fp8_e4m3" | "__nv_fp8_e5m2" => Some(8),
        "short" | "int16_t" | "uint16_t" | "half" | "__half" | "nv_bfloat16" | "__nv_bfloat16" => {
            Some(16)
        }
        "int" | "int32_t" | "uint32_t" | "float" => Some(32),
        "long" | "int64_t" | "uint64_t" | "size_t" | "ptrdiff_t" | "uintptr_t" | "double" => {
            Some(64)
        }
        _ => None,
    }
}

/// Splits `tokens`, which start with a bracket, into what it encloses and what follows its match.
fn split_group<'a, 'b>(tokens: &'a [&'b str]) -> (&'a [&'b str], &'a [&'b str]) {
    let mut depth = 0;
    let close = tokens.iter().position(|token| {
        depth += i32::from(matches!(*token, "{" | "(")) - i32::from(matches!(*token, "}" | ")"));
        depth == 0
    });
    match close {
        Some(close) => (&tokens[1..close], &tokens[close + 1..]),
        None => (&tokens[1..], &[]),
    }
}

/// Words, quoted literals and single marks. Lines that the preprocessor left, `#pragma`, are dropped.
fn tokens(source: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    for line in source.lines() {
        let mut rest = line.trim_start();
        if rest.starts_with('#') {
            continue;
        }
        while let Some(first) = rest.chars().next() {
            let length = match first {
                '"' | '\'' => literal_length(rest, first).unwrap_or(1),
                _ if is_word_character(first) => rest
                    .find(|next| !is_word_character(next))
                    .unwrap_or(rest.len()),
                _ => first.len_utf8(),
            };
            tokens.push(&rest[..length]);
            rest = rest[length..].trim_start();
        }
    }
    tokens
}

fn literal_length(text: &str, quote: char) -> Option<usize> {
    let mut characters = text.char_indices().skip(1);
    loop {
        match characters.next()? {
            (_, '\\') => _ = characters.next(),
            (index, character) if character == quote => return Some(index + 1),
            _ => {}
        }
    }
}

fn is_word_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

#[cfg(test)]
mod tests {
    use super::Parameter::{Opaque, Pointer, Scalar};
    use super::*;

    fn names(source: &str) -> Vec<(String, Kind)> {
        let functions = with_c_linkage(source).into_iter();
        functions.map(|found| (found.name, found.kind)).collect()
    }

    #[test]
    fn tells_pointers_from_sizes() {
        let functions = with_c_linkage(
            r#"extern "C" __global__ void __launch_bounds__(32, 2) scale(
                   const size_t count, const float *__restrict__ input, int rows[], unsigned step,
                   Pair<int *, long> pair, __half factor, unsigned long long seed) {}"#,
        );
        let [bits_16, bits_32, bits_64] = [16, 32, 64].map(|bits| Scalar { bits });
        assert_eq!(functions[0].name, "scale");
        assert_eq!(
            functions[0].parameters,
            [bits_64, Pointer, Pointer, bits_32, Opaque, bits_16, bits_64]
        );
    }

    #[test]
    fn keeps_only_exported_definitions() {
        let source = r#"
            __global__ void mangled(int *a) {}
            extern "C" void declared(int a);
            extern "C" {
                struct Shape { int rows; };
                static int helper(void) { return '}'; }
                __device__ float square(float a) { return a * a; }
                #pragma nv_diag_suppress 20012
                __global__ void kernel(void) { printf("\" } extern \"C\""); }
                int launch(void *stream) { kernel<<<1, 1>>>(); }
            }"#;
        let expected = [("kernel", Kind::Kernel), ("launch", Kind::Host)];
        assert_eq!(names(source), expected.map(|(n, kind)| (n.into(), kind)));
    }

    #[test]
    fn survives_a_source_cut_off_anywhere() {
        let source =
            r#"extern "C" { __global__ void é(char a = '\'') {} void f(int *b) { "x"; } }"#;
        for (end, _) in source.char_indices() {
            assert!(names(&source[..end]).len() <= 1);
        }
    }
}
