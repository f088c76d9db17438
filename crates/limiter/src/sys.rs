//! All that the limiter takes from libc. Each function is in glibc 2.17.

use core::{
    ffi::{CStr, c_char, c_int, c_void},
    ptr,
};

use crate::abi::Opaque;

const PATH_MAX: usize = 4096;

#[repr(C)]
struct Flock {
    kind: i16,
    whence: i16,
    start: usize,
    length: usize,
    pid: i32,
}

unsafe extern "C" {
    pub(crate) safe fn getpid() -> i32;
    pub(crate) fn dlopen(name: *const c_char, flags: c_int) -> Opaque;
    pub(crate) fn dlvsym(handle: Opaque, name: *const c_char, version: *const c_char) -> Opaque;
    pub(crate) fn realloc(old: Opaque, bytes: usize) -> Opaque;
    pub(crate) fn free(block: Opaque);
    pub(crate) fn dprintf(file: c_int, format: *const c_char, ...) -> c_int;
    fn calloc(count: usize, bytes: usize) -> Opaque;
    fn snprintf(buffer: *mut c_char, length: usize, format: *const c_char, ...) -> c_int;
    fn dladdr(address: *const c_void, info: &mut [*const c_char; 4]) -> c_int;
    fn open(path: *const c_char, flags: c_int, ...) -> c_int;
    fn fcntl(file: c_int, command: c_int, ...) -> c_int;
    fn mmap(
        at: Opaque,
        bytes: usize,
        access: c_int,
        flags: c_int,
        file: c_int,
        offset: i64,
    ) -> Opaque;
    fn pwrite(file: c_int, from: *const c_void, bytes: usize, offset: i64) -> isize;
    safe fn lseek(file: c_int, offset: i64, whence: c_int) -> i64;
    safe fn close(file: c_int) -> c_int;
    safe fn usleep(micros: u32) -> c_int;
    safe fn clock_gettime(clock: c_int, time: &mut [u64; 2]) -> c_int;
}

pub(crate) fn nanos() -> u64 {
    const MONOTONIC: c_int = 1;
    let mut time = [0; 2];
    clock_gettime(MONOTONIC, &mut time);
    time[0] * 1_000_000_000 + time[1]
}

pub(crate) fn sleep(micros: u32) {
    usleep(micros);
}

pub(crate) struct File {
    descriptor: c_int,
    is_writable: bool,
}

impl File {
    /// Found without variables, which a program may have cleared.
    pub(crate) fn beside_library(name: &CStr, is_writable: bool) -> Option<Self> {
        const CLOSE_ON_EXEC: c_int = 0o2_000_000;
        const READ_WRITE: c_int = 2;
        let (mut info, mut path) = ([ptr::null(); 4], [0; PATH_MAX]);
        // SAFETY: on success `dladdr` gives this library's path first, as a C string. `snprintf`
        // gets the buffer's length and what its format asks for, and ends the text.
        let descriptor = unsafe {
            let library = (dladdr(nanos as *const c_void, &mut info) != 0).then(|| info[0])?;
            let slash =
                CStr::from_ptr(library).to_bytes().iter().rposition(|&byte| byte == b'/')?;
            let format = c"%.*s/%s".as_ptr();
            snprintf(path.as_mut_ptr(), PATH_MAX, format, slash as c_int, library, name.as_ptr());
            open(path.as_ptr(), CLOSE_ON_EXEC | if is_writable { READ_WRITE } else { 0 })
        };
        (descriptor >= 0).then(|| Self { descriptor, is_writable })
    }

    /// # Safety
    /// Any bytes are a valid `T`, and those that others write are atomic.
    pub(crate) unsafe fn map<T>(&self) -> Option<&'static T> {
        const END: c_int = 2;
        const SHARED: c_int = 1;
        let (bytes, access) = (size_of::<T>(), if self.is_writable { 3 } else { 1 });
        (lseek(self.descriptor, 0, END) >= bytes as i64).then_some(())?;
        // SAFETY: a new mapping, within the file's length, which is never unmapped.
        unsafe {
            let start = mmap(ptr::null_mut(), bytes, access, SHARED, self.descriptor, 0);
            (start.addr() != usize::MAX).then(|| &*start.cast())
        }
    }

    /// A failure is of no consequence to the callers.
    pub(crate) fn write_at<T>(&self, value: &T, offset: usize) {
        // SAFETY: the kernel reads only the value's own bytes.
        unsafe {
            pwrite(self.descriptor, ptr::from_ref(value).cast(), size_of::<T>(), offset as i64)
        };
    }

    /// Never waits. The lock is the process's: a child does not inherit it, and death frees it.
    pub(crate) fn try_lock(&self, byte: usize) -> bool {
        self.set_lock(byte, 1)
    }

    pub(crate) fn unlock(&self, byte: usize) {
        self.set_lock(byte, 2);
    }

    fn set_lock(&self, start: usize, kind: i16) -> bool {
        const SET_LOCK: c_int = 6;
        let lock = Flock { kind, whence: 0, start, length: 1, pid: 0 };
        // SAFETY: the command takes a pointer to one `flock`.
        unsafe { fcntl(self.descriptor, SET_LOCK, &raw const lock) == 0 }
    }
}

impl Drop for File {
    fn drop(&mut self) {
        close(self.descriptor);
    }
}

/// Does nothing where there is no memory for that many words.
pub(crate) fn with_scratch(words: usize, work: impl FnOnce(&mut [usize])) {
    // SAFETY: the block is zeroed, of that length, and this function's alone until it frees it.
    unsafe {
        let start = calloc(words, size_of::<usize>());
        if !start.is_null() {
            work(core::slice::from_raw_parts_mut(start.cast(), words));
        }
        free(start);
    }
}
