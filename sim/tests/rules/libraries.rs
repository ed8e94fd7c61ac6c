//! Kernels' arguments, and the stand-ins for cuBLAS, cuRAND, NVRTC and the runtime.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::mem;

use super::*;

/// Calls a stand-in whose parameters are all integers or pointers, and returns its status.
fn call<const N: usize>(cuda: Cuda, name: &CStr, given: [u64; N]) -> u32 {
    #[rustfmt::skip]
    type Widest = unsafe extern "C" fn(
        u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64,
    ) -> u32;
    let [a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r] =
        std::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
    // SAFETY: each such parameter takes one 8-byte slot, and a function ignores those after its
    // own.
    unsafe {
        let function = mem::transmute::<usize, Widest>(cuda.symbol(name).unwrap());
        function(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r)
    }
}

/// Calls a function whose first parameter is its result.
fn make(cuda: Cuda, name: &CStr, [first, second]: [u64; 2]) -> Result<u64, u32> {
    let mut made = 0_u64;
    match call(cuda, name, [&raw mut made as u64, first, second]) {
        0 => Ok(made),
        status => Err(status),
    }
}

/// A batch of two products of a 2 by 4 and a transposed 3 by 4 matrix: 64, 96 and 48 bytes.
fn gemm(cuda: Cuda, handle: u64, [a, b, c]: [u64; 3]) -> u32 {
    let arguments = [handle, 0, 1, 2, 3, 4, 0, a, 2, 8, b, 3, 12, 0, c, 2, 6, 2];
    call(cuda, c"cublasSgemmStridedBatched", arguments)
}

#[test]
fn a_product_touches_exactly_its_matrices_on_its_stream() {
    on_card(|sim, cuda| {
        let (handle, stream) = (
            make(cuda, c"cublasCreate_v2", [0; 2]).unwrap(),
            cuda.create_stream().unwrap(),
        );
        call(cuda, c"cublasSetStream_v2", [handle, stream.0 as u64]);
        let (address, _) = mapped_page(cuda);
        let matrices = [address, address + 512, address + 1024];
        for (shortfall, expected) in [(0, 0), (1, 3)] {
            for (at, bytes) in matrices.into_iter().zip([64, 96, 48]) {
                sim.block_begin(at, bytes - shortfall);
            }
            assert_eq!(gemm(cuda, handle, matrices), 0);
            broke(sim, &vec![Rule::OutsideBlock; expected]);
            matrices.into_iter().for_each(|at| sim.block_end(at));
        }
        assert_eq!(cuda.query_stream(stream), Err(Code::NOT_READY));
    });
}

#[test]
fn random_numbers_and_the_runtime_reach_the_same_memory() {
    isolated(settings(), |sim| {
        let cuda = sim.cuda();
        let address = make(cuda, c"cudaMallocAsync", [512, 0]).unwrap();
        let generator = make(cuda, c"curandCreateGenerator", [100, 0]).unwrap();
        call(cuda, c"curandGenerateUniform", [generator, address, 128]);
        broke(sim, &[]);
        call(
            cuda,
            c"curandGenerateUniformDouble",
            [generator, address, 65],
        );
        broke(sim, &[Rule::UnmappedAddress]);
        assert_eq!(call(cuda, c"cudaFreeAsync", [address, 0]), 0);
        assert_eq!(make(cuda, c"cudaMalloc", [2 * GIB, 0]), Err(2));
        assert_eq!(
            [(); 2].map(|()| call(cuda, c"cudaGetLastError", [])),
            [2, 0]
        );
        assert_eq!(sim.calls("cuMemAllocAsync"), 0);
    });
}

#[test]
fn a_launch_touches_the_pointers_that_nvrtc_found() {
    on_card(|sim, cuda| {
        let source = c"extern \"C\" __global__ void scale(unsigned long n, float* x) {}";
        let program = make(cuda, c"nvrtcCreateProgram", [source.as_ptr() as u64, 0]).unwrap();
        let mut size = 0_usize;
        call(cuda, c"nvrtcGetPTXSize", [program, &raw mut size as u64]);
        let mut ptx = vec![1_u8; size];
        call(cuda, c"nvrtcGetPTX", [program, ptx.as_mut_ptr() as u64]);
        let module = cuda
            .load_module(&CString::from_vec_with_nul(ptx).unwrap())
            .unwrap();

        let nowhere = cuda.reserve(PAGE).unwrap();
        let launch = |name, arguments: [u64; 2]| {
            // SAFETY: the kernel takes two arguments.
            unsafe { cuda.launch(cuda.function(module, name).unwrap(), &arguments, OWN) }.unwrap();
        };
        launch(c"scale", [nowhere, 0]);
        broke(sim, &[]);
        launch(c"scale", [4, nowhere]);
        broke(sim, &[Rule::UnmappedAddress]);
        assert_eq!(sim.report().unknown_launches, 0);
        launch(c"undeclared", [4, nowhere]);
        assert_eq!(sim.report().unknown_launches, 1);
    });
}

#[test]
fn charges_take_memory_that_a_full_card_lacks() {
    bound(settings().charges(true), |sim, cuda| {
        let context = sim.used_bytes(0);
        let handle = make(cuda, c"cublasCreate_v2", [0; 2]).unwrap();
        assert!(0 < context && context < sim.used_bytes(0));
        let kernel = cuda
            .function(cuda.load_module(c".entry idle() {}").unwrap(), c"idle")
            .unwrap();
        // SAFETY: the kernel takes no argument.
        let launch = || unsafe { cuda.launch(kernel, &[], OWN) };

        let matrices = [cuda.alloc(512).unwrap(); 3];
        let rest = cuda.alloc(cuda.memory_info().unwrap().0).unwrap();
        assert_eq!(
            (gemm(cuda, handle, matrices), launch()),
            (3, Err(Code::OUT_OF_MEMORY))
        );
        assert_eq!(make(cuda, c"cublasCreate_v2", [0; 2]), Err(3));
        cuda.free(rest).unwrap();
        assert_eq!((gemm(cuda, handle, matrices), launch()), (0, Ok(())));

        cuda.reset_primary(0).unwrap();
        assert_eq!(
            (call(cuda, c"cublasDestroy_v2", [handle]), sim.used_bytes(0)),
            (0, 0)
        );
    });
}
