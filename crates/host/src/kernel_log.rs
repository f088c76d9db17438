//! Follows `/dev/kmsg` from its oldest line.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, ErrorKind, Read},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    thread::sleep,
    time::Duration,
};

use gpuyard_core::health::log::Record;
use rustix::{
    fs::{OFlags, inotify},
    time::{ClockId, clock_gettime},
};

use crate::Root;

const PATH: &str = "/dev/kmsg";
/// The device gives one record a read, and fails a read that is too short for it.
const MAX_RECORD: usize = 16 << 10;
/// Machines that are containers have a plain file there, which is polled if inotify is used up.
const AT_THE_END: Duration = Duration::from_millis(25);

/// The time by the clock that stamps the lines.
pub fn now_micros() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec.unsigned_abs() * 1_000_000 + time.tv_nsec.unsigned_abs() / 1000
}

/// Returns only when the log cannot be read.
pub fn follow(root: &Root, each: impl FnMut(&str)) -> io::Error {
    read(root, true, each).err().unwrap_or(ErrorKind::UnexpectedEof.into())
}

/// The messages so far that may bear on NVIDIA's cards. Often only root may read them.
pub fn on_nvidia(root: &Root) -> Option<String> {
    const MAX_BYTES: usize = 4 << 20;
    let mut text = String::new();
    let keep = |line: &str| {
        let message = Record::parse(line).map_or("", |record| record.message);
        // A line is judged by its start: the kernel's command line and audit records can name the driver, and a password.
        let is_meant = ["NVRM", "nvidia", "nouveau", "Loading of "]
            .iter()
            .any(|start| message.starts_with(start));
        if is_meant && text.len() < MAX_BYTES {
            text += message;
        }
    };
    read(root, false, keep).ok().map(|()| text)
}

fn read(root: &Root, waits: bool, mut each: impl FnMut(&str)) -> io::Result<()> {
    let found = root.local(PATH).metadata()?;
    // Some link it to the console, whose input is not ours to take.
    if !found.is_file() && found.rdev() != rustix::fs::makedev(1, 11) {
        return Err(io::Error::other("it is not the kernel's log"));
    }
    let flags = if waits { OFlags::empty() } else { OFlags::NONBLOCK };
    let file =
        File::options().read(true).custom_flags(flags.bits() as i32).open(root.local(PATH))?;
    let growth = (waits && found.is_file()).then(|| {
        let watch = inotify::init(inotify::CreateFlags::CLOEXEC).ok()?;
        inotify::add_watch(&watch, root.local(PATH), inotify::WatchFlags::MODIFY)
            .ok()
            .map(|_| File::from(watch))
    });
    let growth = growth.flatten();
    let (mut log, mut line) = (BufReader::with_capacity(MAX_RECORD, file), Vec::new());
    loop {
        match log.by_ref().take((MAX_RECORD - line.len()) as u64).read_until(b'\n', &mut line) {
            // The kernel has overwritten lines that we had not read. It goes on at the oldest left.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
            Ok(_) if line.ends_with(b"\n") || line.len() == MAX_RECORD => {
                each(&String::from_utf8_lossy(&line));
                line.clear();
            }
            _ if let Some(mut growth) = growth.as_ref() => _ = growth.read(&mut [0; 1024])?,
            _ if waits => sleep(AT_THE_END),
            _ => return Ok(()),
        }
    }
}
