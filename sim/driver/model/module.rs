//! Modules and kernels. No kernel runs: a launch only says which memory it touches.

use std::collections::HashMap;
use std::sync::Arc;

use super::Driver;
use super::memory::DEVICE_ADDRESSES;
use super::work::{Job, Touch};
use crate::protocol::{Code, MIB};
use crate::support::ptx;
use crate::support::table::Handle;
use crate::{Result, require};

/// An estimate of what a module's code takes on the card from its first launch.
const MODULE_BYTES: u64 = 2 * MIB;

pub struct Module {
    context: Handle,
    signatures: HashMap<String, Vec<usize>>,
    functions: HashMap<String, Handle>,
    charged: Option<u64>,
}

#[derive(Clone)]
pub struct Function {
    module: Handle,
    /// The size of each parameter, if the module was PTX that declares the kernel.
    pub parameters: Option<Arc<[usize]>>,
    /// CubeCL times these kernels by the host's clock, and overflows if they take no time.
    pub is_timing_probe: bool,
}

impl Driver {
    pub fn load_module(&mut self, image: &str) -> Result<Handle> {
        let context = self.current_context()?;
        Ok(self.modules.insert(Module {
            context,
            signatures: ptx::signatures(image),
            functions: HashMap::new(),
            charged: None,
        }))
    }

    pub fn unload_module(&mut self, handle: Handle) -> Result {
        let module = self.modules.remove(handle).ok_or(Code::INVALID_HANDLE)?;
        for &function in module.functions.values() {
            self.functions.remove(function);
        }
        self.refund_context(module.context, module.charged.unwrap_or(0));
        Ok(())
    }

    pub(super) fn unload_modules_of(&mut self, context: Handle) {
        let owned = self.modules.iter().filter(|(_, m)| m.context == context);
        for module in owned.map(|(handle, _)| handle).collect::<Vec<_>>() {
            self.unload_module(module).expect("it was just found");
        }
    }

    /// Any name is found, since a binary module's names cannot be read.
    pub fn find_function(&mut self, handle: Handle, name: &str) -> Result<Handle> {
        let module = self.modules.get_mut(handle).ok_or(Code::INVALID_HANDLE)?;
        if let Some(&function) = module.functions.get(name) {
            return Ok(function);
        }
        let function = self.functions.insert(Function {
            module: handle,
            parameters: module.signatures.get(name).map(|sizes| sizes[..].into()),
            is_timing_probe: name.contains("throughput") || name.contains("launch_overhead"),
        });
        module.functions.insert(name.to_owned(), function);
        Ok(function)
    }

    pub fn function(&mut self, handle: Handle) -> Result<Function> {
        let function = self.functions.get(handle).cloned();
        function.ok_or_else(|| self.stale("kernel", handle))
    }

    /// Whether an 8-byte word of a kernel's arguments is a pointer. A word inside a structure may
    /// be two small numbers, so it counts only where there is memory.
    pub fn is_pointer(&self, word: u64, in_structure: bool) -> bool {
        (!in_structure && DEVICE_ADDRESSES.contains(&word)) || self.region_at(word).is_some()
    }

    /// Launches a kernel with these pointers, or with arguments that could not be read.
    pub fn launch(
        &mut self,
        function: &Function,
        stream: Handle,
        pointers: Option<Vec<Touch>>,
    ) -> Result {
        let key = self.operate(stream)?;
        let Module {
            context, charged, ..
        } = self.modules[function.module];
        require(context == self.streams[key].context, Code::INVALID_HANDLE)?;
        if charged.is_none() {
            self.modules[function.module].charged =
                Some(self.charge_context(context, MODULE_BYTES)?);
        }
        self.journal.unknown_launches += u64::from(pointers.is_none());
        if let Some(stamp) = self.submit_to(key, Job::kernel(pointers.unwrap_or_default()), false) {
            self.launches.add(stamp);
        }
        Ok(())
    }
}
