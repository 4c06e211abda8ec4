//! Reading a file that may be a pipe. The library and the binary each compile this module.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

const PIPE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_PIPE_BYTES: usize = 16 << 20;

/// As [`fs::read`], but gives up on a pipe or a device that does not end.
pub(crate) fn read(path: &Path) -> io::Result<Vec<u8>> {
    if fs::metadata(path)?.is_file() {
        return fs::read(path);
    }
    // Opening a pipe blocks until it has a writer, so a thread does that and may be left behind.
    let path = path.to_owned();
    let (sender, result) = mpsc::channel();
    thread::Builder::new().spawn(move || sender.send(read_to_limit(&path)))?;
    result.recv_timeout(PIPE_TIMEOUT).unwrap_or_else(|_| {
        let problem = format!("it is a pipe or a device, and did not end within {PIPE_TIMEOUT:?}");
        Err(io::Error::new(ErrorKind::TimedOut, problem))
    })
}

fn read_to_limit(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_PIPE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > MAX_PIPE_BYTES { Err(ErrorKind::FileTooLarge.into()) } else { Ok(bytes) }
}
