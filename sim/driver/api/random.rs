//! A stand-in for cuRAND. It touches its output and writes nothing there.

use super::pointers::Out;
use crate::Result;
use crate::call::{Call, Needs};
use crate::model::work::Touch;
use crate::protocol::Code;
use crate::support::table::Handle;

/// A `curandStatus_t`.
fn status(code: Code) -> u32 {
    match code {
        Code::NOT_INITIALIZED => 101,
        Code::OUT_OF_MEMORY => 102,
        _ => 201,
    }
}

export! { Needs::ImplicitInit, status;
    fn curandCreateGenerator(call, generator: Out<Handle>) {
        generator.set_with(|| call.create_library([0, 0]))
    }
    fn curandDestroyGenerator(call, generator: Handle) { call.destroy_library(generator) }
    fn curandSetStream(call, generator: Handle, stream: Handle) {
        call.library(generator).map(|library| library.stream = stream)
    }
    fn curandSetPseudoRandomGeneratorSeed | curandSetGeneratorOffset(call, generator: Handle) {
        call.library(generator).map(drop)
    }
    fn curandGenerate | curandGenerateUniform | curandGenerateNormal | curandGenerateLogNormal
        | curandGeneratePoisson(call, generator: Handle, to: u64, count: u64) {
        generate(call, generator, to, count.saturating_mul(4))
    }
    fn curandGenerateLongLong | curandGenerateUniformDouble | curandGenerateNormalDouble
        | curandGenerateLogNormalDouble(call, generator: Handle, to: u64, count: u64) {
        generate(call, generator, to, count.saturating_mul(8))
    }
}

fn generate(call: &mut Call, generator: Handle, to: u64, bytes: u64) -> Result {
    call.library_work(generator, None, vec![Touch::range(to, bytes)])
}
