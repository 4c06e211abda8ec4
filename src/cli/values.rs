//! Settings' values as people write them.

use std::collections::BTreeMap;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use parking_lot::Mutex;

#[path = "../basics/pipe.rs"]
mod pipe;

pub(super) fn duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text.trim())
        .map_err(|_| "expected a time with a unit, such as 500ms, 25s, 12h or 30d".into())
}

pub(super) fn size(text: &str) -> Result<usize, String> {
    let bytes =
        text.trim().parse::<bytesize::ByteSize>().ok().and_then(|size| size.0.try_into().ok());
    bytes.ok_or_else(|| "expected a size such as 65536, 512KiB or 16MiB".into())
}

/// A bare port means loopback, and `:port` every interface.
pub(super) fn address(text: &str) -> Result<SocketAddr, String> {
    let text = match text.trim() {
        port if port.parse::<u16>().is_ok() => format!("127.0.0.1:{port}"),
        port if port.starts_with(':') => format!("0.0.0.0{port}"),
        whole => whole.into(),
    };
    let found = text.to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
    found.ok_or_else(|| "expected HOST:PORT, such as 127.0.0.1:50051".into())
}

pub(super) fn media_type(text: &str) -> Result<String, String> {
    let whole =
        text.split_once('/').is_some_and(|(kind, subtype)| !kind.is_empty() && !subtype.is_empty());
    if whole {
        Ok(text.trim().into())
    } else {
        Err("expected a media type such as image/png".into())
    }
}

/// A pipe is read only once, so a reload gets what it held at first.
pub(super) fn read_text(path: &Path) -> Result<String, String> {
    static PIPES: Mutex<BTreeMap<PathBuf, String>> = Mutex::new(BTreeMap::new());
    let is_pipe = !path.is_file();
    if let Some(text) = PIPES.lock().get(path).filter(|_| is_pipe) {
        return Ok(text.clone());
    }
    let text = pipe::read(path)
        .and_then(|bytes| std::io::read_to_string(&*bytes))
        .map_err(|cause| format!("cannot read {}: {cause}", path.display()))?;
    // TOML keeps a CR in a string of several lines, and a shell takes it for part of a command.
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    if is_pipe {
        PIPES.lock().insert(path.into(), text.clone());
    }
    Ok(text)
}
