//! What both simulated libraries do inside a client's process.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, OsStr, c_char},
    fs::{self, File},
    io, mem,
    os::{
        fd::AsRawFd,
        unix::{
            ffi::OsStrExt,
            fs::{FileExt, FileTypeExt, MetadataExt},
        },
    },
    path::{Path, PathBuf},
    time::SystemTime,
};

use crate::{
    card::{Card, MAX_SEATS, Seat},
    kernel::CAPS_MAJOR,
    live::Live,
    machine::Gpu,
    mig,
    state::{self, State},
};

/// The installer appends the driver's version to each library, padded to this length.
pub(crate) const TRAILER_BYTES: usize = 32;

pub enum Refusal {
    NoDriver,
    VersionMismatch,
    /// The library is a newer, forward-compatible one, and a card does not allow that.
    NotForwardCompatible,
}

/// A process's connection to the driver.
pub struct Session {
    pub state: State,
    /// The cards that the kernel lets this process open, in PCI order.
    pub gpus: Vec<Gpu>,
    root: PathBuf,
    /// Never closed: closing it would drop this process's contexts.
    file: &'static File,
    writer: Option<&'static File>,
    live: Live,
    /// The file's, when it was last read.
    stamp: Option<(SystemTime, u64)>,
}

/// One process of each kind that holds a card, by its PID.
pub(crate) struct Users {
    pub(crate) contexts: Option<u32>,
    pub(crate) monitors: Option<u32>,
}

pub(crate) fn users(root: &Path, gpu: &Gpu) -> io::Result<Users> {
    let file = File::open(root.join(state::PATH))?;
    let contexts = (0..MAX_SEATS).find_map(|seat| holder(&file, gpu, seat));
    Ok(Users { contexts, monitors: holder(&file, gpu, MAX_SEATS) })
}

impl Session {
    pub fn open() -> Result<Self, Refusal> {
        let library = own_path().ok_or(Refusal::NoDriver)?;
        let root = machine_of(&library).ok_or(Refusal::NoDriver)?.to_owned();
        let file =
            Box::leak(Box::new(File::open(root.join(state::PATH)).or(Err(Refusal::NoDriver))?));
        let state = State::read(file).or(Err(Refusal::NoDriver))?;
        let live = Live::open(&root).or(Err(Refusal::NoDriver))?;
        let mut session = Self {
            gpus: state.machine.gpus.clone(),
            state,
            root,
            file,
            writer: None,
            live,
            stamp: None,
        };

        let module = session.state.module.as_ref().filter(|_| session.may_open("nvidiactl", 195));
        let (module, own) = (module.ok_or(Refusal::NoDriver)?, version_of(&library));
        let is_forward = own > *module && library.iter().any(|folder| folder == "compat");
        if own != *module && !is_forward {
            return Err(Refusal::VersionMismatch);
        }
        let mut gpus = mem::take(&mut session.gpus);
        gpus.retain(|gpu| session.may_open(&format!("nvidia{}", gpu.minor), 195));
        if is_forward && !gpus.iter().all(Gpu::is_forward_compatible) {
            return Err(Refusal::NotForwardCompatible);
        }
        for Gpu { mig_instances, minor, .. } in &mut gpus {
            let may_use =
                |minor| session.may_open(&format!("nvidia-caps/nvidia-cap{minor}"), CAPS_MAJOR);
            let is_host = session.is_on_host();
            mig_instances
                .retain(|mig| is_host || mig.capability_minors(*minor).into_iter().all(may_use));
        }
        Ok(Self { gpus, ..session })
    }

    /// Takes in the faults that have come or gone since the last time.
    pub fn refresh(&mut self) {
        let stamp =
            self.file.metadata().ok().and_then(|file| Some((file.modified().ok()?, file.len())));
        if mem::replace(&mut self.stamp, stamp) != stamp
            && let Ok(State { machine, .. }) = State::read(self.file)
        {
            let is_on_host = self.is_on_host();
            for now in machine.gpus {
                let Some(gpu) = self.gpus.iter_mut().find(|gpu| gpu.minor == now.minor) else {
                    continue;
                };
                if is_on_host { *gpu = now } else { gpu.health = now.health }
            }
        }
    }

