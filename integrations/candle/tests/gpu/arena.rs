//! The tensor arena.

use candle_core::{DType, IndexOp, Tensor, Var};
use tallow_candle::tallow::Error;
use tallow_candle::{Device, TensorArena};
use tallow_sim::{Settings, Work};

use crate::support::{GIB, Outcome, address, on_card, simulated, simulated_with};

/// Runs `test` with an arena of `capacity` bytes that packs its tensors as closely as can be.
fn with_arena(capacity: usize, test: impl FnOnce(&mut TensorArena, &Device) -> Outcome) {
    on_card(GIB, |device| {
        test(
            &mut TensorArena::with_alignment(&device, capacity, 8)?,
            &device,
        )
    });
}

/// `len` numbers from `first` on, of four bytes each.
fn count(first: u16, len: u16, device: &candle_core::Device) -> Tensor {
    Tensor::from_iter((first..first + len).map(f32::from), device).unwrap()
}

/// Read without a kernel: the storage is copied to the host, and the layout applied there.
fn values(tensor: &Tensor) -> Vec<f32> {
    let on_host = tensor.to_device(&candle_core::Device::Cpu).unwrap();
    let numbers = on_host.to_dtype(DType::F32).unwrap();
    numbers.flatten_all().unwrap().to_vec1().unwrap()
}

#[track_caller]
fn assert_alike<'a>(copies: &[Tensor], sources: impl IntoIterator<Item = &'a Tensor>) {
    let describe = |tensor: &Tensor| {
        let offset = tensor.layout().start_offset();
        (
            tensor.dtype(),
            tensor.shape().clone(),
            offset,
            values(tensor),
        )
    };
    let expected: Vec<_> = sources.into_iter().map(describe).collect();
    assert_eq!(copies.iter().map(describe).collect::<Vec<_>>(), expected);
}

fn is_full(result: candle_core::Result<Vec<Tensor>>) -> bool {
    let Err(candle_core::Error::Cuda(error)) = result else {
        return false;
    };
    let says_so = error.to_string().contains("out of memory");
    says_so && matches!(error.downcast_ref(), Some(Error::ArenaFull { .. }))
}

#[test]
fn one_tensor_is_copied_into_the_arenas_own_memory() {
    with_arena(1024, |arena, device| {
        let source = count(1, 3, device);
        let allocations = device.stats().allocations;
        let copies = arena.put([&source])?;
        assert_alike(&copies, [&source]);
        assert!(arena.contains(&source) && arena.contains(&copies[0]));
        assert!(arena.addresses().contains(&address(&copies[0])));
        assert!(!arena.addresses().contains(&address(&source)));
        assert!(copies[0].device().same_device(device));
        assert_eq!(device.stats().allocations, allocations);
        Ok(())
    });
}

#[test]
fn a_list_is_placed_largest_first_and_returned_in_order() {
    with_arena(1024, |arena, device| {
        let sources = [2, 12, 4, 10].map(|len| count(10 * len, len, device));
        let copies = arena.put(&sources)?;
        assert_alike(&copies, &sources);
        assert!(sources.iter().all(|source| arena.contains(source)));
        let offsets = copies
            .iter()
            .map(|copy| address(copy) - arena.addresses().start);
        assert_eq!(offsets.collect::<Vec<_>>(), [104, 0, 88, 48]);
        Ok(())
    });
}

#[test]
fn a_later_change_to_the_source_leaves_the_copy_alone() {
    with_arena(1024, |arena, device| {
        let source = Var::from_tensor(&count(1, 3, device))?;
        let copies = arena.put([source.as_tensor()])?;
        source.set(&count(7, 3, device))?;
        assert_eq!(values(&source), [7.0, 8.0, 9.0]);
        assert_eq!(values(&copies[0]), [1.0, 2.0, 3.0]);
        Ok(())
    });
}

