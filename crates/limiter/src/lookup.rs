//! Finds the driver's functions, and hands programs ours in their place.

use core::{
    arch::naked_asm,
    ffi::{CStr, c_char},
    mem, ptr,
    sync::atomic::{AtomicPtr, Ordering::Relaxed},
};

use crate::{
    abi::{Opaque, Out, SUCCESS, Status},
    hooks::HOOKS,
    sys,
};

const LAZY: i32 = 1;
const IF_LOADED: i32 = 4;
const RTLD_NEXT: Opaque = ptr::without_provenance_mut(usize::MAX);
const FIRST_GLIBC: &CStr =
    if cfg!(target_arch = "aarch64") { c"GLIBC_2.17" } else { c"GLIBC_2.2.5" };

type Dlsym = unsafe extern "C" fn(Opaque, *const c_char) -> Opaque;

/// A function of the driver's, looked up at its first use.
pub(crate) struct Symbol {
    /// With its terminator.
    name: &'static str,
    address: AtomicPtr<core::ffi::c_void>,
}

pub(crate) struct Hook {
    pub(crate) real: &'static Symbol,
    pub(crate) ours: Opaque,
}

// SAFETY: the pointer is to a function.
unsafe impl Sync for Hook {}

impl Symbol {
    pub(crate) const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicPtr::new(ptr::null_mut()) }
    }

    #[inline]
    pub(crate) fn address(&self) -> Option<Opaque> {
        Some(self.address.load(Relaxed))
            .filter(|known| !known.is_null())
            .or_else(|| self.find(LAZY))
    }

    /// What each library answers for a function that it lacks.
    pub(crate) fn missing(&self) -> Status {
        if self.is_nvmls() { 13 } else { 500 }
    }

    fn is_nvmls(&self) -> bool {
        self.name.starts_with("nvml")
    }

    /// The library stays open, so that the address outlives the program's own `dlclose`.
    #[cold]
    fn find(&self, flags: i32) -> Option<Opaque> {
        let library = if self.is_nvmls() { c"libnvidia-ml.so.1" } else { c"libcuda.so.1" };
        // SAFETY: both names are C strings, and the handle is checked.
        let address = unsafe {
            let handle =
                Some(sys::dlopen(library.as_ptr(), flags)).filter(|open| !open.is_null())?;
            real_dlsym()(handle, self.name.as_ptr().cast())
        };
        self.address.store(address, Relaxed);
        (!address.is_null()).then_some(address)
    }

    fn is_at(&self, address: Opaque) -> bool {
        let known = Some(self.address.load(Relaxed)).filter(|known| !known.is_null());
        known.or_else(|| self.find(LAZY | IF_LOADED)) == Some(address)
    }
}

fn real_dlsym() -> Dlsym {
    static REAL: AtomicPtr<core::ffi::c_void> = AtomicPtr::new(ptr::null_mut());
    let mut address = REAL.load(Relaxed);
    if address.is_null() {
        // SAFETY: both names are C strings.
        address = unsafe { sys::dlvsym(RTLD_NEXT, c"dlsym".as_ptr(), FIRST_GLIBC.as_ptr()) };
        REAL.store(address, Relaxed);
    }
    // SAFETY: every glibc for this processor has that version of the function.
    unsafe { mem::transmute(address) }
}

/// Jumps to its target, since glibc works out `RTLD_NEXT` and the caller's scope from the return address.
#[cfg_attr(preload, unsafe(no_mangle))]
#[cfg_attr(not(preload), allow(dead_code))]
#[unsafe(naked)]
unsafe extern "C" fn dlsym(handle: Opaque, name: *const c_char) -> Opaque {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        "push rdi",
        "push rsi",
        "push rax", // Aligns the stack.
        "call {choose}",
        "pop rsi",
        "pop rsi",
        "pop rdi",
        "jmp rax",
        choose = sym choose,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        "stp x29, x30, [sp, #-32]!",
        "stp x0, x1, [sp, #16]",
        "bl {choose}",
        "mov x16, x0", // A jump through x16 may land on a function that has branch protection.
        "ldp x0, x1, [sp, #16]",
        "ldp x29, x30, [sp], #32",
        "br x16",
        choose = sym choose,
    );
}

/// A search of the global scope meets our exports by itself.
unsafe extern "C" fn choose(handle: Opaque, name: *const c_char) -> Dlsym {
    let is_a_library = !handle.is_null() && handle != RTLD_NEXT;
    // SAFETY: `dlsym`'s caller gives a C string.
    if is_a_library && unsafe { named(name) }.is_some() { swapping_dlsym } else { real_dlsym() }
}

unsafe fn named(name: *const c_char) -> Option<&'static Hook> {
    // SAFETY: passed on from the caller.
    let name = unsafe { CStr::from_ptr(name) }.to_bytes_with_nul();
    HOOKS.iter().find(|hook| hook.real.name.as_bytes() == name)
}

unsafe extern "C" fn swapping_dlsym(handle: Opaque, name: *const c_char) -> Opaque {
    // SAFETY: the arguments are the caller's own.
    unsafe {
        let found = real_dlsym()(handle, name);
        let ours = named(name).filter(|hook| hook.real.is_at(found)).map(|hook| hook.ours);
        // Asking again leaves `dlerror` as the caller expects it.
        let found = real_dlsym()(handle, name);
        ours.unwrap_or(found)
    }
}

/// Swaps by address, so that the driver's choice of version and stream semantics stands.
pub(crate) fn proc_address(name: *const c_char, found: Out<Opaque>, status: Status) -> Status {
    if status == SUCCESS && !name.is_null() {
        // SAFETY: the driver has just read it as a C string.
        let stem = unsafe { CStr::from_ptr(name) }.to_bytes();
        let mut kin = HOOKS.iter().filter(|hook| hook.real.name.as_bytes().starts_with(stem));
        found.change(|found| {
            *found = kin.find(|hook| hook.real.is_at(*found)).map_or(*found, |hook| hook.ours);
        });
    }
    status
}

/// Calls the driver's function behind a [`Symbol`].
macro_rules! call {
    ($symbol:expr, ($($argument:ident: $type:ty),* $(,)?)) => {
        match $symbol.address() {
            // SAFETY: a test holds each signature against NVIDIA's headers, and the pointers are the
            // caller's own, or come from references.
            Some(address) => unsafe {
                core::mem::transmute::<Opaque, unsafe extern "C" fn($($type),*) -> Status>(address)($($argument),*)
            },
            None => $symbol.missing(),
        }
    };
}

macro_rules! signature {
    ($name:ident($($argument:ident: $type:ty),* $(,)?)) => {
        Signature { name: stringify!($name), arguments: &[$(<$type>::SHAPE),*] }
    };
}

pub(crate) use {call, signature};
