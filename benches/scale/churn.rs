//! Replacing pods, and what that costs.

use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::ensure;
use causeway_lab::bench::percentile;
use causeway_lab::{Cluster, PodSpec, usage};

use crate::fleet::CHANGE;
use crate::world::{NAMESPACES, NODES, WIDE, partner};
use crate::{FLAT_IN_WIDE, Mesh, PATIENCE, Table, id, node, wait};

const CHANGES: usize = 100;
const AT_REST: Duration = Duration::from_secs(5);
/// For each replacement a second, where they are in proportion.
const NODES_TO_A_CHANGE: usize = 20;

#[derive(Clone, Copy)]
pub struct Churn {
    per_second: usize,
    place: Place,
}

#[derive(Clone, Copy)]
enum Place {
    Home,
    Peer,
    /// The Service that is on every node, whose namespace grows with the mesh.
    Wide,
}

pub const STEADY: Churn = Churn { per_second: 20, place: Place::Home };
/// Its manifest takes longer to read, and no version of it may be passed over.
const IN_WIDE: Churn = Churn { per_second: 10, place: Place::Wide };

/// How long the news of each change took.
pub struct Delays {
    /// To reach the last proxy.
    whole: Vec<Duration>,
    /// To leave the API server, if it came through one.
    api_server: Vec<Duration>,
}

impl Delays {
    /// Holds them to the goal, and returns their p50 and p99 for a cell.
    pub fn judge(&self, table: &mut Table) -> String {
        let [usual, slow] = [50, 99].map(|rank| percentile(&self.whole, rank));
        table.expect("a change everywhere in under 1 s", slow < Duration::from_secs(1));
        match self.api_server.is_empty() {
            true => format!("{usual:.0?}, {slow:.0?}"),
            false => format!(
                "{usual:.0?}, {slow:.0?} (the API server's p99: {:.0?})",
                percentile(&self.api_server, 99)
            ),
        }
    }
}

/// The CPU time of the controller, and of one proxy.
type Use = [Duration; 2];

fn used(home: &Cluster) -> anyhow::Result<Use> {
    Ok([usage::cpu(id(&home.controller)?)?, usage::cpu(id(&home.nodes[1].proxy)?)?])
}

/// With what they use meanwhile, and how long it takes.
fn metered<T>(home: &Cluster, work: impl FnOnce() -> T) -> anyhow::Result<(T, Use, Duration)> {
    let (before, started) = (used(home)?, Instant::now());
    let (result, after) = (work(), used(home)?);
    Ok((result, [0, 1].map(|which| after[which] - before[which]), started.elapsed()))
}

/// The share of a core that each takes while nothing changes. Work left over from before would raise it, and so
/// make a change look cheap: hence the lesser of two.
fn at_rest(home: &Cluster) -> anyhow::Result<[f64; 2]> {
    let sample =
        || metered(home, || sleep(AT_REST)).map(|((), cpu, time)| cpu.map(|cpu| cpu.div_duration_f64(time)));
    let (first, second) = (sample()?, sample()?);
    Ok([0, 1].map(|which| first[which].min(second[which])))
}

impl Mesh {
    pub fn change_while(&mut self, churn: Churn, goes_on: impl Fn(usize) -> bool) -> anyhow::Result<Delays> {
        let (mut made, started) = (Vec::new(), Instant::now());
        while goes_on(made.len()) {
            ensure!(started.elapsed() < PATIENCE, "it has gone on too long");
            self.changes += 1;
            made.push((self.changes, Instant::now()));
            let uid = format!("{CHANGE}{}", self.changes);
            let namespace = self.changes % (self.blocks * NAMESPACES);
            match churn.place {
                Place::Home => self.world.replace_pod(0, namespace, uid)?,
                Place::Peer => self.world.replace_pod(partner(namespace), namespace, uid)?,
                Place::Wide => self.world.replace_wide_pod(0, Some(uid))?,
            }
            let due = started + Duration::from_secs(made.len() as u64) / churn.per_second as u32;
            sleep(due.saturating_duration_since(Instant::now()));
        }
        let delay = |(change, at): &(usize, Instant)| {
            let (count, last) = *self.fleet.heard.lock().ok()?.get(change)?;
            (count == self.fleet.size.load(SeqCst)).then(|| last - *at)
        };
        wait("every proxy to hear of every change", || made.iter().all(|each| delay(each).is_some()))?;
        let announced = |(change, at): &(usize, Instant)| {
            Some(*self.world.api_server.as_ref()?.announced.lock().ok()?.get(change)? - *at)
        };
        Ok(Delays {
            whole: made.iter().filter_map(delay).collect(),
            api_server: made.iter().filter_map(announced).collect(),
        })
    }

