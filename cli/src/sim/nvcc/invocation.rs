//! The part of `nvcc`'s command line that matters when nothing is compiled.

use std::path::{Path, PathBuf};

use anyhow::Context;

const INPUT_EXTENSIONS: [&str; 6] = ["cu", "cpp", "cc", "cxx", "c", "o"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    Version,
    ListCodes,
    ListArchitectures,
    Ptx,
    Object,
    Archive,
}

#[derive(Debug)]
pub struct Invocation {
    pub task: Task,
    pub inputs: Vec<PathBuf>,
    /// The `-I`, `-D` and `-U` options, each as one word.
    pub preprocessor_options: Vec<String>,
    output_file: Option<PathBuf>,
    output_directory: PathBuf,
}

impl Invocation {
    /// Options that only steer code generation are passed over.
    pub fn parse(arguments: &[String]) -> anyhow::Result<Self> {
        let mut task = None;
        let mut inputs = Vec::new();
        let mut preprocessor_options = Vec::new();
        let mut output_file = None;
        let mut output_directory = PathBuf::new();

        let mut words = arguments.iter().map(String::as_str);
        while let Some(word) = words.next() {
            let (option, mut attached) = match word.split_once('=') {
                Some((option, value)) => (option, Some(value)),
                None => (word, None),
            };
            let mut value = || {
                let value = attached.take().or_else(|| words.next());
                value.with_context(|| format!("nvcc's option {option} needs a value"))
            };
            match option {
                "--version" | "-V" => task = Some(Task::Version),
                "--list-gpu-code" | "-code-ls" => task = Some(Task::ListCodes),
                "--list-gpu-arch" | "-arch-ls" => task = Some(Task::ListArchitectures),
                "--ptx" | "-ptx" => task = Some(Task::Ptx),
                "--compile" | "-c" | "--device-c" | "-dc" => task = Some(Task::Object),
                "--lib" | "-lib" => task = Some(Task::Archive),
                "--output-file" | "-o" => output_file = Some(value()?.into()),
                "--output-directory" | "-odir" => output_directory = value()?.into(),
                "--include-path" | "-I" => preprocessor_options.push(format!("-I{}", value()?)),
                "--define-macro" | "-D" => preprocessor_options.push(format!("-D{}", value()?)),
                "--undefine-macro" | "-U" => preprocessor_options.push(format!("-U{}", value()?)),
                // Their values look like options or inputs, and are neither.
                "--compiler-options" | "-Xcompiler" | "-Xptxas" | "-Xlinker" | "-ccbin" => {
                    value()?;
                }
                _ if matches!(word.get(..2), Some("-I" | "-D" | "-U")) => {
                    preprocessor_options.push(word.to_owned());
                }
                _ if is_input(word) => inputs.push(word.into()),
                _ => {}
            }
        }
        let task = task.context(
            "the stand-in nvcc of `tallow sim` makes only PTX (--ptx), objects (-c) and \
             archives (--lib)",
        )?;
        Ok(Self {
            task,
            inputs,
            preprocessor_options,
            output_file,
            output_directory,
        })
    }

    /// Where the result for `source` goes.
    pub fn output_for(&self, source: &Path, extension: &str) -> PathBuf {
        self.output_file.clone().unwrap_or_else(|| {
            let name = source.file_name().unwrap_or_default();
            self.output_directory.join(name).with_extension(extension)
        })
    }
}

fn is_input(word: &str) -> bool {
    let extension = Path::new(word).extension().unwrap_or_default();
    !word.starts_with('-') && INPUT_EXTENSIONS.iter().any(|known| extension == *known)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> anyhow::Result<Invocation> {
        Invocation::parse(&line.split(' ').map(String::from).collect::<Vec<_>>())
    }

    #[test]
    fn reads_a_ptx_build() {
        let invocation = parse(
            "-gencode=arch=compute_90a,code=sm_90a --ptx --default-stream per-thread \
             --output-directory out -std=c++17 -I include -DWIDTH=4 -Xcompiler -Dhost src/a.b.cu",
        )
        .unwrap();
        assert_eq!(invocation.task, Task::Ptx);
        assert_eq!(invocation.inputs, [Path::new("src/a.b.cu")]);
        assert_eq!(invocation.preprocessor_options, ["-Iinclude", "-DWIDTH=4"]);
        let output = invocation.output_for(&invocation.inputs[0], "ptx");
        assert_eq!(output, Path::new("out/a.b.ptx"));
    }

    #[test]
    fn an_output_file_is_not_an_input() {
        let invocation = parse("-c -o out/a.o a.cu").unwrap();
        assert_eq!(invocation.inputs, [Path::new("a.cu")]);
        let output = invocation.output_for(&invocation.inputs[0], "o");
        assert_eq!(output, Path::new("out/a.o"));
    }

    #[test]
    fn refuses_what_it_cannot_make() {
        let error = parse("a.cu -o program").unwrap_err();
        assert!(error.to_string().contains("makes only PTX"));
        let error = parse("-c a.cu -o").unwrap_err();
        assert!(error.to_string().contains("-o needs a value"));
    }
}
