//! Opening a device: modes, the user's CubeCL settings, and coming too late.

use std::fs;
use std::process::Command;

use burn::prelude::Tensor;
use cubecl::config::autotune::AutotuneLevel;
use cubecl::config::memory::CudaAllocator;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use tallow_burn::{CubeMode, Device, Error, tallow};
use tallow_sim::Settings;

use crate::support::{GIB, MIB, live_bytes, on_card, simulated, simulated_with, zeros};

fn use_plain_burn() {
    let device = burn::tensor::Device::cuda(0);
    Tensor::<1>::zeros([4], &device).into_data();
}

#[test]
fn devices_can_be_opened_again_and_wrapped() {
    on_card(GIB, |first| {
        let wrapped = Device::wrap(first.clone().into_inner().autodiff())?;
        assert!(wrapped.is_autodiff());
        let devices = [first, wrapped, Device::cuda_if_available(0)?];
        let _tensor = zeros(MIB, &devices[1])?;
        for device in &devices {
            assert_eq!(device.cube_mode(), Some(CubeMode::Tensors));
            assert_eq!(live_bytes(device), MIB);
        }

        let other_mode = Device::new_cuda_in_mode(0, CubeMode::Pages);
        assert_eq!(
            other_mode.unwrap_err(),
            Error::ModeSettled(CubeMode::Tensors)
        );
        let absent = Device::new_cuda(63).unwrap_err().to_string();
        assert!(absent.contains("no GPU 63"), "{absent}");
        Ok(())
    });
}

#[test]
fn settings_from_the_program_are_kept() {
    simulated(Settings::new(), |_| {
        let mut config = CubeClRuntimeConfig::default();
        config.autotune.level = AutotuneLevel::Full;
        CubeClRuntimeConfig::set(config);

        assert_eq!(Device::new_cuda(0)?.cube_mode(), Some(CubeMode::Tensors));
        let config = CubeClRuntimeConfig::get();
        assert!(matches!(config.autotune.level, AutotuneLevel::Full));
        assert_eq!(config.streaming.max_streams, 1);
        Ok(())
    });
}

#[test]
fn streams_asked_for_in_a_file_are_kept() {
    let mut folder = None;
    let in_folder_with_file = |child: &mut Command| {
        let folder = folder.insert(tempfile::tempdir().unwrap()).path();
        fs::write(folder.join("cubecl.toml"), "streaming.max_streams = 4").unwrap();
        child.current_dir(folder);
        child.env("CUBECL_AUTOTUNE_LEVEL", "full");
    };
    simulated_with(Settings::new(), in_folder_with_file, |_| {
        assert_eq!(Device::new_cuda(0)?.cube_mode(), Some(CubeMode::Pages));
        let config = CubeClRuntimeConfig::get();
        assert!(matches!(config.autotune.level, AutotuneLevel::Full));
        assert_eq!(config.streaming.max_streams, 4);
        Ok(())
    });
}

#[test]
fn disabled_it_leaves_burn_as_it_comes() {
    let disable = |child: &mut Command| _ = child.env("TALLOW_CONF", "enabled:false");
    simulated_with(Settings::new(), disable, |sim| {
        let device = Device::new_cuda(0)?;
        let _tensor = zeros(MIB, &device)?;
        assert_eq!((device.cube_mode(), live_bytes(&device)), (None, 0));
        assert!(sim.calls("cuMemAlloc") > 0 && sim.calls("cuMemCreate") == 0);
        Ok(())
    });
}

#[test]
fn observing_it_counts_burn_s_own_pages() {
    let observe = |child: &mut Command| _ = child.env("TALLOW_CONF", "observe_only:true");
    simulated_with(Settings::new(), observe, |sim| {
        let device = Device::new_cuda(0)?;
        let _tensor = zeros(MIB, &device)?;
        assert_eq!((device.cube_mode(), sim.calls("cuMemCreate")), (None, 0));
        assert!(live_bytes(&device) >= MIB);
        Ok(())
    });
}

#[test]
fn installing_after_burn_has_opened_the_driver_is_an_error() {
    simulated(Settings::new(), |_| {
        use_plain_burn();
        let error = Device::new_cuda(0).unwrap_err();
        assert_eq!(error, Error::Tallow(tallow::Error::TooLate));
        Ok(())
    });
}

/// With CubeCL's own allocator tallow would see nothing, and with its streams there would be races.
#[test]
fn a_gpu_that_burn_has_set_up_itself_is_an_error() {
    for allocator in [CudaAllocator::Sync, CudaAllocator::Async] {
        simulated(Settings::new(), |_| {
            let mut config = CubeClRuntimeConfig::default();
            config.memory.cuda.allocator = allocator;
            CubeClRuntimeConfig::set(config);
            tallow::install()?;
            use_plain_burn();
            assert_eq!(Device::new_cuda(0).unwrap_err(), Error::UsedAlready(0));
            Ok(())
        });
    }
}
