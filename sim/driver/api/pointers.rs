//! Pointer arguments. Only a foreign caller can make one, and it vouches for what it points to.

use std::borrow::Cow;
use std::ffi::{CStr, c_char};
use std::{ptr, slice};

use crate::protocol::Code;
use crate::{Result, valid};

/// Null, or a place for a result.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T: Copy> Out<T> {
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn set(self, value: T) -> Result {
        self.set_all(&[value])
    }

    /// Sets a result that the caller need not ask for.
    pub fn offer(self, value: T) {
        self.set(value).ok();
    }

    /// Calls `make` only if there is a place for its result, so that nothing leaks.
    pub fn set_with(self, make: impl FnOnce() -> Result<T>) -> Result {
        valid(!self.is_null())?;
        self.set(make()?)
    }

    /// Fills an array that the function's contract makes long enough.
    pub fn set_all(self, values: &[T]) -> Result {
        valid(!self.is_null())?;
        // SAFETY: the caller of the exported function vouches for the place.
        unsafe {
            ptr::copy(
                values.as_ptr().cast::<u8>(),
                self.0.cast(),
                size_of_val(values),
            )
        };
        Ok(())
    }

    pub fn get(self) -> Result<T> {
        In(self.0).get()
    }

    /// For a result whose type depends on another argument.
    pub fn cast<U>(self) -> Out<U> {
        Out(self.0.cast())
    }
}

impl Out<u8> {
    /// Writes as much of `text` as fits in `capacity` bytes with a closing zero.
    pub fn set_text(self, text: &str, capacity: i32) -> Result {
        valid(capacity > 0)?;
        let kept = &text.as_bytes()[..text.len().min(capacity as usize - 1)];
        self.set_all(&[kept, &[0]].concat())
    }
}

/// Null, or a pointer to one or more arguments.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    pub fn get(self) -> Result<T> {
        self.at(0)
    }

    /// An element of an array that the function's contract makes long enough.
    pub fn at(self, index: usize) -> Result<T> {
        valid(!self.0.is_null())?;
        // SAFETY: the caller of the exported function vouches for the array.
        Ok(unsafe { self.0.add(index).read_unaligned() })
    }

    /// An array that lives as long as the call does.
    pub fn slice(&self, len: usize) -> Result<&[T]> {
        valid(!self.0.is_null() && self.0.is_aligned())?;
        // SAFETY: the caller of the exported function vouches for the array.
        Ok(unsafe { slice::from_raw_parts(self.0, len) })
    }

    /// For an argument whose type depends on another.
    pub fn cast<U>(self) -> In<U> {
        In(self.0.cast())
    }
}

/// Null, or a string with a closing zero.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    pub fn bytes(&self) -> Result<&[u8]> {
        if self.0.is_null() {
            return Err(Code::INVALID_VALUE);
        }
        // SAFETY: the caller of the exported function vouches for the string.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }

    pub fn get(&self) -> Result<Cow<'_, str>> {
        self.bytes().map(String::from_utf8_lossy)
    }
}
