//! A stand-in for cuBLASLt. It keeps no descriptions, so a product touches its operands' whole
//! blocks.

use super::blas::status;
use super::pointers::Out;
use crate::call::Needs;
use crate::model::library::BLAS_BYTES;
use crate::model::work::Touch;
use crate::support::table::Handle;

/// Stands for every description of a product, a matrix or a preference.
const DESCRIPTION: Handle = 0x10;

export! { Needs::ImplicitInit, status;
    fn cublasLtCreate(call, handle: Out<Handle>) {
        handle.set_with(|| call.create_library([0, BLAS_BYTES[1]]))
    }
    fn cublasLtDestroy(call, handle: Handle) { call.destroy_library(handle) }
    fn cublasLtMatmulDescCreate | cublasLtMatrixLayoutCreate | cublasLtMatmulPreferenceCreate(
        _, description: Out<Handle>,
    ) {
        description.set(DESCRIPTION)
    }
    fn cublasLtMatmulDescSetAttribute | cublasLtMatrixLayoutSetAttribute
        | cublasLtMatmulPreferenceSetAttribute
        | cublasLtMatmulDescDestroy | cublasLtMatrixLayoutDestroy | cublasLtMatmulPreferenceDestroy(
        _, description: Handle,
    ) {
        crate::valid(description == DESCRIPTION)
    }
    fn cublasLtMatmulAlgoGetHeuristic(
        call, handle: Handle, _product: Handle, _a: Handle, _b: Handle, _c: Handle, _d: Handle,
        _preference: Handle, _wanted: i32, results: Out<[u64; 12]>, count: Out<i32>,
    ) {
        call.library(handle)?;
        results.set([0; 12])?;
        count.set(1)
    }
    fn cublasLtMatmul(
        call, handle: Handle, _product: Handle, _alpha: usize, a: u64, _a_layout: Handle,
        b: u64, _b_layout: Handle, _beta: usize, c: u64, _c_layout: Handle, d: u64,
        _d_layout: Handle, _algorithm: usize, workspace: u64, _workspace_bytes: u64,
        stream: Handle,
    ) {
        let pointers = [a, b, c, d, workspace].into_iter().filter(|&pointer| pointer != 0);
        call.library_work(handle, Some(stream), pointers.map(Touch::pointer).collect())
    }
}
