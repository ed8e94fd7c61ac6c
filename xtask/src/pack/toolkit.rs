//! Enough of a CUDA toolkit to build for a real card on a machine that has none: NVIDIA's compiler
//! from its wheels, and libraries that only give the linker the right names.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, iter};

use xshell::{Shell, cmd};

const WHEELS: [&str; 5] = [
    "nvidia-cuda-cccl",
    "nvidia-cuda-crt",
    "nvidia-cuda-nvcc",
    "nvidia-cuda-runtime",
    "nvidia-nvvm",
];

/// CUDA 13.0's libraries: the prefix of each one's functions, its link name and its version. The first
/// prefix that matches decides.
const LIBRARIES: [(&str, &str, u32); 6] = [
    ("cublasLt", "libcublasLt.so", 13),
    ("cublas", "libcublas.so", 13),
    ("curand", "libcurand.so", 10),
    ("cuda", "libcudart.so", 13),
    ("nvrtc", "libnvrtc.so", 13),
    ("cu", "libcuda.so", 1),
];

pub struct Toolkit {
    root: PathBuf,
}

impl Toolkit {
    pub fn install(shell: &Shell, root: &Path) -> anyhow::Result<Self> {
        let wheels = root.join("wheels");
        if !wheels.exists() {
            cmd!(shell, "python3 -m pip install --quiet --target {wheels}")
                .args(WHEELS.map(|name| format!("{name}==13.0.*")))
                .run()?;
        }
        shell.create_dir(root.join("bin"))?;
        shell.copy_file("xtask/src/pack/nvcc.sh", root.join("bin/nvcc"))?;
        write_link_libraries(shell, &root.join("link"))?;
        let root = root.to_owned();
        Ok(Self { root })
    }

    pub fn environment(&self) -> anyhow::Result<[(&'static str, OsString); 5]> {
        let path = env::var_os("PATH").unwrap_or_default();
        let path = iter::once(self.root.join("bin")).chain(env::split_paths(&path));
        Ok([
            ("PATH", env::join_paths(path)?),
            ("CUDA_HOME", self.root.clone().into()),
            ("NVCC", self.root.join("bin/nvcc").into()),
            ("LIBRARY_PATH", self.root.join("link").into()),
            ("CUDA_COMPUTE_CAP", "90".into()),
        ])
    }
}

/// The simulated driver exports every function that the programs call, but from one library. A
/// program linked against it would not load the real cuBLAS, so its names are sorted into six.
fn write_link_libraries(shell: &Shell, directory: &Path) -> anyhow::Result<()> {
    let simulated = tallow_sim::libraries()?.join("libcuda.so.1");
    let symbols = cmd!(
        shell,
        "nm --dynamic --defined-only --just-symbols {simulated}"
    )
    .read()?;
    let mut sources = BTreeMap::from(LIBRARIES.map(|library| (library, String::new())));
    for symbol in symbols.lines() {
        let library = (LIBRARIES.iter()).find(|(prefix, ..)| symbol.starts_with(prefix));
        if let Some(source) = library.and_then(|library| sources.get_mut(library)) {
            *source += &format!("void {symbol}(void) {{}}\n");
        }
    }
    shell.create_dir(directory)?;
    for ((_, name, version), source) in sources {
        let soname = format!("-Wl,-soname,{name}.{version}");
        cmd!(
            shell,
            "cc -shared -fPIC {soname} -o {directory}/{name} -x c -"
        )
        .stdin(source)
        .quiet()
        .run()?;
    }
    Ok(())
}