    /// Each change's delay, and what one adds to the use at rest.
    fn cost(&mut self, churn: Churn, home: &Cluster, idle: [f64; 2]) -> anyhow::Result<(Delays, Use)> {
        let count = CHANGES.max(10 * churn.per_second);
        let (delays, cpu, time) = metered(home, || self.change_while(churn, |made| made < count))?;
        let delays = delays?;
        let each = [0, 1].map(|which| cpu[which].saturating_sub(time.mul_f64(idle[which])) / count as u32);
        ensure!(
            time < Duration::from_secs((count / churn.per_second + 2) as u64),
            "the changes fell behind their rate"
        );
        ensure!(!each.contains(&Duration::ZERO), "it was not at rest beforehand");
        Ok((delays, each))
    }

    /// While only the first block's proxies are connected, so that only the model's size differs.
    pub fn cost_of_size(&mut self, home: &mut Cluster, table: &mut Table) -> anyhow::Result<()> {
        ensure!(self.fleet.size.load(SeqCst) == NODES, "more proxies are connected");
        let idle = at_rest(home)?;
        table.put(
            "With 100 proxies, the controller and a proxy at rest",
            format!("{:.1}%, {:.1}%", idle[0] * 100.0, idle[1] * 100.0),
        );
        let [controller, proxy] = self.cost(STEADY, home, idle)?.1;
        table.put_flat("A change's CPU in the controller", controller);
        table.put_flat("And in a proxy", proxy);
        let [controller, proxy] = self.cost(IN_WIDE, home, idle)?.1;
        table.put_flat("In the Service on every node: the controller's", controller);
        table.put_within(FLAT_IN_WIDE, "A proxy's", proxy);
        // The lab has real pods only where the controller follows a folder.
        if self.world.api_server.is_none() {
            let caller = home.add_pod(PodSpec::new("wide-caller", 1))?;
            caller.run(|| node::call(WIDE))?;
            let proxy = self.cost(IN_WIDE, home, idle)?.1[1];
            table.put_within(FLAT_IN_WIDE, "That of a proxy that calls it", proxy);
            home.remove_pod(&caller)?;
        }
        self.world.replace_wide_pod(0, None)
    }

    pub fn cost_of_sending(&mut self, home: &Cluster, table: &mut Table) -> anyhow::Result<()> {
        let idle = at_rest(home)?;
        table.put("With every proxy, the controller at rest", format!("{:.1}% of a core", idle[0] * 100.0));
        let per_second = self.fleet.size.load(SeqCst) / NODES_TO_A_CHANGE;
        let mut measure = |row, churn| {
            let (delays, [controller, _]) = self.cost(churn, home, idle)?;
            let cell = delays.judge(table);
            table.put(row, cell);
            anyhow::Ok(controller)
        };
        let (before, started) = (usage::cpu(std::process::id())?, Instant::now());
        let in_proportion = measure(
            "At a change a second for 20 nodes, each reaches all, p50 and p99",
            Churn { per_second, ..STEADY },
        )?;
        let own = (usage::cpu(std::process::id())? - before).div_duration_f64(started.elapsed());
        let steady = measure("At 20 a second, each reaches all", STEADY)?;
        measure("The same from the peers", Churn { place: Place::Peer, ..STEADY })?;
        table.put_flat("The controller's CPU for each, at the first rate", in_proportion);
        table.put("The simulated proxies then take", format!("{:.0}% of a core", own * 100.0));
        table.put("And the controller at the second", format!("{steady:.1?}"));
        Ok(())
    }
}
