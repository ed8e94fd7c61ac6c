//! A stand-in for cuDNN. An operation computes nothing and needs no workspace, but touches the
//! blocks of its tensors.

use super::pointers::Out;
use crate::Result;
use crate::call::{Call, Needs};
use crate::model::work::Touch;
use crate::protocol::Code;
use crate::support::table::Handle;

/// Nothing is kept of a descriptor, so all can be one.
const DESCRIPTOR: usize = 1;

/// A `cudnnStatus_t` of version 9.
fn status(code: Code) -> u32 {
    match code {
        Code::NOT_INITIALIZED | Code::DEINITIALIZED | Code::NO_DEVICE => 1001,
        Code::INVALID_VALUE => 2000,
        Code::OUT_OF_MEMORY => 4003,
        _ => 5000,
    }
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetVersion() -> usize {
    91_200
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetCudartVersion() -> usize {
    13_000
}

export! { Needs::ImplicitInit, status;
    fn cudnnCreate(call, handle: Out<Handle>) { handle.set_with(|| call.create_library([0, 0])) }
    fn cudnnDestroy(call, handle: Handle) { call.destroy_library(handle) }
    fn cudnnSetStream(call, handle: Handle, stream: Handle) {
        call.library(handle).map(|library| library.stream = stream)
    }

    fn cudnnCreateActivationDescriptor | cudnnCreateConvolutionDescriptor
        | cudnnCreateFilterDescriptor | cudnnCreatePoolingDescriptor
        | cudnnCreateReduceTensorDescriptor | cudnnCreateTensorDescriptor(_, made: Out<usize>) {
        made.set(DESCRIPTOR)
    }
    fn cudnnDestroyActivationDescriptor | cudnnDestroyConvolutionDescriptor
        | cudnnDestroyFilterDescriptor | cudnnDestroyPoolingDescriptor
        | cudnnDestroyReduceTensorDescriptor | cudnnDestroyTensorDescriptor
        | cudnnSetActivationDescriptor | cudnnSetConvolution2dDescriptor
        | cudnnSetConvolutionGroupCount | cudnnSetConvolutionMathType
        | cudnnSetConvolutionNdDescriptor | cudnnSetFilter4dDescriptor | cudnnSetFilterNdDescriptor
        | cudnnSetPoolingNdDescriptor | cudnnSetReduceTensorDescriptor | cudnnSetTensor4dDescriptor
        | cudnnSetTensor4dDescriptorEx | cudnnSetTensorNdDescriptor | cudnnAdvVersionCheck
        | cudnnCnnVersionCheck | cudnnOpsVersionCheck(_) {
        Ok(())
    }

    // A result of all zeros is the first algorithm, with success and no memory.
    fn cudnnGetConvolutionForwardAlgorithm_v7 | cudnnGetConvolutionBackwardDataAlgorithm_v7
        | cudnnGetConvolutionBackwardFilterAlgorithm_v7(
        _, _handle: Handle, _a: usize, _b: usize, _convolution: usize, _c: usize, _most: i32,
        count: Out<i32>, results: Out<[u64; 6]>,
    ) {
        count.set(1).and(results.set([0; 6]))
    }
    fn cudnnGetConvolutionForwardWorkspaceSize | cudnnGetConvolutionBackwardDataWorkspaceSize
        | cudnnGetConvolutionBackwardFilterWorkspaceSize(
        _, _handle: Handle, _a: usize, _b: usize, _convolution: usize, _c: usize, _algorithm: u32,
        bytes: Out<usize>,
    ) {
        bytes.set(0)
    }
    fn cudnnGetReductionIndicesSize | cudnnGetReductionWorkspaceSize(
        _, _handle: Handle, _reduction: usize, _a: usize, _c: usize, bytes: Out<usize>,
    ) {
        bytes.set(0)
    }

    fn cudnnConvolutionForward | cudnnConvolutionBackwardData | cudnnConvolutionBackwardFilter(
        call, handle: Handle, _alpha: usize, _a: usize, a: u64, _b: usize, b: u64,
        _convolution: usize, _algorithm: u32, _workspace: u64, _bytes: usize, _beta: usize,
        _c: usize, c: u64,
    ) {
        operate(call, handle, &[a, b, c])
    }
    fn cudnnConvolutionBiasActivationForward(
        call, handle: Handle, _alpha: usize, _x: usize, x: u64, _w: usize, w: u64,
        _convolution: usize, _algorithm: u32, _workspace: u64, _bytes: usize, _beta: usize,
        _z: usize, z: u64, _bias: usize, bias: u64, _activation: usize, _y: usize, y: u64,
    ) {
        operate(call, handle, &[x, w, z, bias, y])
    }
    fn cudnnActivationForward | cudnnPoolingForward(
        call, handle: Handle, _kind: usize, _alpha: usize, _x: usize, x: u64, _beta: usize,
        _y: usize, y: u64,
    ) {
        operate(call, handle, &[x, y])
    }
    fn cudnnSoftmaxForward(
        call, handle: Handle, _algorithm: u32, _mode: u32, _alpha: usize, _x: usize, x: u64,
        _beta: usize, _y: usize, y: u64,
    ) {
        operate(call, handle, &[x, y])
    }
    fn cudnnReduceTensor(
        call, handle: Handle, _reduction: usize, _indices: u64, _index_bytes: usize,
        _workspace: u64, _bytes: usize, _alpha: usize, _a: usize, a: u64, _beta: usize, _c: usize,
        c: u64,
    ) {
        operate(call, handle, &[a, c])
    }
}

fn operate(call: &mut Call, handle: Handle, tensors: &[u64]) -> Result {
    let touches = tensors.iter().copied().map(Touch::pointer);
    call.library_work(handle, None, touches.collect())
}