#[test]
fn a_second_put_brings_the_new_values_into_the_same_room() {
    with_arena(12, |arena, device| {
        for home in [&**device, &candle_core::Device::Cpu] {
            let source = Var::from_tensor(&count(1, 3, home))?;
            let first = arena.put([source.as_tensor()])?;
            source.set(&count(7, 3, home))?;
            let second = arena.put([&source.i(1..)?])?;
            assert_eq!(values(&second[0]), [8.0, 9.0]);
            assert_eq!(address(&second[0]), address(&first[0]));
            arena.free(&second);
        }
        Ok(())
    });
}

#[test]
fn views_of_one_storage_take_its_room_once() {
    with_arena(24, |arena, device| {
        let matrix = count(1, 6, device).reshape((3, 2))?;
        let views = [matrix.i(0..2)?, matrix.i(1..3)?];
        let copies = arena.put(&views)?;
        assert_alike(&copies, &views);
        assert_eq!(address(&copies[0]), address(&copies[1]));
        Ok(())
    });
}

#[test]
fn a_view_whose_grid_starts_at_an_odd_place_is_rebuilt() {
    with_arena(1024, |arena, device| {
        let grid = count(0, 26, device).narrow(0, 1, 24)?.reshape((2, 3, 4))?;
        let view = grid.narrow(1, 1, 2)?;
        assert_alike(&arena.put([&view])?, [&view]);
        Ok(())
    });
}

#[test]
fn a_duplicate_takes_its_room_once() {
    with_arena(8, |arena, device| {
        let source = count(1, 2, device);
        assert_alike(&arena.put([&source, &source])?, [&source, &source]);
        Ok(())
    });
}

#[test]
fn a_storage_from_an_earlier_call_takes_no_more_room() {
    with_arena(12, |arena, device| {
        let source = count(1, 3, device);
        let first = arena.put([&source])?;
        let again = arena.put([&source, &first[0]])?;
        assert_alike(&again, [&source, &source]);
        assert!(again.iter().all(|copy| address(copy) == address(&first[0])));
        Ok(())
    });
}

#[test]
fn only_the_new_part_of_a_list_takes_room() {
    with_arena(20, |arena, device| {
        let (old, new) = (count(1, 2, device), count(3, 3, device));
        arena.put([&old])?;
        assert_alike(&arena.put([&old, &new])?, [&old, &new]);
        assert!(arena.contains(&new));
        Ok(())
    });
}

#[test]
fn a_new_tensor_is_never_taken_for_a_dropped_one() {
    with_arena(1024, |arena, device| {
        for first in 0..8 {
            let copies = arena.put([&count(first, 1, device)])?;
            assert_eq!(values(&copies[0]), [f32::from(first)]);
        }
        Ok(())
    });
}

#[test]
fn a_tensor_larger_than_the_arena_is_refused() {
    with_arena(4, |arena, device| {
        assert!(is_full(arena.put([&count(1, 3, device)])));
        Ok(())
    });
}

#[test]
fn a_refusal_leaves_what_is_there() {
    with_arena(12, |arena, device| {
        let kept = Var::from_tensor(&count(1, 2, device))?;
        let copies = arena.put([kept.as_tensor()])?;
        kept.set(&count(7, 2, device))?;
        assert!(is_full(arena.put([&kept, &count(3, 3, device)])));
        assert!(arena.contains(&kept));
        assert_eq!(values(&copies[0]), [1.0, 2.0]);
        assert_eq!(arena.bytes().free_bytes(), 4);
        Ok(())
    });
}

#[test]
fn a_list_goes_in_whole_or_not_at_all() {
    with_arena(64, |arena, device| {
        for lens in [[1, 100], [10, 10]] {
            let sources = lens.map(|len| count(0, len, device));
            assert!(is_full(arena.put(&sources)));
            assert!(!sources.iter().any(|source| arena.contains(source)));
            assert_eq!(arena.bytes().largest_free(), 64);
        }
        Ok(())
    });
}

