//! Scopes and buffers beside candle's tensors.

use candle_core::cuda::cudarc::driver::{LaunchConfig, PushKernelArg};
use candle_core::{Storage, Tensor};
use tallow_candle::Device;
use tallow_candle::tallow::{Buffer, Error, PinnedBuffer, Size};
use tallow_sim::{Settings, Work};

use crate::support::{GIB, MIB, Marked, address, on_card, simulated, simulated_with, zeros};

#[test]
fn a_dropped_tensor_or_buffer_leaves_its_memory_and_address_to_the_next() {
    on_card(GIB, |device| {
        let stream = device.as_cuda_device()?.cuda_stream();
        let first = address(&zeros(4096, &device)?);
        for _ in 0..3 {
            assert_eq!(device.stats().allocated.current, 0);
            assert_eq!(Buffer::<f32>::zeros(&stream, 1024)?.address(), first);
            assert_eq!(address(&zeros(4096, &device)?), first);
        }
        assert_eq!(device.stats().allocated.peak, 4096);
        Ok(())
    });
}

#[test]
fn a_tensor_is_read_through_pinned_memory_that_is_counted_apart() {
    on_card(GIB, |device| {
        let (stream, pinned) = (
            device.as_cuda_device()?.cuda_stream(),
            device.pinned_pool()?,
        );
        let tensor = Tensor::new(&[3u32, 1, 4], &device)?;
        let mut staged = PinnedBuffer::<u32>::zeros(&stream, 3)?;
        if let Storage::Cuda(storage) = &*tensor.storage_and_layout().0 {
            stream.memcpy_dtoh(storage.as_cuda_slice()?, &mut staged)?;
        }
        assert_eq!(staged.as_slice()?, [3, 1, 4]);
        let requested = || [device.stats(), pinned.stats()].map(|s| s.requested.current);
        assert_eq!(requested(), [12, 12]);
        drop(staged);
        assert_eq!(requested(), [12, 0]);
        Ok(())
    });
}

#[test]
fn a_buffer_grows_in_place_among_tensors() {
    on_card(GIB, |device| {
        let stream = device.as_cuda_device()?.cuda_stream();
        let mut keys = Buffer::<u8>::growable(&stream, 2, 1 << 29)?;
        stream.memcpy_htod(&[4, 2], &mut keys)?;
        let (address, mut neighbours) = (keys.address(), Vec::new());
        for step in 1..4 {
            neighbours.push(Marked::new(step, 3 * MIB, &device)?);
            keys.grow((step as usize * 5) << 20)?;
        }
        assert_eq!(keys.address(), address);
        assert_eq!(stream.clone_dtoh(&keys.slice(..3))?, [4, 2, 0]);
        neighbours.iter().for_each(Marked::assert_unchanged);
        Ok(())
    });
}

#[test]
fn a_buffer_is_a_kernel_argument_that_orders_its_streams() {
    const PTX: &str = ".visible .entry copy(.param .u64 from, .param .u64 to) { ret; }";

    simulated(Settings::new().work(Work::UntilWaited), |_| {
        let device = Device::new_cuda_with_stream(0)?;
        let gpu = device.as_cuda_device()?;
        let (own, kernel) = (
            gpu.cuda_stream(),
            gpu.get_or_load_custom_func("copy", "test", PTX)?,
        );
        let other = own.fork()?;
        let (from, mut to) = (
            Buffer::<u8>::zeros(&own, 512)?,
            Buffer::<u8>::zeros(&own, 512)?,
        );
        let mut launch = other.launch_builder(&kernel);
        launch.arg(&from).arg(&mut to);
        #[allow(unsafe_code)]
        // SAFETY: the kernel takes two pointers, and does nothing.
        unsafe { launch.launch(LaunchConfig::for_num_elems(512)) }?;

        let first = from.address();
        drop((from, to));
        // The race detector fails the run unless this is behind the kernel.
        assert_eq!(address(&zeros(1024, &device)?), first);
        Ok(())
    });
}

#[test]
fn a_dropped_tensor_is_unmapped_if_its_pool_keeps_nothing() {
    simulated(Settings::new(), |sim| {
        let device = Device::new_cuda(0)?;
        let pool = device.default_pool();
        pool.set_release_threshold(Some(Size::bytes(0)));
        let tensor = zeros(32 * 1024, &device)?;
        let address = address(&tensor);
        assert!(sim.is_mapped(address));
        drop(tensor);
        device.synchronize()?;
        assert!(!sim.is_mapped(address));
        Ok(())
    });
}

#[test]
fn the_end_of_a_scope_frees_and_unmaps_what_it_keeps_and_the_handle_is_harmless() {
    simulated(Settings::new(), |sim| {
        let device = Device::new_cuda(0)?;
        let scope = device.scope("request");
        let mut handle = scope.keep(scope.run(|| zeros(32 * 1024, &device))??);
        let address = address(&*handle.get()?);
        assert!(sim.is_mapped(address));

        assert_eq!(scope.end()?.survivors, []);
        assert!(!sim.is_mapped(address));
        assert_eq!(handle.get().unwrap_err(), Error::ScopeEnded);

        let successor = Marked::new(1, 32 * 1024, &device)?;
        let frees = device.stats().frees;
        drop(handle);
        assert_eq!(device.stats().frees, frees);
        successor.assert_unchanged();
        Ok(())
    });
}

#[test]
fn a_tensor_that_outlives_its_scope_stays_valid_and_is_reported() {
    on_card(GIB, |device| {
        let scope = device.scope("request");
        let survivor = scope.run(|| Marked::new(1, 4 * MIB, &device))??;
        scope.run(|| zeros(16 * MIB, &device))??;
        let report = scope.end()?;
        let sizes: Vec<_> = report.survivors.iter().map(|block| block.bytes).collect();
        assert_eq!((sizes, report.released), (vec![4 * MIB], 16 * MIB));

        survivor.assert_unchanged();
        drop(survivor);
        device.synchronize()?;
        assert_eq!(device.stats().reserved.current, 0);
        Ok(())
    });
}

#[test]
fn idle_memory_goes_back_after_the_set_time() {
    simulated_with(Settings::new(), "release_idle_after:10ms", |sim| {
        let device = Device::new_cuda(0)?;
        let kept = Marked::new(1, 4 * MIB, &device)?;
        let before = sim.used_bytes(0);
        drop(zeros(64 * MIB, &device)?);
        // The test's own time limit ends a wait that would never end.
        while sim.used_bytes(0) > before {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        kept.assert_unchanged();
        Ok(())
    });
}
