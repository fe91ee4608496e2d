//! A changed policy or route is first compiled in a throwaway process. Only if that ends well does the controller
//! itself, and then any proxy, get to work on it.

mod child;
mod quarantine;

use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::sync::Semaphore;
use tokio::time::timeout;

pub use self::child::main;
pub use self::quarantine::{Batch, Class, Draft, Held, Quarantine};
use crate::Controller;
use crate::custom::Problem;

const CPU_SECONDS: u64 = 2;
/// For one that hangs without using any.
const PATIENCE: Duration = Duration::from_secs(10);
const MEMORY_MIB: u64 = 128;
/// Of each class, so that routing never holds up access.
const AT_ONCE: usize = 4;
pub const FAILED: &str = "CompileFailed";

const OVER_A_CAP: &str = "compiling it took over";

pub async fn keep(controller: Arc<Controller>) {
    let (mut changed, turns) =
        (controller.changed.subscribe(), Arc::new(Class::ALL.map(|_| Semaphore::new(AT_ONCE))));
    loop {
        let batches = controller.store().take_batches(Instant::now());
        for batch in batches {
            let (controller, turns) = (controller.clone(), turns.clone());
            tokio::spawn(async move {
                let problems = judge(&batch, &turns[batch.class as usize]).await;
                controller.store().admit(batch, problems, Instant::now());
                controller.publish();
            });
        }
        let _ = timeout(Duration::from_secs(1), changed.changed()).await;
    }
}

/// A problem or none, for each change.
async fn judge(batch: &Batch, turns: &Semaphore) -> Vec<Option<Problem>> {
    let (mut context, mut problems) = (batch.context.clone(), vec![None; batch.changes.len()]);
    let drafts: Vec<_> = batch
        .changes
        .iter()
        .enumerate()
        .filter_map(|(index, (_, draft))| Some((index, draft.as_ref()?)))
        .collect();
    // A group that fails is halved, until the object to blame stands alone.
    let mut groups = vec![&drafts[..]];
    while let Some(group) = groups.pop().filter(|group| !group.is_empty()) {
        let mut tried = context.clone();
        tried.extend(group.iter().map(|(_, draft)| (draft.key.clone(), draft.manifest())));
        let _turn = turns.acquire().await;
        match run(tried.values().collect()).await {
            Ok(Ok(faults)) => {
                for (index, draft) in group {
                    let fault = tried
                        .keys()
                        .position(|key| *key == draft.key)
                        .and_then(|at| faults.get(at).cloned().flatten());
                    context.extend(
                        (fault.is_none() && batch.class == Class::Route)
                            .then(|| (draft.key.clone(), draft.manifest())),
                    );
                    problems[*index] = fault.map(|fault| ("UnsupportedValue", fault));
                }
            }
            Ok(Err(_)) if group.len() > 1 => {
                groups.extend([&group[group.len() / 2..], &group[..group.len() / 2]])
            }
            Ok(Err(why)) => problems[group[0].0] = Some((FAILED, why)),
            // It says nothing against the policy, and tightened access must not wait.
            Err(error) if batch.class != Class::Route => {
                tracing::warn!("policies are taken up untried: cannot start a process: {error}")
            }
            Err(error) => group.iter().for_each(|(index, _)| {
                problems[*index] = Some((FAILED, format!("its compiler could not be started: {error}")))
            }),
        }
    }
    problems
}

/// What is wrong with each manifest, or how the process came to grief.
async fn run(manifests: Vec<&Value>) -> std::io::Result<Result<Vec<Option<String>>, String>> {
    let mut command = Command::new("/proc/self/exe");
    // The allocator would otherwise reserve more than the cap before the cap is set.
    command.arg("compile").env("MIMALLOC_ARENA_RESERVE", "0").env("RUST_BACKTRACE", "0").kill_on_drop(true);
    let (mut child, input) = (
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?,
        serde_json::to_vec(&manifests)?,
    );
    let work = async {
        if let Some(mut stdin) = child.stdin.take() {
            // If it dies meanwhile, its end says why.
            let _ = stdin.write_all(&input).await;
        }
        child.wait_with_output().await
    };
    let Ok(output) = timeout(PATIENCE, work).await else {
        return Ok(Err(format!("compiling it hung for {PATIENCE:?}")));
    };
    let output = output?;
    Ok(serde_json::from_slice(&output.stdout).ok().filter(|_| output.status.success()).ok_or_else(|| {
        let said = String::from_utf8_lossy(&output.stderr);
        match output.status.signal().and_then(|number| Signal::try_from(number).ok()) {
            Some(Signal::SIGXCPU) => format!("{OVER_A_CAP} {CPU_SECONDS} s of processor time"),
            _ if said.contains("memory allocation of") || said.contains("out of memory") => {
                format!("{OVER_A_CAP} {MEMORY_MIB} MiB")
            }
            _ => format!(
                "compiling it crashed, with {} {}",
                output.status,
                said.lines().take(3).collect::<Vec<_>>().join(" ")
            )
            .trim()
            .chars()
            .take(300)
            .collect(),
        }
    }))
}
