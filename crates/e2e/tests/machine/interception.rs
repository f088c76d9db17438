//! The limiter as a library, held against NVIDIA's real libraries and headers.

use std::{
    collections::BTreeSet,
    fs,
    mem::offset_of,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::Path,
    process::Command,
};

use gpuyard_limiter::{
    LIBRARY, abi,
    hooks::{CALLED, INTERCEPTED},
};
use testbed::{run::Run, tools};

use crate::{BUILT, limiter::Container, real_driver};

fn is_intercepted(name: &str) -> bool {
    INTERCEPTED.iter().any(|signature| signature.name == name)
}

fn symbols(file: &Path, which: &str) -> Vec<String> {
    let listing = Command::new("nm")
        .words("--dynamic --format=just-symbols")
        .arg(which)
        .arg(file)
        .read()
        .unwrap();
    listing.lines().map(Into::into).collect()
}

/// No `abort` means that no panic is left, and no version, or Arm's first, that any glibc will do.
#[test]
fn it_takes_little_from_libc_and_does_nothing_when_loaded() {
    let container = Container::new();
    let allowed = "bcmp calloc clock_gettime close dladdr dlopen dlvsym dprintf fcntl free getpid lseek \
        memcmp memcpy memmove memset mmap open pwrite realloc snprintf strlen usleep";
    for name in symbols(&container.library(), "--undefined-only") {
        let name = name.trim_end_matches("@GLIBC_2.17");
        assert!(allowed.split(' ').any(|allowed| allowed == name), "it needs {name}");
    }
    let dynamic = Command::new("readelf").arg("--dynamic").arg(container.library()).read().unwrap();
    assert!(
        !dynamic.contains("(INIT")
            && dynamic.matches("(NEEDED)").count() == 1
            && dynamic.contains("[libdl.so.2]"),
        "{dynamic}"
    );
    assert_eq!(
        symbols(&container.library(), "--defined-only").len(),
        INTERCEPTED.len() + ["dlsym"].len()
    );
}

#[test]
#[cfg_attr(not(target_arch = "aarch64"), ignore = "only Arm has pages of 64 KiB")]
fn what_runs_on_a_node_loads_with_large_pages() {
    let container = Container::new();
    for file in [&container.library(), &BUILT.gpuyard] {
        let headers = Command::new("readelf").words("--segments --wide").arg(file).read().unwrap();
        let loads = Vec::from_iter(headers.lines().filter(|line| line.contains(" LOAD ")));
        assert!(!loads.is_empty() && loads.iter().all(|it| it.ends_with("0x10000")), "{headers}");
    }
}

#[test]
fn it_works_under_glibc_2_17() {
    let (container, old) = (Container::new(), testbed::build::sysroot().unwrap().join("lib64"));
    let folders = [&old, &tools::SYSROOT.fetch().unwrap().join("lib"), &container.libraries()];
    let program = container.libraries().join("cuda-client");
    fs::copy(&BUILT.sim.tools, &program).unwrap();
    let mut loader = Command::new(old.join("ld-linux-x86-64.so.2"));
    loader.arg("--library-path").arg(std::env::join_paths(folders).unwrap()).arg(program);
    let output = loader
        .words("route=12000/0 linear=3000")
        .env("LD_PRELOAD", container.library())
        .read()
        .unwrap();
    assert!(output.ends_with("cuMemAlloc_v2 gave 2"), "{output}");
}

/// CUDA programs often have options of their own for it, which would hide any that the limiter had.
#[test]
fn a_program_with_address_sanitizer_runs_and_is_capped() {
    let container = Container::new();
    let source = r#"
        #include <dlfcn.h>
        #include <stdio.h>
        extern "C" const char *__asan_default_options() { return "protect_shadow_gap=0:detect_leaks=0"; }
        int main() {
            void *cuda = dlopen("libcuda.so.1", RTLD_NOW);
            size_t bytes = 0;
            ((int (*)(int))dlsym(cuda, "cuInit"))(0);
            ((int (*)(size_t *, int))dlsym(cuda, "cuDeviceTotalMem_v2"))(&bytes, 0);
            printf("%zu", bytes >> 20);
        }"#;
    for linking in ["", "-static-libasan"] {
        let program = container.libraries().join("sanitized");
        let mut compiler = Command::new("c++");
        compiler.words("-fsanitize=address -x c++ - -ldl").words(linking).arg("-o").arg(&program);
        compiler.feed(source).unwrap();
        let mut command = Command::new(program);
        command
            .env("LD_PRELOAD", container.library())
            .env("LD_LIBRARY_PATH", container.libraries());
        assert_eq!(command.read().unwrap(), "3072", "{linking}");
    }
}

