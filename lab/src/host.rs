//! A network namespace, and the programs that run in it.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, ensure};
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use crate::{Families, eventually, path};

#[derive(Debug, Clone)]
pub struct Host {
    pub name: String,
    pub netns: PathBuf,
}

impl Host {
    pub fn router() -> Self {
        Self { name: "router".into(), netns: "/proc/1/ns/net".into() }
    }

    /// The host that has been, or will be, made with this name.
    pub fn named(name: String) -> Self {
        Self { netns: PathBuf::from("/run/netns").join(&name), name }
    }

    pub(crate) fn create(name: String, families: Families) -> anyhow::Result<Self> {
        output(Command::new("ip").args(["netns", "add", &name]))?;
        let host = Self::named(name);
        host.prepare(families).map(|()| host)
    }

    pub(crate) fn prepare(&self, families: Families) -> anyhow::Result<()> {
        // A new namespace may inherit these from the machine.
        self.sysctl("net/ipv4/conf/all/rp_filter", "0")?;
        self.sysctl("net/ipv4/conf/default/rp_filter", "0")?;
        self.sysctl("net/ipv4/ip_forward", "1")?;
        let ipv6: &[_] = match families {
            Families::Ipv4 => &[],
            Families::NoIpv6 => &[("all/disable_ipv6", "1"), ("default/disable_ipv6", "1")],
            Families::Ipv6 | Families::Both => {
                &[("all/forwarding", "1"), ("all/accept_dad", "0"), ("default/accept_dad", "0")]
            }
        };
        ipv6.iter().try_for_each(|(name, value)| self.sysctl(&format!("net/ipv6/conf/{name}"), value))?;
        self.ip("link set lo up")
    }

    pub(crate) fn destroy(&self) -> anyhow::Result<()> {
        output(Command::new("ip").args(["netns", "delete", &self.name])).map(drop)
    }

    /// Gives this host an `eth0` at `address`, on `bridge` of `parent`.
    pub(crate) fn plug_into(
        &self,
        parent: &Host,
        bridge: &str,
        address: std::net::Ipv4Addr,
        families: Families,
    ) -> anyhow::Result<()> {
        let [a, b, c, d] = address.octets();
        // The hardware address follows from the IP, so that neighbours' caches stay right when one is reused.
        let (veth, mac) = (format!("v{c}.{d}"), format!("02:00:{a:02x}:{b:02x}:{c:02x}:{d:02x}"));
        parent.ip(&format!(
            "link add name {veth} master {bridge} up type veth peer name eth0 address {mac} netns {}",
            self.name
        ))?;
        let routes: String = families
            .addresses([a, b, c, 1].into())
            .iter()
            .map(|router| format!("route add default via {router}\n"))
            .collect();
        self.ip(&format!("{}link set eth0 up\n{routes}", families.assign(address, "eth0")))
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net={}", self.netns.display())).arg("--").arg(program).stdin(Stdio::null());
        command
    }

    /// Runs `work` on a thread inside this host. Sockets that it makes stay there.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            setns(File::open(&self.netns).expect("the host exists"), CloneFlags::CLONE_NEWNET)
                .expect("the lab owns its hosts");
            work()
        };
        std::thread::scope(|scope| scope.spawn(inside).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Starts a program whose output goes to a log.
    pub fn spawn(
        &self,
        program: impl AsRef<OsStr>,
        args: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> anyhow::Result<Process> {
        let name = std::path::Path::new(&program).file_name().unwrap_or_default().display().to_string();
        let log = path(format!("logs/{}.{name}.log", self.name));
        let file = File::options().create(true).append(true).open(&log)?;
        let child = self
            .command(program)
            .args(args)
            .stdout(file.try_clone()?)
            .stderr(file)
            .process_group(0)
            .spawn()?;
        Ok(Process { child, log })
    }

    /// Runs `ip` commands, one a line.
    pub fn ip(&self, commands: &str) -> anyhow::Result<()> {
        feed(self.command("ip").args(["-batch", "-"]), commands).map(drop)
    }

    pub fn nft(&self, rules: &str) -> anyhow::Result<()> {
        feed(self.command("nft").args(["--file", "-"]), rules).map(drop)
    }

    /// One of the kernel's network counters, by `nstat`'s name for it.
    pub fn counter(&self, name: &str) -> anyhow::Result<u64> {
        let text = output(self.command("nstat").args(["--ignore", "--noupdate", "--zeros", "--json"]))?;
        let counters: serde_json::Value = serde_json::from_str(&text)?;
        counters["kernel"][name].as_u64().with_context(|| format!("there is no counter {name}"))
    }

    pub fn sysctl(&self, name: &str, value: &str) -> anyhow::Result<()> {
        self.run(|| fs::write(format!("/proc/sys/{name}"), value))
            .with_context(|| format!("cannot set {name}"))
    }
}

/// Killed, with its children, when dropped.
#[derive(Debug)]
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    pub fn ask_to_stop(&self) -> anyhow::Result<()> {
        Ok(kill(Pid::from_raw(self.child.id().cast_signed()), Signal::SIGTERM)?)
    }

    pub fn wait(&mut self) -> anyhow::Result<ExitStatus> {
        let mut ended = || eventually("a program to end", || self.child.try_wait()?.context("it has not"));
        // Longer than any program here waits for anything.
        ended().or_else(|_| ended()).or_else(|_| ended())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = killpg(Pid::from_raw(self.child.id().cast_signed()), Signal::SIGKILL);
        let _ = self.child.wait();
    }
}

