//! The socket on which the CNI plugin says that an attachment has changed, and waits to hear the outcome.

use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::Context;
use causeway_cni::{ContainerId, Reply, StateDir};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot};

pub struct Request {
    pub container: ContainerId,
    pub reply: oneshot::Sender<Reply>,
}

pub fn listen(state: &StateDir) -> anyhow::Result<UnixListener> {
    state.create()?;
    let path = state.socket();
    // Left by an earlier proxy. If it cannot be removed, binding says why.
    let _ = fs::remove_file(&path);
    let listener =
        UnixListener::bind(&path).with_context(|| format!("cannot listen on {}", path.display()))?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
    Ok(listener)
}

pub async fn serve(listener: UnixListener, requests: mpsc::Sender<Request>) {
    loop {
        let requests = requests.clone();
        match listener.accept().await {
            Ok((socket, _)) => drop(tokio::spawn(async move {
                if let Err(error) = answer(socket, requests).await {
                    tracing::warn!("cannot answer the CNI plugin: {error}");
                }
            })),
            Err(error) => {
                tracing::warn!("cannot accept the CNI plugin's connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn answer(mut socket: UnixStream, requests: mpsc::Sender<Request>) -> io::Result<()> {
    let mut line = String::new();
    BufReader::new((&mut socket).take(256)).read_line(&mut line).await?;
    let (reply, replied) = oneshot::channel();
    requests.send(Request { container: line.trim_end().parse()?, reply }).await.map_err(io::Error::other)?;
    socket.write_all(&serde_json::to_vec(&replied.await.map_err(io::Error::other)?)?).await
}
