//! Tensors at which candle's backward pass stops, and leaves their gradients for the tape.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::backend::BackendStorage;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, DType, Device, Layout, MetalStorage, Result, Shape,
    Storage, Tensor, TensorId, Var, bail,
};

use super::gradients::add_to;
use super::spill::{Spilled, Tiers, bytes_of};

/// Whether one tape's backward pass is under way. No other could go on from its cuts.
#[derive(Clone, Default)]
pub(super) struct Gate(Arc<AtomicBool>);

impl Gate {
    pub(super) fn set_open(&self, is_open: bool) {
        self.0.store(is_open, Relaxed);
    }
}

pub(super) struct Cut {
    /// That of the tensor which the program was given.
    id: TensorId,
    place: RefCell<Place>,
    gradient: Arc<Mutex<Option<Tensor>>>,
    gate: Gate,
}

enum Place {
    Device(Tensor),
    Away(Spilled, Device),
}

impl Cut {
    /// A copy of `value` that keeps nothing of how that was made.
    pub(super) fn new(value: &Tensor, gate: &Gate) -> Result<Self> {
        let gradient = Arc::default();
        let tensor = Operation::apply(value, &gradient, gate)?;
        Ok(Self {
            id: tensor.id(),
            place: RefCell::new(Place::Device(tensor)),
            gradient,
            gate: gate.clone(),
        })
    }

    pub(super) fn is(&self, tensor: &Tensor) -> bool {
        self.id == tensor.id()
    }

    /// Brings it back to the device, if need be.
    pub(super) fn tensor(&self) -> Result<Tensor> {
        let tensor = match &*self.place.borrow() {
            Place::Device(tensor) => tensor.clone(),
            Place::Away(spilled, device) => {
                Operation::apply(&spilled.fetch(device)?, &self.gradient, &self.gate)?
            }
        };
        self.place.replace(Place::Device(tensor.clone()));
        Ok(tensor)
    }

    /// Returns its bytes, which leave the device unless the program still has the tensor.
    pub(super) fn spill(&self, tiers: &mut Tiers) -> Result<u64> {
        let tensor = self.tensor()?;
        (self.place).replace(Place::Away(tiers.spill(&tensor)?, tensor.device().clone()));
        Ok(bytes_of(&tensor))
    }

    /// The sum of what has arrived, if anything has.
    pub(super) fn take_gradient(&self) -> Option<Tensor> {
        lock(&self.gradient).take()
    }
}

struct Operation {
    /// Taken at once, or the cut would hold its bytes twice.
    value: Mutex<Option<Tensor>>,
    gradient: Arc<Mutex<Option<Tensor>>>,
    gate: Gate,
}

impl Operation {
    fn apply(value: &Tensor, gradient: &Arc<Mutex<Option<Tensor>>>, gate: &Gate) -> Result<Tensor> {
        // candle goes back only through what depends on a variable.
        Var::zeros((), DType::F32, value.device())?.apply_op1(Self {
            value: Mutex::new(Some(value.detach().force_contiguous()?)),
            gradient: Arc::clone(gradient),
            gate: gate.clone(),
        })
    }

    fn forward<S: BackendStorage>(&self, own: fn(&Storage) -> Option<&S>) -> Result<(S, Shape)> {
        let Some(value) = lock(&self.value).take() else {
            bail!("a checkpoint was applied twice");
        };
        let (storage, layout) = value.storage_and_layout();
        let Some(storage) = own(&storage) else {
            bail!("a checkpoint has changed devices");
        };
        Ok((storage.try_clone(layout)?, layout.shape().clone()))
    }
}

impl CustomOp1 for Operation {
    fn name(&self) -> &'static str {
        "checkpoint"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        self.forward(|storage| match storage {
            Storage::Cpu(own) => Some(own),
            _ => None,
        })
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        self.forward(|storage| match storage {
            Storage::Cuda(own) => Some(own),
            _ => None,
        })
    }

    fn metal_fwd(&self, _: &MetalStorage, _: &Layout) -> Result<(MetalStorage, Shape)> {
        self.forward(|storage| match storage {
            Storage::Metal(own) => Some(own),
            _ => None,
        })
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, incoming: &Tensor) -> Result<Option<Tensor>> {
        if !self.gate.0.load(Relaxed) {
            bail!(
                "this loss depends on a checkpoint, so its gradients must come from the `backward` \
                 of the tape that made that checkpoint"
            );
        }
        let mut gradient = lock(&self.gradient);
        *gradient = Some(add_to(gradient.take(), incoming)?);
        Ok(None)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
