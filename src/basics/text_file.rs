//! Reads a file without the byte order mark that some editors add.

use std::path::Path;

use crate::error::SetupError;

pub(crate) fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

pub(crate) fn read_file(path: impl AsRef<Path>) -> Result<Vec<u8>, SetupError> {
    let path = path.as_ref();
    let read = crate::basics::pipe::read(path).map(|bytes| without_bom(&bytes).to_vec());
    read.map_err(|cause| SetupError::caused(format!("cannot read {}", path.display()), cause))
}
