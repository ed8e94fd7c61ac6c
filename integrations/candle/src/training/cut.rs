//! Tensors at which candle's backward pass stops, and leaves their gradients for the tape.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::backend::BackendStorage;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, DType, Layout, MetalStorage, Result, Shape, Storage,
    Tensor, Var, bail,
};

use super::gradients::add_to;

/// Whether one tape's backward pass is under way. No other could go on from its cuts.
#[derive(Clone, Default)]
pub(super) struct Gate(Arc<AtomicBool>);

impl Gate {
    pub(super) fn set_open(&self, is_open: bool) {
        self.0.store(is_open, Relaxed);
    }
}

pub(super) struct Cut {
    tensor: Tensor,
    gradient: Arc<Mutex<Option<Tensor>>>,
}

impl Cut {
    /// A copy of `value` that keeps nothing of how that was made.
    pub(super) fn new(value: &Tensor, gate: &Gate) -> Result<Self> {
        let gradient = Arc::default();
        let operation = Operation {
            value: Mutex::new(Some(value.detach().force_contiguous()?)),
            gradient: Arc::clone(&gradient),
            gate: gate.clone(),
        };
        // candle goes back only through what depends on a variable.
        let anchor = Var::zeros((), DType::F32, value.device())?;
        let tensor = anchor.apply_op1(operation)?;
        Ok(Self { tensor, gradient })
    }

    pub(super) fn tensor(&self) -> &Tensor {
        &self.tensor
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
