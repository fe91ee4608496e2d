//! What a process uses.

use std::time::Duration;

use anyhow::Context;
use nix::unistd::Pid;

/// User and system time together.
pub fn cpu(process: u32) -> anyhow::Result<Duration> {
    Ok(nix::time::clock_getcpuclockid(Pid::from_raw(process.cast_signed()))?.now()?.into())
}

/// In bytes. `field` is `VmRSS` for now, `RssAnon` for the part of that which no file holds, or `VmHWM` for the most
/// that it has been.
pub fn memory(process: u32, field: &str) -> anyhow::Result<usize> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status"))?;
    let line = status.lines().find(|line| line.starts_with(field));
    Ok(line.and_then(|line| line.split_whitespace().nth(1)).context("no such field")?.parse::<usize>()? << 10)
}

pub fn descriptors(process: u32) -> anyhow::Result<usize> {
    Ok(std::fs::read_dir(format!("/proc/{process}/fd"))?.count())
}
