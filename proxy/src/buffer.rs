//! Large read buffers, lent out only while they hold data, so that an idle connection has none.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

use bytes::Bytes;

pub const SIZE: usize = 128 << 10;
/// Spare buffers per thread.
const SPARES: usize = 16;

thread_local! {
    static POOL: RefCell<Vec<Box<[u8]>>> = const { RefCell::new(Vec::new()) };
}

pub fn drop_spares() {
    POOL.take();
}

/// Holds whatever its last user left in it.
pub struct Buffer(Box<[u8]>);

impl Buffer {
    pub fn take() -> Self {
        Self(POOL.with_borrow_mut(Vec::pop).unwrap_or_else(|| vec![0; SIZE].into()))
    }

    /// The first `length` bytes. A short read is copied out, so that it does not pin the whole buffer.
    pub fn into_bytes(self, length: usize) -> Bytes {
        if length < SIZE / 4 {
            return Bytes::copy_from_slice(&self[..length]);
        }
        let mut bytes = Bytes::from_owner(self);
        bytes.truncate(length);
        bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let _ = POOL.try_with(|pool| {
            let mut pool = pool.borrow_mut();
            if pool.len() < SPARES {
                pool.push(std::mem::take(&mut self.0));
            }
        });
    }
}

impl Deref for Buffer {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
