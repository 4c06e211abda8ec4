//! A value made from files, which follows them when they change.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::basics::text_file::read_file;
use crate::error::{BoxError, SetupError, chain};

const CHECK_EVERY: Duration = Duration::from_secs(1);

type Parse<T> = fn(&[Vec<u8>]) -> Result<T, BoxError>;

/// Compares contents, since a mounted secret changes by a swapped link and keeps its time.
pub(crate) struct WatchedFiles<T> {
    what: &'static str,
    /// `None` stands for a pipe or a device, which is read only once.
    paths: Vec<Option<PathBuf>>,
    parse: Parse<T>,
    state: Mutex<State<T>>,
}

struct State<T> {
    value: Arc<T>,
    /// What the files held last, whether or not it parsed.
    contents: Vec<Vec<u8>>,
    checked: Instant,
}

impl<T> WatchedFiles<T> {
    pub(crate) fn new(
        what: &'static str,
        paths: Vec<PathBuf>,
        parse: Parse<T>,
    ) -> Result<Self, SetupError> {
        let contents = paths.iter().map(read_file).collect::<Result<Vec<_>, _>>()?;
        let value = parse(&contents).map_err(|cause| {
            let names: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
            SetupError::caused(format!("bad {what} in {}", names.join(", ")), cause)
        })?;
        let state = State { value: Arc::new(value), contents, checked: Instant::now() };
        let paths = paths.into_iter().map(|path| path.is_file().then_some(path)).collect();
        Ok(Self { what, paths, parse, state: Mutex::new(state) })
    }

    /// The latest value that parsed.
    pub(crate) fn current(&self) -> Arc<T> {
        let mut state = self.state.lock();
        if state.checked.elapsed() >= CHECK_EVERY {
            state.checked = Instant::now();
            if let Err(cause) = self.reload(&mut state) {
                tracing::warn!(cause = chain(&*cause), "keeping the old {}", self.what);
            }
        }
        state.value.clone()
    }

    fn reload(&self, state: &mut State<T>) -> Result<(), BoxError> {
        let read = |(path, old): (&Option<PathBuf>, &Vec<u8>)| match path {
            Some(path) => read_again(path),
            None => Ok(old.clone()),
        };
        let contents =
            self.paths.iter().zip(&state.contents).map(read).collect::<Result<Vec<_>, _>>()?;
        if contents != state.contents {
            state.contents = contents;
            state.value = Arc::new((self.parse)(&state.contents)?);
            tracing::info!("reloaded the {}", self.what);
        }
        Ok(())
    }
}

/// Calls wait for this read, so it refuses a pipe that has taken the file's place.
fn read_again(path: &Path) -> Result<Vec<u8>, SetupError> {
    if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return Err(SetupError::new(format!("{} is no longer a regular file", path.display())));
    }
    read_file(path)
}
