//! Runs the program on the CPU with MiniLM's real weights, which it downloads once.

use std::fs;
use std::process::{Command, Output};
use std::sync::LazyLock;

use serde_json::Value;

const TEXT: &str = "A cat sleeps on the sofa.\nThe kitten is napping on the couch.\n\n\
                    Interest rates rose again in March.\n";

/// The downloaded files, so that tests do not race to fetch them.
static FOLDER: LazyLock<String> = LazyLock::new(|| {
    let names = ["config.json", "tokenizer.json", "model.safetensors"];
    let files = names.map(|name| embed::model_file(embed::MINILM, name).unwrap());
    files[0].parent().unwrap().to_str().unwrap().to_owned()
});

fn run(text: &[u8], model: &str, settings: &str) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_embed"));
    command
        .arg(file.path())
        .args(["--cpu", "--batch=2", "--model", model]);
    command.env("TALLOW_CONF", settings).output().unwrap()
}

fn rows(output: &Output) -> Vec<(u64, Vec<f32>)> {
    assert!(output.status.success(), "{}", summary(output));
    let lines = str::from_utf8(&output.stdout).unwrap().lines();
    let row = |mut row: Value| {
        let embedding = serde_json::from_value(row["embedding"].take()).unwrap();
        (row["line"].as_u64().unwrap(), embedding)
    };
    lines.map(|line| row(line.parse().unwrap())).collect()
}

fn summary(output: &Output) -> &str {
    str::from_utf8(&output.stderr).unwrap()
}

#[test]
fn embeddings_mean_something_and_do_not_depend_on_the_allocator() {
    let system = run(TEXT.as_bytes(), &FOLDER, "enabled:false");
    let rows = rows(&system);
    let [(1, cat), (2, kitten), (4, rates)] = &rows[..] else {
        panic!("{rows:?}");
    };
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    assert!(cat.len() == 384 && (dot(cat, cat) - 1.0).abs() < 1e-5);
    assert!(dot(cat, kitten) > 0.5 && dot(cat, rates) < 0.2);

    // As an editor on Windows saves it. Floats are printed exactly, so equal text is equal bits.
    let saved = format!("\u{feff}{}", TEXT.replace('\n', "\r\n"));
    let tallow = run(saved.as_bytes(), embed::MINILM, "");
    assert!(tallow.stdout == system.stdout, "{}", summary(&tallow));
    let was_pooled = |output| !summary(output).contains("hits: 0,");
    assert!(!was_pooled(&system));
    assert_eq!(was_pooled(&tallow), cfg!(target_os = "linux"));
}

#[test]
fn bad_input_is_named() {
    let empty = tempfile::tempdir().unwrap();
    let empty = empty.path().to_str().unwrap();
    let cases: [(&[u8], _, _); 3] = [
        (b"\xff\xfeh\0i\0", empty, "UTF-8"),
        (b"hi", empty, "has no config.json"),
        (b"hi", "./absent", "there is no folder ./absent"),
    ];
    for (text, model, cause) in cases {
        let output = run(text, model, "");
        assert_eq!(output.status.code(), Some(1));
        assert!(summary(&output).contains(cause), "{}", summary(&output));
    }
}
