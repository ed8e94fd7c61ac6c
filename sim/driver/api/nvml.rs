//! A stand-in for NVML, as far as it names cards and tells their memory.

use super::pointers::Out;
use crate::Result;
use crate::call::{Call, Needs};
use crate::protocol::{Code, Settings};

/// One more than the card's ordinal, so that it is never null.
type Device = usize;

/// `NVML_ERROR_INVALID_ARGUMENT`, for every failure.
fn status(_: Code) -> u32 {
    2
}

export! { Needs::Nothing, status;
    fn nvmlInit | nvmlInit_v2 | nvmlInitWithFlags | nvmlShutdown(_) { Ok(()) }
    fn nvmlSystemGetDriverVersion(_, text: Out<u8>, capacity: i32) {
        text.set_text(Settings::DRIVER_RELEASE, capacity)
    }
    fn nvmlSystemGetCudaDriverVersion | nvmlSystemGetCudaDriverVersion_v2(call, version: Out<u32>) {
        version.set(call.version())
    }
    fn nvmlDeviceGetCount | nvmlDeviceGetCount_v2(call, count: Out<u32>) {
        count.set(call.cards.len() as u32)
    }
    fn nvmlDeviceGetHandleByIndex | nvmlDeviceGetHandleByIndex_v2(
        call, index: i32, device: Out<Device>,
    ) {
        device.set(call.card(index)? + 1)
    }
    fn nvmlDeviceGetIndex(call, device: Device, index: Out<u32>) {
        index.set(card(call, device)? as u32)
    }
    fn nvmlDeviceGetName(call, device: Device, text: Out<u8>, capacity: i32) {
        text.set_text(&call.settings.name_of(number(call, device)?), capacity)
    }
    fn nvmlDeviceGetUUID(call, device: Device, text: Out<u8>, capacity: i32) {
        text.set_text(&Settings::uuid_text(number(call, device)?), capacity)
    }
    fn nvmlDeviceGetCudaComputeCapability(call, device: Device, major: Out<u32>, minor: Out<u32>) {
        let capability = call.settings.capability_of(number(call, device)?);
        major.set(capability / 10).and(minor.set(capability % 10))
    }
    fn nvmlDeviceGetMemoryInfo(call, device: Device, memory: Out<[u64; 3]>) {
        memory.set(total_free_and_used(call, device)?)
    }
    // The first word is the caller's version, and the third what the driver keeps for itself.
    fn nvmlDeviceGetMemoryInfo_v2(call, device: Device, memory: Out<[u64; 5]>) {
        let [total, free, used] = total_free_and_used(call, device)?;
        memory.set([memory.get()?[0], total, 0, free, used])
    }
}

fn card(call: &Call, device: Device) -> Result<usize> {
    call.card((device as i32).wrapping_sub(1))
}

fn number(call: &Call, device: Device) -> Result<usize> {
    Ok(call.cards[card(call, device)?].number)
}

fn total_free_and_used(call: &mut Call, device: Device) -> Result<[u64; 3]> {
    let card = card(call, device)?;
    let (total, free) = (call.cards[card].total, call.free_bytes(card));
    Ok([total, free, total - free])
}
