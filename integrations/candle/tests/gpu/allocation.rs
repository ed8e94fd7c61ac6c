//! Tensors of many sizes are made, keep their contents, and are dropped.

use candle_core::{DType, Tensor};

use crate::support::{GIB, MIB, Marked, on_card, zeros};

#[test]
fn tensors_of_many_sizes_live_side_by_side() {
    on_card(GIB, |device| {
        let before = device.stats();
        let edges = [512, 4096, MIB, 2 * MIB, 20 * MIB];
        let sizes = edges.iter().flat_map(|edge| [edge - 1, *edge, edge + 1]);
        let sizes: Vec<_> = sizes.chain([1, 400, 40_000]).collect();
        let tensors = (0..)
            .zip(&sizes)
            .map(|(mark, &bytes)| Marked::new(mark, bytes, &device));
        let tensors = tensors.collect::<Result<Vec<_>, _>>()?;

        tensors.iter().for_each(Marked::assert_unchanged);
        let stats = device.stats();
        assert_eq!(stats.allocations - before.allocations, sizes.len() as u64);
        assert_eq!(stats.requested.current, sizes.iter().sum::<u64>());
        let rounded = sizes.iter().map(|bytes| bytes.next_multiple_of(512));
        assert_eq!(stats.allocated.current, rounded.sum::<u64>());
        Ok(())
    });
}

#[test]
fn every_element_type_takes_its_own_size() {
    on_card(GIB, |device| {
        use DType::{BF16, F16, F32, F64, I64, U8, U32};
        for dtype in [U8, U32, I64, BF16, F16, F32, F64] {
            let _tensor = Tensor::zeros((10, 20, 30), dtype, &device)?;
            let requested = device.stats().requested.current;
            assert_eq!(requested, 6000 * dtype.size_in_bytes() as u64);
        }
        Ok(())
    });
}

#[test]
fn a_loop_of_making_and_dropping_leaks_nothing() {
    on_card(GIB, |device| {
        // In all, four times what the card holds.
        for round in 0..100 {
            let tensors = (0..10).map(|index| zeros((index + round % 3) * MIB + 100, &device));
            drop(tensors.collect::<Result<Vec<_>, _>>()?);
            assert_eq!(device.stats().allocated.current, 0);
        }
        let stats = device.stats();
        assert_eq!(stats.allocations, stats.frees);
        assert!(stats.reserved.peak < 2 * stats.allocated.peak, "{stats}");
        Ok(())
    });
}

#[test]
fn zeros_are_zeros_in_memory_that_held_something_else() {
    on_card(GIB, |device| {
        drop(Marked::new(1, 3 * MIB, &device)?);
        let misses = device.stats().reuse.misses;
        let tensor = zeros(3 * MIB, &device)?;
        assert_eq!(device.stats().reuse.misses, misses);
        assert!(tensor.to_vec1::<u8>()? == vec![0; 3 * MIB as usize]);
        Ok(())
    });
}

#[test]
fn an_empty_tensor_takes_nothing() {
    on_card(GIB, |device| {
        let neighbour = Marked::new(1, 512, &device)?;
        let empty = zeros(0, &device)?;
        assert!(empty.to_vec1::<u8>()?.is_empty());
        assert_eq!(device.stats().allocated.current, 512);
        drop(empty);
        // cudarc reports a failed free at the next call.
        device.synchronize()?;
        neighbour.assert_unchanged();
        Ok(())
    });
}
