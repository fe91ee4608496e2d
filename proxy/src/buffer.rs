//! Large read buffers, lent out only while they hold data, so that an idle connection has none.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

use bytes::Bytes;

use crate::{fair, linger};

pub const SIZE: usize = 128 << 10;
/// For a socket whose last read filled its buffer.
pub const BULK_SIZE: usize = 4 * SIZE;
/// Of each size, for each thread.
const SPARES: [usize; 2] = [16, 8];
/// A read of this much fills packets by itself.
const LONG_READ: usize = 16 << 10;

thread_local! {
    static POOLS: RefCell<[Vec<Box<[u8]>>; 2]> = const { RefCell::new([Vec::new(), Vec::new()]) };
}

pub fn drop_spares() {
    POOLS.take();
}

/// What to read into a buffer of this size. The kernel moves just under 64 KiB at a time, so a whole buffer and its
/// framing would leave a few bytes for a packet of their own, which costs nearly as much as a full one.
pub const fn payload(size: usize) -> usize {
    size / 64 * 61
}

/// Holds whatever its last user left in it.
pub struct Buffer(Box<[u8]>);

/// Chooses the buffer for one socket's next read.
#[derive(Default)]
pub struct Appetite {
    is_bulk: bool,
}

impl Appetite {
    /// A long turn would hold up any other namespace that uses this worker.
    pub fn buffer(&self) -> Buffer {
        Buffer::of(self.is_bulk && !fair::is_contended())
    }

    pub fn note(&mut self, read: usize) {
        self.is_bulk = read >= payload(SIZE);
        if read >= LONG_READ {
            linger::note_bulk();
        }
    }
}

impl Buffer {
    pub fn take() -> Self {
        Self::of(false)
    }

    fn of(bulk: bool) -> Self {
        let spare = POOLS.with_borrow_mut(|pools| pools[usize::from(bulk)].pop());
        Self(spare.unwrap_or_else(|| vec![0; if bulk { BULK_SIZE } else { SIZE }].into()))
    }

    /// The first `length` bytes. A short read is copied out, so that it does not pin the whole buffer.
    pub fn into_bytes(self, length: usize) -> Bytes {
        if length < self.len() / 4 {
            return Bytes::copy_from_slice(&self[..length]);
        }
        let mut bytes = Bytes::from_owner(self);
        bytes.truncate(length);
        bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let kind = usize::from(self.len() == BULK_SIZE);
        let _ = POOLS.try_with(|pools| {
            let pool = &mut pools.borrow_mut()[kind];
            if pool.len() < SPARES[kind] {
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
