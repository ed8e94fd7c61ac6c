//! Objects behind opaque handles.

use std::ops::{Index, IndexMut};

/// Looks like an aligned pointer: 4 zero bits, the slot, its generation and the table's tag.
pub type Handle = u64;

const SLOT_SHIFT: u32 = 4;
const GENERATION_SHIFT: u32 = 28;
const TAG_SHIFT: u32 = 43;

/// A slab whose handles go stale when their object is removed.
pub struct Table<T> {
    tag: u64,
    slots: Vec<(Handle, Option<T>)>,
    vacant: Vec<usize>,
    recycles_handles: bool,
}

impl<T> Table<T> {
    /// `tag`, from 1 to 15, keeps one table's handles from being valid in another.
    pub fn new(tag: u64) -> Self {
        Self {
            tag,
            slots: Vec::new(),
            vacant: Vec::new(),
            recycles_handles: false,
        }
    }

    /// A table that gives the last removed object's handle to the next one.
    pub fn recycling(tag: u64) -> Self {
        Self {
            recycles_handles: true,
            ..Self::new(tag)
        }
    }

    pub fn len(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    pub fn insert(&mut self, value: T) -> Handle {
        let slot = self.vacant.pop().unwrap_or_else(|| {
            let slot = self.slots.len();
            let handle = self.tag << TAG_SHIFT | (slot as u64) << SLOT_SHIFT;
            self.slots.push((handle, None));
            slot
        });
        let (handle, place) = &mut self.slots[slot];
        if !self.recycles_handles {
            let next = (*handle + (1 << GENERATION_SHIFT)) % (1 << TAG_SHIFT);
            *handle = self.tag << TAG_SHIFT | next;
        }
        *place = Some(value);
        *handle
    }

    pub fn get(&self, handle: Handle) -> Option<&T> {
        let (own, value) = self.slots.get(slot_of(handle))?;
        value.as_ref().filter(|_| *own == handle)
    }

    pub fn get_mut(&mut self, handle: Handle) -> Option<&mut T> {
        let (own, value) = self.slots.get_mut(slot_of(handle))?;
        value.as_mut().filter(|_| *own == handle)
    }

    pub fn remove(&mut self, handle: Handle) -> Option<T> {
        self.get(handle)?;
        self.vacant.push(slot_of(handle));
        self.slots[slot_of(handle)].1.take()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Handle, &T)> {
        self.slots
            .iter()
            .filter_map(|(handle, value)| Some((*handle, value.as_ref()?)))
    }

    /// Removes and returns every object that `matches`.
    pub fn remove_where(&mut self, matches: impl Fn(&T) -> bool) -> Vec<T> {
        let found = self.iter().filter(|(_, value)| matches(value));
        let handles: Vec<_> = found.map(|(handle, _)| handle).collect();
        handles.iter().filter_map(|&h| self.remove(h)).collect()
    }
}

fn slot_of(handle: Handle) -> usize {
    ((handle % (1 << GENERATION_SHIFT)) >> SLOT_SHIFT) as usize
}

impl<T> Index<Handle> for Table<T> {
    type Output = T;

    fn index(&self, handle: Handle) -> &T {
        self.get(handle).expect("the handle was checked")
    }
}

impl<T> IndexMut<Handle> for Table<T> {
    fn index_mut(&mut self, handle: Handle) -> &mut T {
        self.get_mut(handle).expect("the handle was checked")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_removed_handle_stays_stale_unless_the_table_recycles() {
        for (mut table, recycles) in [(Table::new(1), false), (Table::recycling(2), true)] {
            let old = table.insert('a');
            assert_eq!(table.remove(old), Some('a'));
            assert_eq!(table.remove(old), None);
            let new = table.insert('b');
            assert_eq!(new == old, recycles);
            assert_eq!(table.get(old).is_some(), recycles);
            assert_eq!((table.len(), table.get(0)), (1, None));
        }
    }
}