#[test]
fn room_returns_once_it_is_freed_and_its_last_view_is_dropped() {
    with_arena(8, |arena, device| {
        let (first, second) = (count(1, 2, device), count(3, 2, device));
        let view = arena.put([&first])?[0].i(1..)?;
        arena.free([&first]);
        assert!(!arena.contains(&first));
        assert!(is_full(arena.put([&second])));
        assert_eq!(values(&view), [2.0]);

        drop(view);
        assert_alike(&arena.put([&second])?, [&second]);
        Ok(())
    });
}

#[test]
fn freeing_a_stranger_or_freeing_twice_does_nothing() {
    with_arena(8, |arena, device| {
        let (gone, kept) = (count(1, 2, device), count(3, 2, device));
        arena.put([&gone])?;
        arena.free([&gone]);
        arena.put([&kept])?;
        arena.free([&gone, &count(3, 2, device)]);
        assert!(!arena.contains(&gone) && arena.contains(&kept));
        assert_eq!(arena.bytes().free_bytes(), 0);
        Ok(())
    });
}

#[test]
fn several_are_freed_at_once_by_source_or_by_copy() {
    with_arena(64, |arena, device| {
        let (first, second) = (count(1, 2, device), count(3, 2, device));
        arena.put([&first])?;
        let copy = arena.put([&second])?.remove(0);
        arena.free([&first, &copy]);
        assert!(!arena.contains(&first) && !arena.contains(&second));
        drop(copy);
        assert_eq!(arena.bytes().largest_free(), 64);
        Ok(())
    });
}

#[test]
fn a_freed_tensor_is_copied_afresh() {
    with_arena(64, |arena, device| {
        let source = count(1, 2, device);
        let old = arena.put([&source])?;
        arena.free([&source]);
        let new = arena.put([&source])?;
        assert_alike(&new, [&source]);
        assert!(arena.contains(&source) && address(&new[0]) != address(&old[0]));
        Ok(())
    });
}

#[test]
fn neighbouring_rooms_merge() {
    with_arena(24, |arena, device| {
        let small = [1, 3, 5].map(|first| count(first, 2, device));
        let large = count(7, 4, device);
        arena.put(&small)?;
        arena.free([&small[0]]);
        assert!(is_full(arena.put([&large])));
        arena.free([&small[1]]);
        assert_alike(&arena.put([&large, &small[2]])?, [&large, &small[2]]);
        Ok(())
    });
}

#[test]
fn an_empty_list_and_an_empty_tensor_take_no_room() {
    with_arena(0, |arena, device| {
        assert!(arena.put([])?.is_empty());
        let empty = Tensor::zeros((2, 0), DType::F32, device)?;
        assert_eq!(arena.put([&empty])?[0].dims(), [2, 0]);
        Ok(())
    });
}

#[test]
fn every_dtype_keeps_its_values_from_the_cpu_and_from_the_gpu() {
    use DType::{BF16, F8E4M3, F16, F32, F64, I16, I32, I64, U8, U32};

    with_arena(1024, |arena, device| {
        let numbers = count(1, 3, &candle_core::Device::Cpu);
        let mut sources = Vec::new();
        for dtype in [U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3] {
            let on_cpu = numbers.to_dtype(dtype)?;
            sources.extend([on_cpu.to_device(device)?, on_cpu]);
        }
        let copies = arena.put(&sources)?;
        assert_alike(&copies, &sources);
        assert!(copies.iter().all(|copy| copy.device().same_device(device)));
        Ok(())
    });
}

#[test]
fn a_view_keeps_its_shape_and_offset() {
    with_arena(1024, |arena, device| {
        let flat = count(0, 120, device);
        let cube = flat.reshape((4, 5, 6))?;
        let views = [
            flat.i(2..4)?,
            flat.i(119)?,
            flat.i(7..13)?.reshape((3, 2))?,
            flat.i(7..67)?.reshape((6, 10))?.i((.., 8..))?,
            cube.i((.., 4, 5))?,
            cube.i((1..3, ..1))?.broadcast_as((7, 2, 3, 6))?,
            cube.i((.., 2..2))?,
            flat.unfold(0, 3, 4)?,
            cube,
        ];
        assert_alike(&arena.put(&views)?, &views);
        Ok(())
    });
}

