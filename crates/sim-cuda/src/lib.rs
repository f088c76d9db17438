//! The simulated `libcuda.so.1`: devices, contexts, memory and kernels, failing as the real one does.
//!
//! Pointers arrive as `Option<&mut T>`, which has a nullable pointer's ABI. Callers owe what
//! `cuda.h` asks of them.
#![allow(unsafe_code, non_snake_case, clippy::too_many_arguments)]

/// Exports functions that return a [`Done`], and lists them for `cuGetProcAddress`.
macro_rules! api {
    ($($(#[$doc:meta])* $($name:ident)|+: $arguments:tt $body:block)*) => {
        $($(api!(@one $name $arguments $body);)+)*

        pub(crate) fn exports() -> Vec<(&'static str, usize)> {
            vec![$($((stringify!($name), $name as *const () as usize),)+)*]
        }
    };
    (@one $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            crate::status(move || $body)
        }
    };
}

mod devices;
mod graphs;
mod kernels;
mod memory;
mod pools;
mod process;

/// An ELF note: the sizes of its owner and its text, its type, and then both.
#[repr(C)]
struct Note([u32; 3], [u8; 20], [u8; 92]);

/// The kernel modules that it works with as a forward-compatible library, in the real one's form.
#[used]
#[unsafe(link_section = ".note.cuda.fwd_compatibility")]
static FORWARD_COMPATIBILITY: Note = Note(
    [19, 92, 0],
    *b"NVIDIA Corporation\0\0",
    *b"{\"format\":1,\"CUDA version\":\"13.1\",\"driver\":[550,580],\"device\":[1,2,7,8,9,10,11,12,13,14]}\0\0\0",
);

#[derive(Debug, Clone, Copy)]
enum Error {
    InvalidValue = 1,
    OutOfMemory = 2,
    NotInitialized = 3,
    DeviceUnavailable = 46,
    NoDevice = 100,
    InvalidDevice = 101,
    InvalidContext = 201,
    InvalidPtx = 218,
    JitCompilerNotFound = 221,
    NotFound = 500,
    DriverMismatch = 803,
    NotForwardCompatible = 804,
    CaptureUnsupported = 900,
    CaptureInvalidated = 901,
    Unknown = 999,
}

type Done<T = ()> = Result<T, Error>;

fn status(call: impl FnOnce() -> Done) -> u32 {
    call().map_or_else(|error| error as u32, |()| 0)
}

fn put<T>(out: Option<&mut T>, value: T) -> Done {
    out.map(|out| *out = value).ok_or(Error::InvalidValue)
}
