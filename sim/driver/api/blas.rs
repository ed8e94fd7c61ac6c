//! A stand-in for cuBLAS. A product computes nothing, but touches exactly its three matrices.

use super::pointers::Out;
use crate::Result;
use crate::call::{Call, Needs};
use crate::model::library::BLAS_BYTES;
use crate::model::work::Touch;
use crate::protocol::Code;
use crate::support::table::Handle;

/// A `cublasStatus_t`.
pub fn status(code: Code) -> u32 {
    match code {
        Code::NOT_INITIALIZED | Code::DEINITIALIZED | Code::NO_DEVICE => 1,
        Code::OUT_OF_MEMORY => 3,
        Code::INVALID_VALUE => 7,
        _ => 13,
    }
}

/// The bytes in one element of a `cudaDataType`.
pub fn element_bytes(kind: u32) -> i64 {
    match kind {
        5 => 16,
        1 | 4 | 11 | 13 | 24 | 26 => 8,
        0 | 6 | 10 | 12 | 15 => 4,
        2 | 7 | 9 | 14 | 20 | 22 => 2,
        _ => 1,
    }
}

/// A batch of column-major matrices. Distances are in elements.
#[derive(Clone, Copy)]
pub struct Matrices {
    pub address: u64,
    pub element_bytes: i64,
    pub column_distance: i64,
    pub batch_distance: i64,
}

impl Matrices {
    fn new(address: u64, element_bytes: i64, column_distance: i32, batch_distance: i64) -> Self {
        Self {
            address,
            element_bytes,
            column_distance: column_distance.into(),
            batch_distance,
        }
    }

    pub fn touch(self, rows: i64, columns: i64, batch: i64) -> Touch {
        if rows <= 0 || columns <= 0 || batch <= 0 {
            return Touch::range(self.address, 0);
        }
        let last = (batch - 1) * self.batch_distance + (columns - 1) * self.column_distance;
        Touch::range(self.address, ((last + rows) * self.element_bytes) as u64)
    }
}

/// C (m by n) from A (m by k) and B (k by n), each of which may be stored transposed.
fn gemm(
    call: &mut Call,
    handle: Handle,
    transposed: [u32; 2],
    sides: [i32; 4],
    [a, b, c]: [Matrices; 3],
) -> Result {
    let [m, n, k, batch] = sides.map(i64::from);
    let input = |matrices: Matrices, transposed, rows, columns| match transposed {
        0 => matrices.touch(rows, columns, batch),
        _ => matrices.touch(columns, rows, batch),
    };
    let touches = vec![
        input(a, transposed[0], m, k),
        input(b, transposed[1], k, n),
        c.touch(m, n, batch),
    ];
    call.library_work(handle, None, touches)
}

/// Exports the products of one element type.
macro_rules! typed_products {
    ($bytes:literal, $gemm:ident, $batched:ident) => {
        export! { Needs::ImplicitInit, status;
            fn $gemm(
                call, handle: Handle, ta: u32, tb: u32, m: i32, n: i32, k: i32, _alpha: usize,
                a: u64, lda: i32, b: u64, ldb: i32, _beta: usize, c: u64, ldc: i32,
            ) {
                let matrices = [(a, lda), (b, ldb), (c, ldc)];
                let matrices = matrices.map(|(at, ld)| Matrices::new(at, $bytes, ld, 0));
                gemm(call, handle, [ta, tb], [m, n, k, 1], matrices)
            }
            fn $batched(
                call, handle: Handle, ta: u32, tb: u32, m: i32, n: i32, k: i32, _alpha: usize,
                a: u64, lda: i32, sa: i64, b: u64, ldb: i32, sb: i64, _beta: usize,
                c: u64, ldc: i32, sc: i64, batch: i32,
            ) {
                let matrices = [(a, lda, sa), (b, ldb, sb), (c, ldc, sc)];
                let matrices = matrices.map(|(at, ld, step)| Matrices::new(at, $bytes, ld, step));
                gemm(call, handle, [ta, tb], [m, n, k, batch], matrices)
            }
        }
    };
}

typed_products!(2, cublasHgemm, cublasHgemmStridedBatched);
typed_products!(4, cublasSgemm_v2, cublasSgemmStridedBatched);
typed_products!(8, cublasDgemm_v2, cublasDgemmStridedBatched);

export! { Needs::ImplicitInit, status;
    fn cublasCreate_v2(call, handle: Out<Handle>) {
        handle.set_with(|| call.create_library(BLAS_BYTES))
    }
    fn cublasDestroy_v2(call, handle: Handle) { call.destroy_library(handle) }
    fn cublasSetStream_v2(call, handle: Handle, stream: Handle) {
        call.library(handle).map(|library| library.stream = stream)
    }
    fn cublasGetStream_v2(call, handle: Handle, stream: Out<Handle>) {
        stream.set(call.library(handle)?.stream)
    }
    fn cublasSetMathMode | cublasSetPointerMode_v2 | cublasSetWorkspace_v2(call, handle: Handle) {
        call.library(handle).map(drop)
    }
    fn cublasGetMathMode | cublasGetPointerMode_v2(call, handle: Handle, mode: Out<u32>) {
        call.library(handle).and_then(|_| mode.set(0))
    }
    fn cublasGemmEx(
        call, handle: Handle, ta: u32, tb: u32, m: i32, n: i32, k: i32, _alpha: usize,
        a: u64, a_kind: u32, lda: i32, b: u64, b_kind: u32, ldb: i32, _beta: usize,
        c: u64, c_kind: u32, ldc: i32,
    ) {
        let matrices = [(a, a_kind, lda), (b, b_kind, ldb), (c, c_kind, ldc)];
        let matrices = matrices.map(|(at, kind, ld)| Matrices::new(at, element_bytes(kind), ld, 0));
        gemm(call, handle, [ta, tb], [m, n, k, 1], matrices)
    }
    fn cublasGemmStridedBatchedEx(
        call, handle: Handle, ta: u32, tb: u32, m: i32, n: i32, k: i32, _alpha: usize,
        a: u64, a_kind: u32, lda: i32, sa: i64, b: u64, b_kind: u32, ldb: i32, sb: i64,
        _beta: usize, c: u64, c_kind: u32, ldc: i32, sc: i64, batch: i32,
    ) {
        let matrices = [(a, a_kind, lda, sa), (b, b_kind, ldb, sb), (c, c_kind, ldc, sc)];
        let matrices =
            matrices.map(|(at, kind, ld, step)| Matrices::new(at, element_bytes(kind), ld, step));
        gemm(call, handle, [ta, tb], [m, n, k, batch], matrices)
    }
    fn cublasSgemv_v2 | cublasDgemv_v2(
        call, handle: Handle, _transposed: u32, _m: i32, _n: i32, _alpha: usize,
        a: u64, _lda: i32, x: u64, _x_distance: i32, _beta: usize, y: u64,
    ) {
        call.library_work(handle, None, [a, x, y].map(Touch::pointer).into())
    }
}