#[test]
fn every_box_of_a_grid_is_rebuilt_in_every_order() {
    with_arena(1024, |arena, _| {
        let ranges =
            |size| (0..size).flat_map(move |start| (start + 1..=size).map(move |e| start..e));
        // The grid ends with its storage, but does not start with it.
        let cube = count(0, 29, &candle_core::Device::Cpu).i(5..)?;
        let cube = cube.reshape((2, 3, 4))?;
        let mut views = Vec::new();
        for (planes, rows) in ranges(2).flat_map(|p| ranges(3).map(move |r| (p.clone(), r))) {
            for columns in ranges(4) {
                let view = cube.i((planes.clone(), rows.clone(), columns))?;
                views.extend([view.permute((2, 0, 1))?, view.t()?, view]);
            }
        }
        assert_alike(&arena.put(&views)?, &views);
        Ok(())
    });
}

#[test]
fn a_layout_that_cannot_be_rebuilt_is_refused_by_name() {
    with_arena(1024, |arena, device| {
        let (plain, windows) = (count(0, 2, device), count(0, 6, device).unfold(0, 3, 1)?);
        let refusal = arena.put([&plain, &windows]).unwrap_err().to_string();
        let name = "tensor 1 (F32, shape [4, 3], strides [1, 1], offset 0)";
        assert!(refusal.contains(name), "{refusal}");
        assert!(!arena.contains(&plain) && arena.bytes().free_bytes() == 1024);
        Ok(())
    });
}

#[test]
fn tensors_outlive_their_arena_and_the_last_one_frees_it() {
    simulated(Settings::new().work(Work::UntilWaited), |sim| {
        let device = Device::new_cuda(0)?;
        let mut arena = TensorArena::new(&device, 64 << 20)?;
        let copy = arena
            .put([&count(1, 2, &candle_core::Device::Cpu)])?
            .remove(0);
        drop(arena);
        assert_eq!(values(&copy), [1.0, 2.0]);
        // A kernel that is still queued when the arena goes.
        drop((&copy + &copy)?);

        let used = sim.used_bytes(0);
        std::thread::spawn(|| drop(copy)).join().unwrap();
        assert_eq!(used - sim.used_bytes(0), 64 << 20);
        Ok(())
    });
}

#[test]
fn tensors_come_from_other_streams_and_other_gpus() {
    let settings = Settings::new().cards([GIB, GIB]).work(Work::UntilWaited);
    simulated(settings, |_| {
        let mut arena = TensorArena::new(&Device::new_cuda(0)?, 1024)?;
        let with_stream = Device::new_cuda_with_stream;
        for other in [with_stream(0)?, Device::new_cuda(1)?, with_stream(1)?] {
            let source = count(1, 3, &other);
            // First, since reading the source would wait for a copy that is still queued.
            assert_eq!(values(&arena.put([&source])?[0]), [1.0, 2.0, 3.0]);
        }
        Ok(())
    });
}

#[test]
fn a_driver_failure_in_the_middle_of_a_list_changes_nothing() {
    simulated(Settings::new(), |sim| {
        let device = Device::new_cuda(0)?;
        let mut arena = TensorArena::new(&device, 512)?;
        let sources = [count(1, 2, &device), count(3, 2, &device)];
        sim.fail_nth_call("cuMemcpyDtoDAsync", 2, tallow_sim::Code::UNKNOWN);
        assert!(arena.put(&sources).is_err());
        assert!(!arena.contains(&sources[0]) && arena.bytes().free_bytes() == 512);
        assert_alike(&arena.put(&sources)?, &sources);
        Ok(())
    });
}

#[test]
fn an_arena_needs_a_gpu_that_tallow_manages() {
    simulated_with(Settings::new(), "enabled:false", |_| {
        for device in [Device::new_cuda(0)?, Device::cpu()?] {
            let refusal = TensorArena::new(&device, 64).unwrap_err().to_string();
            assert!(refusal.contains("does not manage"), "{refusal}");
        }
        Ok(())
    });
}
