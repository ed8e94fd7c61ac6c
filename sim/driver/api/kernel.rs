//! Modules and launches.

use std::time::Duration;
use std::{fs, thread};

use super::driver_status;
use super::pointers::{In, Out, Text};
use crate::call::{Call, Needs};
use crate::model::work::Touch;
use crate::protocol::Code;
use crate::protocol::layout::{LaunchAttribute, LaunchConfig};
use crate::support::table::Handle;
use crate::{Result, valid};

/// Just over the time at which CubeCL's autotuner stops making its probes longer.
const TIMING_PROBE: Duration = Duration::from_millis(21);

/// An array of pointers, one to each argument.
type Arguments = In<In<u64>>;

export! { Needs::Init, driver_status;
    // A binary image has a zero within its first bytes, so it reads as text with no kernel.
    fn cuModuleLoadData | cuModuleLoadDataEx | cuModuleLoadFatBinary(
        call, module: Out<Handle>, image: Text,
    ) {
        module.set_with(|| call.load_module(&image.get()?))
    }
    fn cuModuleLoad(call, module: Out<Handle>, path: Text) {
        let image = fs::read(&*path.get()?).or(Err(Code::FILE_NOT_FOUND))?;
        module.set_with(|| call.load_module(&String::from_utf8_lossy(&image)))
    }
    fn cuModuleUnload(call, module: Handle) { call.unload_module(module) }
    fn cuModuleGetFunction(call, function: Out<Handle>, module: Handle, name: Text) {
        function.set_with(|| call.find_function(module, &name.get()?))
    }
    fn cuModuleGetGlobal_v2(_) { Err(Code::NOT_FOUND) }
    fn cuFuncSetAttribute | cuFuncSetCacheConfig(call, function: Handle) {
        call.function(function).map(drop)
    }
    fn cuFuncGetAttribute(call, value: Out<i32>, attribute: u32, function: Handle) {
        call.function(function)?;
        value.set(if attribute == 0 { 1024 } else { 0 })
    }
    fn cuOccupancyMaxActiveBlocksPerMultiprocessor
        | cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
        call, blocks: Out<i32>, function: Handle, threads: i32,
    ) {
        call.function(function)?;
        blocks.set((2048 / threads.max(1)).min(32))
    }

    fn cuLaunchKernel | cuLaunchKernel_ptsz | cuLaunchCooperativeKernel
        | cuLaunchCooperativeKernel_ptsz(
        call, function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32,
        block_z: u32, _shared_bytes: u32, stream: Handle, arguments: Arguments,
    ) {
        let sides = [grid_x, grid_y, grid_z, block_x, block_y, block_z];
        launch(call, function, sides, stream, &[], arguments)
    }
    fn cuLaunchKernelEx | cuLaunchKernelEx_ptsz(
        call, config: In<LaunchConfig<In<LaunchAttribute>>>, function: Handle, arguments: Arguments,
    ) {
        let config = config.get()?;
        let attributes = match config.attribute_count {
            0 => &[],
            count => config.attributes.slice(count as usize)?,
        };
        launch(call, function, config.sides, config.stream, attributes, arguments)
    }
}

export! { Needs::Version(12040), driver_status;
    fn cuFuncGetParamInfo(call, function: Handle, index: usize, offset: Out<usize>, size: Out<usize>) {
        let sizes = call.function(function)?.parameters.ok_or(Code::INVALID_VALUE)?;
        size.offer(*sizes.get(index).ok_or(Code::INVALID_VALUE)?);
        let place = |end: usize, size: usize| end.next_multiple_of(size.clamp(1, 8));
        let end = sizes[..index].iter().fold(0, |end, &size| place(end, size) + size);
        offset.set(place(end, sizes[index]))
    }
}

fn launch(
    call: &mut Call,
    function: Handle,
    sides: [u32; 6],
    stream: Handle,
    attributes: &[LaunchAttribute],
    arguments: Arguments,
) -> Result {
    let function = call.function(function)?;
    valid(!sides.contains(&0))?;
    // Both events may fire while the kernel still runs, so they cover only the work before it.
    for attribute in attributes {
        if let LaunchAttribute::PROGRAMMATIC_EVENT | LaunchAttribute::COMPLETION_EVENT =
            attribute.id
        {
            call.record(attribute.value[0], stream)?;
        }
    }
    let sizes = function.parameters.as_ref();
    let pointers = sizes.and_then(|sizes| pointers(call, sizes, arguments).ok());
    call.launch(&function, stream, pointers)?;
    if function.is_timing_probe {
        call.unlocked(|| thread::sleep(TIMING_PROBE));
    }
    Ok(())
}

fn pointers(call: &Call, sizes: &[usize], arguments: Arguments) -> Result<Vec<Touch>> {
    let mut pointers = Vec::new();
    for (index, &size) in sizes.iter().enumerate() {
        for word in 0..size / 8 {
            let word = arguments.at(index)?.at(word)?;
            if call.is_pointer(word, size > 8) {
                pointers.push(Touch::pointer(word));
            }
        }
    }
    Ok(pointers)
}
