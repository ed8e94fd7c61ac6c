//! The pluggable allocator, called from C++ as PyTorch calls it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::{UNLINKED, compile, library, simulate, under_tallow};

/// tallow finds PyTorch's classes in it, and sets the hooks itself.
static TORCH: LazyLock<PathBuf> = LazyLock::new(|| {
    let name = "-Wl,-soname,libtorch_cuda.so";
    compile(
        "torch.cpp",
        "torch",
        &["-DIS_TORCH", "-rdynamic", name, "-lcuda"],
    )
});
/// Sets the hooks by their exported names.
static OTHER: LazyLock<PathBuf> = LazyLock::new(|| compile("torch.cpp", "not-torch", &["-lcuda"]));

/// Started plainly, the driver serves the streams that the program creates; preloaded, tallow does.
fn run_in_every_way(scenario: &str) {
    let library = library();
    let starts: [fn(&Path) -> Command; 2] = [|program| Command::new(program), under_tallow];
    for program in [&*TORCH, &*OTHER] {
        for start in starts {
            let (run, _) = simulate(start(program).args([scenario, &library]));
            run.expect_status(0);
        }
    }
}

#[test]
fn a_recorded_stream_keeps_the_block_and_holds_up_no_other() {
    run_in_every_way("streams");
}

#[test]
fn blocks_that_other_streams_have_used_come_back_on_a_full_card() {
    run_in_every_way("crowded");
}

#[test]
fn a_recorded_stream_may_be_on_another_card() {
    run_in_every_way("two_cards");
}

#[test]
fn freeing_a_recorded_block_leaves_a_capture_valid() {
    run_in_every_way("captures");
}

#[test]
fn a_failed_allocation_is_thrown() {
    run_in_every_way("failures");
}

#[test]
fn a_setting_that_cannot_be_kept_is_thrown() {
    let mut torch = Command::new(&*TORCH);
    torch.args(["settings", &library()]);
    let (run, _) = simulate(torch.env("TALLOW_CONF", "trace:nodir/x.csv"));
    run.expect_status(0);
}

#[test]
fn a_caller_in_c_needs_no_context_and_gets_null_for_a_failure() {
    let (run, report) = simulate(Command::new(&*UNLINKED).args(["torch", &library()]));
    let complaints = run.expect_status(0).stderr;
    assert!(complaints.contains("on GPU 99"), "{complaints}");
    assert!(report.calls_of("cuMemAllocAsync") < 3, "{report:?}");
    assert!(report.calls_of("cuMemCreate") > 0, "{report:?}");
}
