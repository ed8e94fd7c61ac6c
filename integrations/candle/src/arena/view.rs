//! Rebuilds a layout over another storage.
//!
//! candle cannot be given strides. But most layouts are a box cut out of a contiguous grid, with
//! its axes reordered and some repeated, and those it can make without a copy.

use std::cmp::Reverse;

use candle_core::{Layout, Result, Tensor};

/// The way from a flat tensor to one layout.
pub(super) struct Recipe {
    layout: Layout,
    /// The grid's first element.
    start: usize,
    /// Outermost first. The last one steps over single elements, and is none of the layout's.
    axes: Vec<Axis>,
}

struct Axis {
    /// The layout's dimension that it becomes.
    dim: usize,
    stride: usize,
    /// Of the grid.
    size: usize,
    /// Where the box starts.
    first: usize,
    /// Of the box.
    len: usize,
}

impl Recipe {
    /// For a storage of `storage_len` elements. `None` if `layout` is no such box.
    pub(super) fn new(layout: &Layout, storage_len: usize) -> Option<Self> {
        let offset = layout.start_offset();
        let recipe = |start, axes| Self {
            layout: layout.clone(),
            start,
            axes,
        };
        if layout.shape().elem_count() == 0 {
            return Some(recipe(offset.min(storage_len), Vec::new()));
        }

        let dims = layout.dims().iter().copied().zip(layout.stride().to_vec());
        let mut steps: Vec<_> = (dims.enumerate())
            .filter(|&(_, (len, stride))| len > 1 && stride > 0)
            .collect();
        steps.sort_by_key(|&(_, (_, stride))| Reverse(stride));
        steps.push((usize::MAX, (1, 1)));
        let (_, (rows, row_len)) = steps[0];
        let grid_len = rows.checked_mul(row_len)?;
        let last_start = storage_len.checked_sub(grid_len)?;

        let lay_out = |start: usize| {
            let (mut rest, mut outer) = (offset.checked_sub(start)?, grid_len);
            let axis = |&(dim, (len, stride)): &(usize, (usize, usize))| {
                let (size, first) = (outer / stride, rest / stride);
                let fits = outer.is_multiple_of(stride) && first + len <= size;
                (rest, outer) = (rest % stride, stride);
                fits.then_some(Axis {
                    dim,
                    stride,
                    size,
                    first,
                    len,
                })
            };
            Some(recipe(
                start,
                steps.iter().map(axis).collect::<Option<_>>()?,
            ))
        };
        // Near the storage's end the grid must start before the box, at a whole number of steps.
        let latest = offset.min(last_start);
        let strides = steps.iter().rev().map(|&(_, (_, stride))| stride);
        let from_storage = strides.clone().map(|stride| latest - latest % stride);
        let from_box = strides
            .filter_map(|stride| offset.checked_sub((offset - latest).next_multiple_of(stride)));
        from_storage.chain(from_box).find_map(lay_out)
    }

    /// A view of `flat`, which is the whole storage.
    pub(super) fn apply(&self, flat: &Tensor) -> Result<Tensor> {
        let Some((_, own_axes)) = self.axes.split_last() else {
            return flat.narrow(0, self.start, 0)?.reshape(self.layout.shape());
        };
        let sizes: Vec<_> = self.axes.iter().map(|axis| axis.size).collect();
        let grid_len = self.axes[0].size * self.axes[0].stride;
        let mut view = flat.narrow(0, self.start, grid_len)?.reshape(sizes)?;
        for (index, axis) in self.axes.iter().enumerate() {
            view = view.narrow(index, axis.first, axis.len)?;
        }

        let mut order: Vec<_> = (0..own_axes.len()).collect();
        order.sort_by_key(|&index| own_axes[index].dim);
        view = view.squeeze(own_axes.len())?.permute(order)?;
        for dim in 0..self.layout.dims().len() {
            if own_axes.iter().all(|axis| axis.dim != dim) {
                view = view.unsqueeze(dim)?;
            }
        }
        view.broadcast_as(self.layout.shape())
    }
}