/// A controller or a proxy, which can be stopped and started again.
#[derive(Debug)]
pub struct Daemon {
    pub host: Host,
    pub args: Vec<OsString>,
    pub binary: PathBuf,
    process: Option<Process>,
}

impl Daemon {
    pub(crate) fn new(
        host: Host,
        binary: PathBuf,
        args: impl IntoIterator<Item = impl Into<OsString>>,
    ) -> Self {
        Self { host, binary, args: args.into_iter().map(Into::into).collect(), process: None }
    }

    /// Each start has a fresh log.
    pub fn start(&mut self) -> anyhow::Result<()> {
        self.kill();
        self.process = Some(self.host.spawn(&self.binary, &self.args)?);
        Ok(())
    }

    pub fn kill(&mut self) {
        self.set_aside();
    }

    /// Leaves it running, but no longer as this daemon.
    pub fn set_aside(&mut self) -> Option<Process> {
        let mut process = self.process.take()?;
        let earlier = process.log.with_extension("earlier.log");
        let _ = fs::rename(std::mem::replace(&mut process.log, earlier.clone()), earlier);
        Some(process)
    }

    pub fn id(&self) -> Option<u32> {
        self.process.as_ref().map(Process::id)
    }

    pub fn log(&self) -> String {
        self.process.as_ref().map(Process::log).unwrap_or_default()
    }

    pub fn await_log(&self, text: &str, times: usize) -> anyhow::Result<()> {
        eventually(&format!("{} to log {text:?}", self.host.name), || {
            ensure!(self.log().matches(text).count() >= times, "it has not");
            Ok(())
        })
    }
}

/// Replaces these proxies all at once, as their DaemonSets would.
pub fn upgrade<'a>(proxies: impl IntoIterator<Item = &'a mut Daemon>) -> anyhow::Result<()> {
    let surge = |proxy: &'a mut Daemon| {
        let old = proxy.set_aside().context("no proxy is running")?;
        proxy.start().map(|()| (old, proxy))
    };
    for (mut old, new) in proxies.into_iter().map(surge).collect::<anyhow::Result<Vec<_>>>()? {
        new.await_log("the old proxy has no more to hand over", 1)?;
        old.ask_to_stop()?;
        ensure!(old.wait()?.success(), "the old proxy failed: {}", old.log());
    }
    Ok(())
}

/// Runs a command to its end, and returns its standard output if it succeeded.
pub fn output(command: &mut Command) -> anyhow::Result<String> {
    feed(command, "")
}

pub(crate) fn feed(command: &mut Command, input: &str) -> anyhow::Result<String> {
    let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = spawned.with_context(|| format!("cannot run {}", command.get_program().display()))?;
    // A program that fails before reading says why by itself.
    let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
    let result = child.wait_with_output()?;
    let (stdout, stderr) = (String::from_utf8_lossy(&result.stdout), String::from_utf8_lossy(&result.stderr));
    let line: Vec<_> = std::iter::once(command.get_program())
        .chain(command.get_args())
        .map(OsStr::to_string_lossy)
        .collect();
    ensure!(result.status.success(), "`{}` failed: {}", line.join(" "), format!("{stderr}{stdout}").trim());
    Ok(stdout.into_owned())
}