    /// Root on the host sees all MIG instances, since the real library makes their nodes as it needs them.
    fn is_on_host(&self) -> bool {
        self.root.join("proc/driver/nvidia-caps/mig-minors").exists()
    }

    /// Changes a card's instances for everyone. The card is saved also when `work` fails.
    pub fn change<T>(
        &mut self,
        minor: u32,
        work: impl FnOnce(&mut Gpu) -> Result<T, mig::Refusal>,
    ) -> Result<T, mig::Refusal> {
        let mut state = State::read(self.file).or(Err(mig::Refusal::Unknown))?;
        let outcome = work(
            state
                .machine
                .gpus
                .iter_mut()
                .find(|gpu| gpu.minor == minor)
                .ok_or(mig::Refusal::Invalid)?,
        );
        // Closing another descriptor of the file would drop this process's locks.
        if self.writer.is_none() {
            self.writer = state::open(&self.root).ok().map(|file| &*Box::leak(Box::new(file)));
        }
        let saved = state.write(self.writer.ok_or(mig::Refusal::NotSupported)?);
        self.stamp = None;
        saved.or(Err(mig::Refusal::Unknown)).and(outcome)
    }

    pub fn is_instance_in_use(&self, gpu: &Gpu, id: u32) -> bool {
        holder(self.file, gpu, instance_seat(id)).is_some()
    }

    /// From now on, this process stands in the way of the card's reset.
    pub fn monitor(&self, gpu: &Gpu) {
        _ = lock_call(self.file, libc::F_SETLK, libc::F_RDLCK, gpu, MAX_SEATS);
    }

    /// No driver stands behind the nodes, so the kernel says ENXIO where its cgroup rules allow one,
    /// and EPERM where not.
    pub fn may_open(&self, node: &str, major: u32) -> bool {
        let path = self.root.join("dev").join(node);
        let misnumbered = |file: fs::Metadata| {
            file.file_type().is_char_device() && libc::major(file.rdev()) != major
        };
        let opened = File::options().read(true).write(true).open(&path);
        !fs::metadata(&path).is_ok_and(misnumbered)
            && opened.err().is_none_or(|error| error.raw_os_error() == Some(libc::ENXIO))
    }

    /// The card as it is now, locked against all other processes.
    pub fn with_card<T>(&self, gpu: &Gpu, work: impl FnOnce(&mut Card) -> T) -> T {
        let index = self.state.machine.gpus.iter().position(|other| other.minor == gpu.minor);
        self.live.with(index.unwrap_or(0), work)
    }

    /// A seat is held by a lock on a byte of the state file. So the kernel frees it with its process,
    /// and reports that process by its number in the asker's own PID namespace.
    pub fn take_seat(&self, gpu: &Gpu, card: &mut Card) -> Option<usize> {
        let seat = (0..MAX_SEATS).find(|&seat| holder(self.file, gpu, seat).is_none())?;
        lock_call(self.file, libc::F_SETLK, libc::F_RDLCK, gpu, seat).ok()?;
        if let Some(mig) = gpu.mig_instances.first() {
            _ = lock_call(
                self.file,
                libc::F_SETLK,
                libc::F_RDLCK,
                gpu,
                instance_seat(mig.gpu_instance),
            );
        }
        (card.seats[seat], card.seats_used) = (Seat::default(), card.seats_used.max(seat + 1));
        Some(seat)
    }

    pub fn leave_seat(&self, gpu: &Gpu, seat: usize) {
        _ = lock_call(self.file, libc::F_SETLK, libc::F_UNLCK, gpu, seat);
    }

