//! Free memory in many small pieces serves one large tensor.

use tallow_sim::Settings;

use crate::support::{GIB, MIB, Marked, Outcome, drop_every_other, fill_card, on_card};
use crate::support::{simulated, zeros};

#[test]
fn holes_of_8_mib_make_a_tensor_of_400() {
    on_card(GIB, |device| {
        let mut tensors = fill_card(8 * MIB, &device);
        assert!(tensors.len() >= 120, "only {} fitted", tensors.len());
        drop_every_other(&mut tensors);
        zeros(400 * MIB, &device)?;
        Ok(())
    });
}

#[test]
fn holes_of_8_mib_beside_a_model_make_a_tensor_of_30_gib() {
    on_card(80 * GIB, |device| {
        let model = (0..160).map(|_| zeros(87_500_000, &device));
        let _model = model.collect::<Result<Vec<_>, _>>()?;
        let mut tensors = fill_card(8 * MIB, &device);
        drop_every_other(&mut tensors);

        // A real card may be smaller, and then so is the tensor.
        let holes = tensors.len() as u64 * 8 * MIB;
        let is_full_size = device.memory_info()?.total > 78 * GIB;
        let bytes = if is_full_size {
            30 * GIB
        } else {
            holes / 10 * 9
        };
        zeros(bytes, &device)?;
        println!("{}\nin {:?}", device.stats(), device.stats().longest_miss);
        Ok(())
    });
}

#[test]
fn contents_survive_growth_page_moves_and_a_trim() {
    on_card(GIB, |device| survive_churn(&device));
}

#[test]
fn contents_survive_whenever_the_work_finishes() {
    use tallow_sim::Work::{Immediate, Late, UntilWaited};
    for (work, seed) in [(Immediate, 0), (UntilWaited, 0), (Late, 1), (Late, 2)] {
        let settings = Settings::new().cards([GIB]).work(work).seed(seed);
        simulated(settings, |_| {
            survive_churn(&tallow_candle::Device::new_cuda(0)?)
        });
    }
}

fn survive_churn(device: &tallow_candle::Device) -> Outcome {
    // Odd sizes, so that kept tensors share pages with dropped ones.
    let sizes = [
        700,
        5 * MIB + 100,
        3 * MIB + 100,
        300_000,
        MIB + 512,
        9 * MIB,
    ];
    let tensors = (0..24).zip(sizes.iter().cycle());
    let tensors = tensors.map(|(mark, &bytes)| Marked::new(mark, bytes, device));
    let mut kept = tensors.collect::<Result<Vec<_>, _>>()?;

    let small = device.stats();
    let mut fillers = fill_card(8 * MIB, device);
    let grown = device.stats();
    assert!(grown.reserved.current > small.reserved.current);

    drop_every_other(&mut kept);
    drop_every_other(&mut fillers);
    let large = zeros(300 * MIB, device)?;
    kept.push(Marked::new(100, 40 * MIB, device)?);
    assert!(device.stats().reuse.pages_moved > grown.reuse.pages_moved);
    kept.iter().for_each(Marked::assert_unchanged);

    drop((large, fillers));
    device.empty_cache()?;
    assert!(device.stats().reserved.current < grown.reserved.current / 4);
    kept.iter().for_each(Marked::assert_unchanged);
    Ok(())
}
