//! The part of a machine's state that its processes change: a file of [`Card`]s that they all map.
//!
//! A container has the file's folder read-only. So, as with a real driver, it turns to the persistence
//! daemon, whose only work here is to open the file for it.
#![allow(unsafe_code)]

use std::{
    fs::{self, File, Permissions},
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, AsRawFd},
        unix::{
            fs::PermissionsExt,
            net::{UnixListener, UnixStream},
        },
    },
    path::Path,
    ptr,
    sync::Mutex,
    time::SystemTime,
};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use crate::{card::Card, machine::MAX_GPUS};

const PATH: &str = "run/nvidia-persistenced/cards";
pub(crate) const DOOR: &str = "run/nvidia-persistenced/door";

type Cards = [Card; MAX_GPUS as usize];

pub(crate) struct Live(Mutex<(File, &'static mut Cards)>);

/// Nanoseconds since 1970, since NVML stamps its samples by the wall clock.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

pub(crate) fn create(root: &Path) -> io::Result<()> {
    let file = File::create(root.join(PATH))?;
    file.set_permissions(Permissions::from_mode(0o666))?;
    file.set_len(size_of::<Cards>() as u64)
}

fn open(root: &Path) -> io::Result<File> {
    File::options().read(true).write(true).open(root.join(PATH))
}

/// The persistence daemon.
pub fn serve(root: &Path) -> io::Result<()> {
    _ = fs::remove_file(root.join(DOOR));
    let listener = UnixListener::bind(root.join(DOOR))?;
    fs::set_permissions(root.join(DOOR), Permissions::from_mode(0o777))?;
    for client in listener.incoming() {
        // Opened anew, since a lock belongs to an open file.
        let (file, mut space) = (open(root)?, [MaybeUninit::uninit(); 64]);
        let (files, mut control) = ([file.as_fd()], SendAncillaryBuffer::new(&mut space));
        control.push(SendAncillaryMessage::ScmRights(&files));
        _ = sendmsg(client?, &[IoSlice::new(b".")], &mut control, SendFlags::NOSIGNAL);
    }
    Ok(())
}

fn knock(root: &Path) -> io::Result<File> {
    let mut space = [MaybeUninit::uninit(); 64];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let door = UnixStream::connect(root.join(DOOR))?;
    recvmsg(door, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let Some(RecvAncillaryMessage::ScmRights(mut files)) = control.drain().next() else {
        return Err(io::ErrorKind::UnexpectedEof.into());
    };
    Ok(files.next().ok_or(io::ErrorKind::UnexpectedEof)?.into())
}

impl Live {
    pub(crate) fn open(root: &Path) -> io::Result<Self> {
        let file = open(root).or_else(|_| knock(root))?;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping of the whole file, which is never unmapped. Any bytes are valid cards,
        // and every process touches them only under the file's lock.
        let cards = unsafe {
            let start = libc::mmap(
                ptr::null_mut(),
                size_of::<Cards>(),
                access,
                libc::MAP_SHARED,
                file.as_raw_fd(),
                0,
            );
            (start != libc::MAP_FAILED)
                .then(|| &mut *start.cast())
                .ok_or_else(io::Error::last_os_error)?
        };
        Ok(Self(Mutex::new((file, cards))))
    }

    pub(crate) fn with<T>(&self, index: usize, work: impl FnOnce(&mut Card) -> T) -> T {
        let (file, cards) = &mut *self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        while file.lock().is_err() {}
        cards[index].advance(now());
        let result = work(&mut cards[index]);
        _ = file.unlock();
        result
    }
}