/// Each library wraps `geteuid`, and would find itself again if the limiter took its place as the caller.
#[test]
fn rtld_next_stays_right_for_other_libraries() {
    let container = Container::new();
    let source = container.libraries().join("wrapper.rs");
    let text = r#"
        unsafe extern "C" { fn dlsym(handle: isize, name: *const i8) -> extern "C" fn() -> u32; }
        #[unsafe(no_mangle)]
        extern "C" fn geteuid() -> u32 { unsafe { dlsym(-1, c"geteuid".as_ptr())() + 1 } }"#;
    fs::write(&source, text).unwrap();
    let [before, after] = ["before.so", "after.so"].map(|name| container.libraries().join(name));
    Command::new("rustc")
        .words("--edition 2024 --crate-type cdylib")
        .arg(source)
        .arg("-o")
        .arg(&before)
        .run()
        .unwrap();
    fs::copy(&before, &after).unwrap();
    let preload = std::env::join_paths([before, container.library(), after]).unwrap();
    let id = Command::new("id").arg("-u").env("LD_PRELOAD", preload).read().unwrap();
    assert_eq!(id, (rustix::process::geteuid().as_raw() + 2).to_string());
}

#[test]
#[cfg_attr(not(is_debian), ignore = "needs a Debian machine's mirror")]
fn the_real_driver_is_intercepted_by_every_route_and_only_where_meant() {
    let driver = real_driver();
    // As root, the real library would make device nodes. So it runs as nobody, from a folder that all can read.
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o755)).unwrap();
    let (real, runtime) =
        (driver.join("usr/lib/x86_64-linux-gnu/nvidia/current"), tools::CUDA.fetch().unwrap());
    let files = [
        real.join("libcuda.so.1"),
        real.join("libnvidia-ml.so.1"),
        runtime.join("nvidia/cuda_runtime/lib/libcudart.so.12"),
        BUILT.sim.tools.clone(),
    ];
    for file in &files {
        fs::copy(file, folder.path().join(file.file_name().unwrap())).unwrap();
    }
    fs::write(folder.path().join("limiter.so"), LIBRARY).unwrap();
    let whence = |preload: &str, arguments: &str| {
        let mut command = Command::new(folder.path().join("gpuyard-sim-tools"));
        command
            .arg0("whence")
            .words(arguments)
            .current_dir(folder.path())
            .env("LD_LIBRARY_PATH", ".")
            .env("LD_PRELOAD", preload);
        if rustix::process::geteuid().is_root() {
            command.uid(65534);
        }
        Vec::from_iter(command.read().unwrap().lines().map(String::from))
    };
    let compare = |arguments: &str| {
        let mut met = BTreeSet::new();
        let expected = whence("", arguments).into_iter().map(|line| {
            match line.rsplit(' ').next().filter(|name| is_intercepted(name)) {
                Some(name) => {
                    met.insert(name.to_owned());
                    line.replace("libcuda.so.1", "limiter.so")
                        .replace("libnvidia-ml.so.1", "limiter.so")
                }
                None => line,
            }
        });
        let (expected, seen) =
            (BTreeSet::from_iter(expected), BTreeSet::from_iter(whence("./limiter.so", arguments)));
        let differences = Vec::from_iter(
            expected.symmetric_difference(&seen).filter(|line| !line.ends_with(" dlsym")),
        );
        assert!(
            differences.is_empty(),
            "{}: {} {:?}",
            &arguments[..7],
            differences.len(),
            differences.iter().rev().take(20).collect::<Vec<_>>()
        );
        met
    };

    let mut exported =
        Vec::from_iter(files[..2].iter().flat_map(|file| symbols(file, "--defined-only")));
    exported.retain(|name| name.starts_with("cu") || name.starts_with("nvml"));
    for route in ["handle", "global"] {
        // That one is newer than this driver.
        assert_eq!(
            compare(&format!("{route} {}", exported.join(" "))).len(),
            INTERCEPTED.len() - ["cuCtxCreate_v4"].len()
        );
    }
    let stems = BTreeSet::from_iter(
        exported
            .iter()
            .filter(|name| name.starts_with("cu"))
            .filter_map(|name| name.split('_').next()),
    );
    let (stems, mut met) = (Vec::from_iter(stems).join(" "), BTreeSet::new());
    for version in [2000, 3020, 7000, 10000, 11000, 11020, 11030, 11040, 11060, 12000, 12020] {
        (0..3).for_each(|flags| met.extend(compare(&format!("{version}/{flags} {stems}"))));
    }
    let unmet = Vec::from_iter(
        INTERCEPTED.iter().map(|signature| signature.name).filter(|&name| !met.contains(name)),
    );
    assert_eq!(unmet, ["nvmlDeviceGetMemoryInfo", "nvmlDeviceGetMemoryInfo_v2", "cuCtxCreate_v4"]);
    let by_runtime = compare("runtime libcudart.so.12");
    for name in [
        "cuMemAlloc_v2",
        "cuMemAllocAsync_ptsz",
        "cuLaunchKernel",
        "cuGraphLaunch",
        "cuDevicePrimaryCtxRetain",
    ] {
        assert!(by_runtime.contains(name), "{by_runtime:?}");
    }
}

