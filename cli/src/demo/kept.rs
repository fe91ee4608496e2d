//! A demo that stays up. It listens on a socket, through which later commands find it; the socket's
//! credentials give its process ID, so a stale file can never point at some other process.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{ExitCode, Stdio};

use anyhow::{Context, ensure};
use causeway_lab::{Host, sandbox};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::{dup2_stderr, dup2_stdout, geteuid};

/// Tells the sandbox where to listen. In there, it is root whoever started it.
const SOCKET: &str = "CAUSEWAY_DEMO_SOCKET";
const DOWN: &[u8] = b"down";

pub fn start() -> anyhow::Result<i32> {
    ensure!(find().is_err(), "a kept demo is running already; remove it with `causeway demo down`");
    let socket = socket()?;
    let (mut reader, writer) = io::pipe()?;
    let mut command = sandbox::command(std::env::args_os().skip(1))?;
    let mut child = command.env(SOCKET, &socket).stdout(writer.try_clone()?).stderr(writer).spawn()?;
    drop(command);
    let _lifeline = child.stdin.take();
    // The story ends with a NUL if the demo stays. `unshare` holds the pipe open, so there is no end of file.
    let mut chunk = [0; 4096];
    while let length @ 1.. = reader.read(&mut chunk)? {
        let (text, stays) =
            chunk[..length].strip_suffix(&[0]).map_or((&chunk[..length], false), |text| (text, true));
        io::stdout().write_all(text)?;
        io::stdout().flush()?;
        if stays {
            return Ok(0);
        }
    }
    Ok(child.wait()?.code().unwrap_or(1))
}

/// Inside the sandbox. Returns when told to go down.
pub fn stay() -> anyhow::Result<()> {
    let path = PathBuf::from(std::env::var_os(SOCKET).context("not started by `causeway demo --keep`")?);
    let dir = path.parent().context("the socket has no folder")?;
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    let _ = fs::remove_file(&path);
    let listener =
        UnixListener::bind(&path).with_context(|| format!("cannot listen on {}", path.display()))?;
    sandbox::outlive_parent();
    io::stdout().write_all(&[0]).and_then(|()| io::stdout().flush())?;
    let nowhere = File::options().write(true).open("/dev/null")?;
    dup2_stdout(&nowhere).and_then(|()| dup2_stderr(&nowhere))?;

    for mut client in listener.incoming().flatten() {
        let mut request = [0; DOWN.len()];
        if client.read_exact(&mut request).is_ok() && request == DOWN {
            // The client waits for this to close, which it does when the process has gone.
            std::mem::forget(client);
            break;
        }
    }
    fs::remove_file(&path)?;
    Ok(fs::remove_dir(dir)?)
}

pub fn exec(place: &str, command: &[OsString]) -> anyhow::Result<ExitCode> {
    let pid = getsockopt(&find()?, PeerCredentials)?.pid();
    let host = Host::named(place.replace('/', "."));
    let inside = PathBuf::from(format!("/proc/{pid}/root{}", host.netns.display()));
    ensure!(
        place.contains('/') && inside.exists(),
        "the demo has no {place:?}; try uksouth/web or eastus2/cart-1"
    );
    let mut join = sandbox::join(pid);
    join.arg(format!("--wd={}", std::env::current_dir()?.display()));
    join.args(["--", "nsenter"])
        .arg(format!("--net={}", host.netns.display()))
        .arg("--")
        .args(command)
        .stdin(Stdio::inherit());
    Err(join.exec()).context("cannot run nsenter")
}

pub fn down() -> anyhow::Result<()> {
    let mut demo = find()?;
    demo.write_all(DOWN)?;
    demo.read_to_end(&mut Vec::new())?;
    println!("The demo is gone.");
    Ok(())
}

fn find() -> anyhow::Result<UnixStream> {
    UnixStream::connect(socket()?).ok().context("no demo is running; start one with `causeway demo --keep`")
}

fn socket() -> anyhow::Result<PathBuf> {
    let dir = std::env::temp_dir().join(format!("causeway-demo-{}", geteuid()));
    let foreign = dir.symlink_metadata().is_ok_and(|dir| dir.uid() != geteuid().as_raw());
    ensure!(!foreign, "{} belongs to another user", dir.display());
    Ok(dir.join("socket"))
}
