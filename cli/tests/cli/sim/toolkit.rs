//! The stand-in toolkit, used as build scripts use it.

use super::Folder;
use crate::support::Run;

const KERNELS: &str = r#"
#include <cuda_fp16.h>
#include <cuda/std/limits>
#include "macros.cuh"
#if __CUDA_ARCH__ >= 800
FILL(__half, f16)
#else
FILL(float, old)
#endif
extern "C" int launch(void *stream) { fill_f16<<<1, 1>>>(0, 0, 0); return 9; }
"#;

const MACROS: &str = r#"
#include "cuda_bf16.h"
#define FILL(TYPE, NAME) extern "C" __global__ void fill_##NAME(TYPE *out, TYPE x, size_t n) {}
"#;

fn folder() -> Folder {
    let main = "int launch(void *); int main(void) { return launch(0); }";
    Folder::with(&[
        ("fill.cu", KERNELS),
        ("macros.cuh", MACROS),
        ("main.c", main),
    ])
}

fn output(script: &str) -> String {
    let run = Run::of(&mut folder().sim("", script));
    run.expect_status(0).stdout
}

#[test]
fn ptx_has_each_kernels_signature() {
    let ptx = output("nvcc --ptx --output-directory . fill.cu; cat fill.ptx");
    let entry = ".visible .entry fill_f16(
\t.param .u64 .ptr .global .align 1 fill_f16_param_0,
\t.param .u16 fill_f16_param_1,
\t.param .u64 fill_f16_param_2
)";
    assert!(ptx.contains(entry), "{ptx}");
    assert_eq!(ptx.matches(".entry").count(), 1, "{ptx}");
}

#[test]
fn host_functions_link_and_succeed() {
    let status = output(
        "nvcc -c -o fill.o fill.cu; nvcc --lib -o libfill.a fill.o
         cc main.c -L. -lfill -lcudart -lcublas -lcublasLt -lcurand -lnvrtc; ./a.out; echo $?",
    );
    assert_eq!(status, "0\n");
}

#[test]
fn a_missing_source_is_named() {
    let run = Run::of(&mut folder().sim("", "nvcc --ptx gone.cu")).expect_status(1);
    assert!(run.stderr.contains("gone.cu is not a file"));
}

#[test]
fn each_cudarc_is_told_a_release_that_it_knows() {
    for (minor, release) in [(13, "release 12.4,"), (19, "release 13.0,")] {
        let text = output(&format!(
            "export CARGO_PKG_NAME=cudarc CARGO_PKG_VERSION_MAJOR=0 CARGO_PKG_VERSION_MINOR={minor}
             nvcc --version"
        ));
        assert!(text.lines().nth(3).unwrap().contains(release), "{text}");
    }
}

#[test]
fn older_build_scripts_find_their_header_and_target() {
    let script = r#"test -f "$CUDA_ROOT/include/cuda.h"
        nvcc --list-gpu-code | grep -x "sm_$CUDA_COMPUTE_CAP""#;
    assert_eq!(output(script), "sm_80\n");
}

#[test]
fn builds_keep_out_of_the_usual_target_directory() {
    let folder = folder();
    let target = |options| {
        let mut command = folder.sim(options, r#"echo "$CARGO_TARGET_DIR""#);
        Run::of(command.env("CARGO_TARGET_DIR", "/builds")).stdout
    };
    assert_eq!(target(""), "/builds/tallow-sim\n");
    assert_eq!(target("--target-dir /elsewhere"), "/elsewhere\n");
}
