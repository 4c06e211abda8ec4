//! Gives a program a fourth channel, on which it reads the server's replies as file descriptor 3.
//!
//! A new process can be handed only three descriptors, unless the whole server is forked or the fourth
//! is left open to every process that starts meanwhile. So the program's shell opens that one itself.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::unix::pipe;
use tokio::process::Child;

use crate::agents::process_group::ProcessGroup;

pub(super) type ReplyWriter = Box<dyn AsyncWrite + Send + Unpin>;

/// A program that has been started, with the server's ends of its stderr and of any replies.
pub(super) struct Started {
    pub(super) group: ProcessGroup,
    pub(super) child: Child,
    pub(super) stderr: Box<dyn AsyncRead + Send + Unpin>,
    pub(super) replies: Option<ReplyWriter>,
}

impl Started {
    pub(super) fn without_replies<'a>(
        command: &str,
        variables: impl IntoIterator<Item = (String, &'a str)>,
    ) -> io::Result<Self> {
        let (group, child) = ProcessGroup::spawn(command, variables)?;
        Self::with_piped_stderr(group, child, None)
    }

    /// The group's watchdog holds a pipe, which the shell opens through `/proc`. The watchdog's id is
    /// not reused while the group lives, so that path never leads to another turn's pipe.
    pub(super) fn with_replies<'a>(
        command: &str,
        variables: impl IntoIterator<Item = (String, &'a str)>,
    ) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        let writer = File::from(OwnedFd::from(writer));
        let pipe = writer.metadata()?;
        let mut group = ProcessGroup::new(reader.into())?;
        let is_the_pipe = |path: &String| {
            fs::metadata(path).is_ok_and(|it| (it.dev(), it.ino()) == (pipe.dev(), pipe.ino()))
        };
        let Some(path) = group.held_path().filter(is_the_pipe) else {
            return Self::with_socket(group, command, variables);
        };
        let replies = Box::new(pipe::Sender::from_file(writer)?);
        let child = group.start(&format!("exec 3<{path}; {command}"), variables, Stdio::piped())?;
        Self::with_piped_stderr(group, child, Some(replies))
    }

    /// Without Linux's `/proc`, stderr is a socket and the replies go the other way through it. That
    /// would not do where there is one, since `/dev/stderr` cannot be opened there if it is a socket.
    fn with_socket<'a>(
        mut group: ProcessGroup,
        command: &str,
        variables: impl IntoIterator<Item = (String, &'a str)>,
    ) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let (stderr, replies) = tokio::net::UnixStream::from_std(ours)?.into_split();
        let command = format!("exec 3<&2; {command}");
        let child = group.start(&command, variables, OwnedFd::from(theirs).into())?;
        Ok(Self { group, child, stderr: Box::new(stderr), replies: Some(Box::new(replies)) })
    }

    fn with_piped_stderr(
        group: ProcessGroup,
        mut child: Child,
        replies: Option<ReplyWriter>,
    ) -> io::Result<Self> {
        let stderr = Box::new(child.stderr.take().ok_or(io::ErrorKind::BrokenPipe)?);
        Ok(Self { group, child, stderr, replies })
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn replies_and_stderr_can_share_a_socket() -> io::Result<()> {
        let group = ProcessGroup::new(Stdio::null())?;
        let mut started = Started::with_socket(group, r#"read -r it <&3; echo "got $it" >&2"#, [])?;
        started.replies.as_mut().expect("it was asked for").write_all(b"this\n").await?;
        let mut logged = String::new();
        started.stderr.read_to_string(&mut logged).await?;
        assert_eq!(logged, "got this\n");
        Ok(())
    }
}