    /// Clears the seats of the dead. Returns the seats and PIDs of those that this process can see.
    pub fn processes(&self, gpu: &Gpu, card: &mut Card) -> Vec<(usize, u32)> {
        let taken =
            card.seats[..card.seats_used].iter_mut().enumerate().filter(|(_, seat)| seat.bytes > 0);
        let living = taken.filter_map(|(number, seat)| {
            let holder = holder(self.file, gpu, number);
            if holder.is_none() {
                *seat = Seat::default();
            }
            Some((number, holder.filter(|&pid| pid != 0)?))
        });
        living.collect()
    }
}

/// Every process on that GPU instance holds this one too.
fn instance_seat(id: u32) -> usize {
    MAX_SEATS + 1 + id as usize
}

fn holder(file: &File, gpu: &Gpu, seat: usize) -> Option<u32> {
    let lock = lock_call(file, libc::F_OFD_GETLK, libc::F_WRLCK, gpu, seat).ok()?;
    (i32::from(lock.l_type) != libc::F_UNLCK).then_some(lock.l_pid.unsigned_abs())
}

fn lock_call(
    file: &File,
    command: i32,
    kind: i32,
    gpu: &Gpu,
    seat: usize,
) -> io::Result<libc::flock> {
    let l_start = i64::from(gpu.minor) << 32 | seat as i64;
    let mut lock = libc::flock { l_type: kind as i16, l_whence: 0, l_start, l_len: 1, l_pid: 0 };
    // SAFETY: the descriptor is open, and both commands take a pointer to one `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) } {
        0 => Ok(lock),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The nearest root above one of the driver's files.
pub fn machine_of(file: &Path) -> Option<&Path> {
    file.ancestors().find(|root| root.join(state::PATH).exists() && root.join("dev").exists())
}

fn own_path() -> Option<PathBuf> {
    // SAFETY: `Dl_info` is plain data, and on success its name is a C string that lives as long as
    // this library does.
    let name = unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        (libc::dladdr(own_path as *const _, &mut info) != 0)
            .then(|| CStr::from_ptr(info.dli_fname))?
    };
    fs::canonicalize(OsStr::from_bytes(name.to_bytes())).ok()
}

/// The driver version that one of the simulated libraries belongs to.
pub fn version_of(library: &Path) -> String {
    trailer(library).unwrap_or_default().trim_end().into()
}

fn trailer(library: &Path) -> Option<String> {
    let (file, mut bytes) = (File::open(library).ok()?, vec![0; TRAILER_BYTES]);
    file.read_exact_at(&mut bytes, file.metadata().ok()?.len() - TRAILER_BYTES as u64).ok()?;
    String::from_utf8(bytes).ok()
}

/// Makes `mib` resident for good, in a mapping that `/proc/PID/smaps` shows as the driver's.
pub fn occupy(mib: usize) {
    let length = mib << 20;
    let Ok(memory) = rustix::fs::memfd_create("libnvidia-heap", rustix::fs::MemfdFlags::CLOEXEC)
    else {
        return;
    };
    if rustix::fs::ftruncate(&memory, length as u64).is_ok() {
        let flags = libc::MAP_SHARED | libc::MAP_POPULATE;
        // SAFETY: a new mapping at an address of the kernel's choice, which nothing ever touches.
        unsafe {
            libc::mmap(std::ptr::null_mut(), length, libc::PROT_READ, flags, memory.as_raw_fd(), 0)
        };
    }
}

/// Copies `text` and a terminator into a caller's buffer, if they fit.
///
/// # Safety
/// `buffer` is null, or points to `length` writable bytes.
pub unsafe fn copy_text(text: &str, buffer: *mut c_char, length: usize) -> bool {
    let fits = !buffer.is_null() && text.len() < length;
    if fits {
        // SAFETY: the caller vouches for `length` bytes, and fewer or as many are written.
        unsafe {
            buffer.copy_from(text.as_ptr().cast(), text.len());
            buffer.add(text.len()).write(0);
        }
    }
    fits
}