/// The compiler does the comparing. An argument that the limiter only passes on needs only its size.
#[test]
fn signatures_and_structures_are_those_of_the_real_headers() {
    let mut source = String::from(
        "#define __CUDA_API_VERSION_INTERNAL\n#define NVML_NO_UNVERSIONED_FUNC_DEFS\n\
         #include <cuda.h>\n#include <nvml.h>\n#include <cstddef>\n#include <tuple>\n\
         template <class R, class... A> std::tuple<A...> arguments(R (*)(A...));\n\
         #define ALL(f) decltype(arguments(f))\n#define ARGUMENT(f, n) std::tuple_element_t<n, ALL(f)>\n",
    );
    let mut holds = |claim: String| source += &format!("static_assert({claim});\n");
    for abi::Signature { name, arguments } in INTERCEPTED.iter().chain(CALLED) {
        holds(format!("std::tuple_size_v<ALL({name})> == {}", arguments.len()));
        for (at, abi::Shape { size, target_size }) in arguments.iter().enumerate() {
            holds(format!("sizeof(ARGUMENT({name}, {at})) == {size}"));
            if *target_size > 0 {
                holds(format!(
                    "sizeof(std::remove_pointer_t<ARGUMENT({name}, {at})>) == {target_size}"
                ));
            }
        }
    }
    let offsets = [
        ("CUmemAllocationProp, location.id", offset_of!(abi::AllocationProperties, location.id)),
        ("CUmemPoolProps, location.type", offset_of!(abi::PoolProperties, location.kind)),
        ("CUDA_MEM_ALLOC_NODE_PARAMS, bytesize", offset_of!(abi::AllocationNode, bytes)),
        ("CUDA_MEM_ALLOC_NODE_PARAMS, dptr", offset_of!(abi::AllocationNode, address)),
        ("CUDA_ARRAY_DESCRIPTOR, NumChannels", offset_of!(abi::Array2d<u64>, channels)),
        ("CUDA_ARRAY3D_DESCRIPTOR, Format", offset_of!(abi::Array3d<u64>, format)),
        ("CUDA_ARRAY3D_DESCRIPTOR, Flags", offset_of!(abi::Array3d<u64>, flags)),
        ("nvmlMemory_t, free", offset_of!(abi::Memory, free)),
        ("nvmlMemory_v2_t, free", offset_of!(abi::MemoryV2, free)),
        ("nvmlProcessInfo_v2_t, usedGpuMemory", offset_of!(abi::GpuProcess, bytes)),
    ];
    offsets.iter().for_each(|(field, offset)| holds(format!("offsetof({field}) == {offset}")));
    let cuda = tools::CUDA.fetch().unwrap().join("nvidia");
    let mut compiler = Command::new("c++");
    compiler.words("-std=c++17 -w -fsyntax-only -x c++ -");
    compiler.args(
        ["cuda_runtime", "nvml_dev"]
            .map(|package| format!("-I{}/{package}/include", cuda.display())),
    );
    compiler.feed(&source).unwrap();
}
