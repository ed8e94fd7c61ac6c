//! A stand-in for NVRTC, whose PTX declares the source's kernels and gives them no code.

use std::ffi::c_char;

use super::pointers::{Out, Text};
use crate::Result;
use crate::call::{Call, Needs};
use crate::protocol::Code;
use crate::support::source;
use crate::support::table::Handle;

/// `NVRTC_ERROR_INVALID_INPUT`, for every failure.
fn status(_: Code) -> u32 {
    3
}

export! { Needs::Nothing, status;
    fn nvrtcVersion(call, major: Out<u32>, minor: Out<u32>) {
        major.set(call.version() / 1000)?;
        minor.set(call.version() % 1000 / 10)
    }
    fn nvrtcCreateProgram(call, program: Out<Handle>, text: Text) {
        program.set_with(|| Ok(call.programs.insert(source::signatures_only(&text.get()?) + "\0")))
    }
    fn nvrtcDestroyProgram(call, program: Out<Handle>) {
        call.programs.remove(program.get()?).ok_or(Code::INVALID_VALUE)?;
        program.set(0)
    }
    fn nvrtcCompileProgram(call, program: Handle) { ptx(call, program).map(drop) }
    fn nvrtcGetPTXSize(call, program: Handle, size: Out<usize>) {
        size.set(ptx(call, program)?.len())
    }
    fn nvrtcGetPTX(call, program: Handle, text: Out<u8>) { text.set_all(ptx(call, program)?) }
    fn nvrtcGetProgramLogSize(call, program: Handle, size: Out<usize>) {
        ptx(call, program).and_then(|_| size.set(1))
    }
    fn nvrtcGetProgramLog(call, program: Handle, text: Out<u8>) {
        ptx(call, program).and_then(|_| text.set(0))
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvrtcGetErrorString(_status: u32) -> *const c_char {
    c"an error of the simulated NVRTC".as_ptr()
}

fn ptx(call: &Call, program: Handle) -> Result<&[u8]> {
    let ptx = call.programs.get(program).ok_or(Code::INVALID_VALUE)?;
    Ok(ptx.as_bytes())
}
