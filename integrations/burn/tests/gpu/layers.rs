//! Models that are larger than the card.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::module::Param;
use burn::nn::{Linear, LinearConfig};
use burn::prelude::Tensor;
use tallow_burn::tallow::Size;
use tallow_burn::{CubeMode, Device, Error, Layers};
use tallow_sim::Settings;

use crate::support::{GIB, MIB, Marked, on_card, simulated};

fn marked(device: &Device) -> Result<Layers<Marked>, Error> {
    let loader = device.loader().budget(Size::bytes(30 * MIB));
    loader.load_layers(9, |index| Ok(Marked::new(index as i32, 5 * MIB, device)))
}

#[test]
fn tensors_show_their_own_bytes_in_their_turns() {
    on_card(GIB, |device| {
        let layers = marked(&device)?;
        assert_eq!(layers.resident(), 3);
        for index in (0..9).chain((0..9).rev()).chain([4, 8, 1]) {
            layers.enter(index)?.assert_unchanged();
        }
        drop(layers);
        device.empty_cache()?;
        assert_eq!(
            (device.stats().reserved.current, device.stats().asleep),
            (0, 0)
        );
        Ok(())
    });
}

/// Burn puts operations off, and the simulated driver reports any that runs after its layer's turn.
#[test]
fn modules_that_do_not_fit_the_card_together_run_in_their_turns() {
    const WIDTH: usize = 4096;
    simulated(Settings::new().cards([GIB]).contents(false), |_| {
        let device = Device::new_cuda(0)?;
        let plain = device.clone().into_inner();
        let load = |_| {
            let linear: Linear = LinearConfig::new(WIDTH, WIDTH).init(&plain);
            // Burn would make the weights at their first use.
            let _ = (linear.weight.val(), linear.bias.as_ref().map(Param::val));
            Ok::<_, Error>(linear)
        };
        let layers = device.loader().load_layers(24, load)?;
        assert!((1..8).contains(&layers.resident()), "{layers:?}");

        let mut x = Tensor::<2>::ones([1, WIDTH], &device);
        for index in (0..24).cycle().take(48) {
            x = layers.enter(index)?.forward(x).tanh();
        }
        x.try_into_data()?;
        assert!(device.stats().bytes_streamed > 2 * GIB);
        Ok(())
    });
}

#[test]
fn in_cubecls_pages_every_layer_is_resident() {
    simulated(Settings::new(), |_| {
        let layers = marked(&Device::new_cuda_in_mode(0, CubeMode::Pages)?)?;
        assert_eq!(layers.resident(), 9);
        layers.enter(8)?.assert_unchanged();
        Ok(())
    });
}

#[test]
fn an_operation_on_a_tensor_outside_its_turn_fails_when_its_result_is_read() {
    on_card(GIB, |device| {
        let loader = device.loader().budget(Size::bytes(8 * MIB));
        let load = |_| Ok::<_, Error>(Tensor::<1>::ones([MIB as usize], &device));
        let layers = loader.load_layers(6, load)?;
        assert!(layers.enter(0)?.clone().exp().try_into_data().is_ok());

        let taken = layers.enter(0)?.clone();
        assert!(taken.exp().try_into_data().is_err());
        assert!(layers.enter(0)?.clone().exp().try_into_data().is_ok());
        Ok(())
    });
}

/// CubeCL pads the rows of such a matrix, and reads it with a 2D copy.
#[test]
fn so_does_reading_a_matrix_outside_its_turn() {
    on_card(GIB, |device| {
        let loader = device.loader().budget(Size::bytes(8 * MIB));
        let layers = loader.load_layers(6, |_| {
            Ok::<_, Error>(Tensor::<2>::ones([900, 1001], &device))
        })?;
        // Burn makes the copy when the bytes are first looked at, and panics if that fails.
        let can_read = |tensor: Tensor<2>| {
            catch_unwind(AssertUnwindSafe(|| tensor.into_data().as_bytes().to_vec())).is_ok()
        };
        assert!(can_read(layers.enter(0)?.clone()));
        let taken = layers.enter(0)?.clone();
        assert!(!can_read(taken));
        Ok(())
    });
}
