//! Tells the program's own functions from those of the libraries that allocate for it.

/// Whole names, since a program may well be called `candle_server` or `burn_demo`.
const CRATES: [&str; 41] = [
    "alloc",
    "backtrace",
    "burn",
    "burn_autodiff",
    "burn_backend",
    "burn_core",
    "burn_cubecl",
    "burn_cubecl_fusion",
    "burn_cuda",
    "burn_dispatch",
    "burn_fusion",
    "burn_ir",
    "burn_nn",
    "burn_optim",
    "burn_std",
    "burn_store",
    "burn_tensor",
    "burn_train",
    "candle_core",
    "candle_flash_attn",
    "candle_nn",
    "candle_onnx",
    "candle_transformers",
    "core",
    "cudarc",
    "futures_executor",
    "futures_util",
    "hashbrown",
    "pyo3",
    "rayon",
    "rayon_core",
    "std",
    "tallow",
    "tallow_burn",
    "tallow_candle",
    "tallow_preload",
    "tallow_sim",
    "test",
    "tokio",
    "tracing",
    "__rustc",
];
/// Families of crates that no program is named like.
const CRATE_STARTS: [&str; 2] = ["cubecl", "cubek"];
/// PyTorch's namespaces, which include its unwinder's.
const NAMESPACES: [&str; 5] = ["at", "c10", "c10d", "pybind11", "torch"];
/// Of the names in C and C++: those namespaces when mangled, the runtimes, and Python.
const SYMBOL_STARTS: [&str; 19] = [
    "_ZN2at",
    "_ZN3c10",
    "_ZN5torch",
    "_ZNSt",
    "_ZSt",
    "__",
    "_Unwind",
    "_Py",
    "Py",
    "THP",
    "cublas",
    "cudnn",
    "nccl",
    "tallow_",
    "cfunction_",
    "method_vectorcall",
    "slot_tp_",
    "pymain_",
    "clone3",
];
const THREAD_STARTS: [&str; 3] = ["_start", "clone", "start_thread"];
/// Where the files of dependencies, the standard library and tallow itself are.
const FOLDERS: [&str; 6] = [
    "/.cargo/",
    "/rustc/",
    "/rustlib/",
    "/site-packages/",
    "/dist-packages/",
    concat!(env!("CARGO_MANIFEST_DIR"), "/src/"),
];

/// Whether a frame is the program's own. `file` is empty if it is not known.
pub fn is_own_code(function: &str, file: &str) -> bool {
    !is_in_library(file) && !is_entry_point(function) && is_own_name(function)
}

/// Whether it is one of the functions through which programs allocate.
pub(super) fn is_entry_point(function: &str) -> bool {
    let starts = ["tallow::hook::", "cuMem", "cudaMalloc"];
    starts.iter().any(|start| function.starts_with(start))
}

/// With line tables alone, a function is known only by its last name and its file.
fn is_in_library(file: &str) -> bool {
    let file = file.replace('\\', "/");
    // As in `candle-core/src` and `cudarc-0.19.4/src`. A program may have a folder called `core`.
    let is_of_library = |(start, _)| {
        let folder = file[..start].rsplit('/').next().unwrap_or_default();
        let is_word = |part: &&str| !part.starts_with(|c: char| c.is_ascii_digit());
        let name = Vec::from_iter(folder.split('-').take_while(is_word)).join("_");
        folder.contains('-') && is_library(&name)
    };
    FOLDERS.iter().any(|folder| file.contains(folder))
        || file.match_indices("/src/").any(is_of_library)
}

fn is_own_name(function: &str) -> bool {
    let is_own_path = |path| crate_of(path).is_some_and(|name| !is_library(name));
    match function.strip_prefix('<') {
        // In `<Type as Trait>::method`, the code is the program's if either is.
        Some(both) => is_own_path(both) || trait_of(both).is_some_and(is_own_path),
        None if function.contains("::") => is_own_path(function),
        None => {
            let is_reserved = SYMBOL_STARTS
                .iter()
                .any(|start| function.starts_with(start));
            !is_reserved && !THREAD_STARTS.contains(&function)
        }
    }
}

