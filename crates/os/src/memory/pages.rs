//! The page size, and huge-page advice.

use nix::libc;

const HUGE_PAGE: usize = 2 << 20;

/// The page size in bytes.
pub fn page_size() -> usize {
    // SAFETY: the call takes no pointers.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Applies `MADV_HUGEPAGE` to a vector's capacity. Otherwise, faulting in fresh memory takes
/// several times as long as the copy that fills it.
#[inline]
pub fn prefer_huge_pages<T>(vector: &Vec<T>) {
    let (base, bytes) = (vector.as_ptr().cast::<u8>(), vector.capacity() * size_of::<T>());
    let lead = base.addr().wrapping_neg() % HUGE_PAGE;
    let length = bytes.saturating_sub(lead) / HUGE_PAGE * HUGE_PAGE;
    if length != 0 {
        let start = base.wrapping_add(lead).cast_mut().cast();
        // SAFETY: the range is the vector's own, and this advice changes no byte of it. A kernel
        // without huge pages refuses it.
        unsafe { libc::madvise(start, length, libc::MADV_HUGEPAGE) };
    }
}