fn is_library(name: &str) -> bool {
    CRATES.contains(&name)
        || NAMESPACES.contains(&name)
        || CRATE_STARTS.iter().any(|start| name.starts_with(start))
}

/// The first name of the path that `text` begins with. A built-in type or a parameter has none.
fn crate_of(text: &str) -> Option<&str> {
    let text = text.trim_start_matches(['&', '<']);
    let text = text.trim_start_matches("mut ").trim_start_matches("dyn ");
    let (name, _) = text.split_once("::")?;
    let is_name = name.chars().all(|c| c.is_alphanumeric() || c == '_');
    is_name.then_some(name)
}

/// What follows the outermost ` as `.
fn trait_of(both: &str) -> Option<&str> {
    both.match_indices(" as ").find_map(|(start, word)| {
        let count = |part| both[..start].matches(part).count();
        (count("<") + count("->") == count(">")).then(|| &both[start + word.len()..])
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_alone_tell_whose_a_function_is() {
        for function in [
            "candle_server::Model::forward",
            "<app::Layer as candle_core::Module>::forward",
            "<&mut app::Cache as core::clone::Clone>::clone",
            "<candle_core::Tensor as app::Rotate>::rotate",
            "<app::Model<burn_cuda::Cuda>>::forward",
            "handle_request",
            "main",
        ] {
            assert!(is_own_code(function, ""), "{function}");
        }
        for function in [
            "candle_core::tensor::Tensor::matmul",
            "candle_nn::kv_cache::Cache::append",
            "candle_transformers::models::llama::Llama::forward",
            "cudarc::driver::safe::core::CudaStream::alloc",
            "<f32 as candle_core::Map1>::map",
            "<alloc::vec::Vec<app::Layer> as core::iter::FromIterator<app::Layer>>::from_iter",
            "<core::iter::Map<<T as app::Load>::Parts, F> as core::iter::Iterator>::fold",
            "<[app::Layer] as core::clone::Clone>::clone",
            "cubecl_runtime::memory::Pool::reserve",
            "torch::unwind::unwind()",
            "c10::cuda::CUDACachingAllocator::Native::malloc(int, unsigned long)",
            "std::_Function_handler<void (), app::Job>::_M_invoke",
            "_ZN2at6native10empty_cudaEN3c108ArrayRefIlEE",
            "_PyEval_EvalFrameDefault",
            "__libc_start_main",
            "cudaMallocAsync",
            "start_thread",
        ] {
            assert!(!is_own_code(function, ""), "{function}");
        }
    }

    #[test]
    fn a_bare_name_goes_by_its_file() {
        for (file, is_own) in [
            ("/home/me/app/src/model.rs", true),
            ("/home/me/app/core/src/model.rs", true),
            ("/home/me/candle-server/src/model.rs", true),
            ("/me/.cargo/registry/src/i/any-1.0.0/src/lib.rs", false),
            ("/r/registry/src/index-1/cudarc-0.19.4/src/result.rs", false),
            (
                "/r/git/checkouts/candle-1f/a2/candle-nn/src/linear.rs",
                false,
            ),
            ("/rustc/59807616e/library/core/src/ops/function.rs", false),
            ("C:\\venv\\site-packages\\torch\\nn\\linear.py", false),
            (concat!(env!("CARGO_MANIFEST_DIR"), "/src/lib.rs"), false),
        ] {
            assert_eq!(is_own_code("forward", file), is_own, "{file}");
        }
    }

    #[test]
    fn the_entry_points_are_where_they_are_looked_for() {
        let entry = std::any::type_name_of_val(&crate::hook::entries::cuMemAllocAsync);
        assert!(is_entry_point(entry), "{entry}");
    }
}
