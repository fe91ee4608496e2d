use std::sync::Arc;
use std::time::{Instant, SystemTime};

use causeway_model::trial::Verdict;
use causeway_model::{Delta, Traffic};
use causeway_wire::control::Testimony;

use super::*;
use crate::folder::parse;
use crate::ledger::{self, Entry, News, Stored};
use crate::store::Store;

/// One replica with thirty nodes, of which twenty call `cart`.
struct World {
    store: Store,
    timers: Timers,
    now: Instant,
    /// What every node has been given of `cart`.
    traffic: Traffic,
}

impl World {
    fn new() -> Self {
        let mut store = Store::new("home".parse().unwrap(), Vec::new(), Default::default(), None);
        store.canary_time = Duration::from_secs(10);
        let mut world =
            Self { store, timers: Timers::default(), now: Instant::now(), traffic: Traffic::default() };
        for number in 0..30 {
            world
                .put(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": format!("n{number}")}}));
            let calls = (number < 20).then(|| ("shop/cart".parse().unwrap(), None)).into_iter().collect();
            world.store.testimonies.insert(
                number,
                (
                    format!("n{number}").parse().unwrap(),
                    Arc::new(Testimony { calls, ..Testimony::default() }),
                ),
            );
        }
        world.put(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop"}}));
        let spec = json!({"clusterIP": "10.96.0.1", "ports": [{"port": 80, "appProtocol": "http"}]});
        world.put(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "cart", "namespace": "shop"}, "spec": spec}));
        world.steer(1, json!({}), None);
        world.write(
            ledger::CLUSTER,
            Some(Entry::Cluster { name: "home".parse().unwrap(), peers: Vec::new() }),
        );
        world
    }

    fn put(&mut self, object: Value) {
        parse(object.to_string().as_bytes()).unwrap().into_iter().for_each(|object| self.store.put(object));
        self.pass(0);
    }

    fn steer(&mut self, pending: u32, mut spec: Value, note: Option<&str>) {
        (spec["targetRefs"], spec["circuitBreaker"]) =
            (json!([{"kind": "Service", "name": "cart"}]), json!({"maxPendingRequests": pending}));
        let metadata =
            json!({"name": "cart", "namespace": "shop", "annotations": {"causeway.mesh/rollout": note}});
        self.put(json!({"apiVersion": "causeway.mesh/v1alpha1", "kind": "TrafficPolicy", "metadata": metadata, "spec": spec}));
    }

    fn write(&mut self, name: &str, entry: Option<Entry>) {
        let stored = entry.map(|entry| Stored { version: entry.encode(), text: entry.encode() });
        self.store.read_ledger(News::One(name.into(), stored));
        let delta = self.store.delta();
        self.note(&delta);
    }

    fn note(&mut self, delta: &Delta) {
        delta
            .services
            .put
            .iter()
            .for_each(|cart| self.traffic = cart.traffic.as_deref().cloned().unwrap_or_default());
    }

    fn pass(&mut self, seconds: u64) {
        let delta = self.store.delta();
        self.note(&delta);
        for now in [self.now, self.now + Duration::from_secs(seconds)] {
            self.now = now;
            for (namespace, rollout) in self.store.rollouts(&mut self.timers, now).collect::<Vec<_>>() {
                self.write(&ledger::routing_name(&namespace), rollout.map(Entry::Routing));
            }
        }
    }

    /// The canaries say this, in turn.
    fn report(&mut self, verdicts: &[Verdict]) {
        let mut verdicts = verdicts.iter();
        self.canaries_say(|id, said| {
            said.verdicts.extend(verdicts.next().map(|verdict| (id, verdict.clone())))
        });
    }

    fn canaries_say(&mut self, mut say: impl FnMut(u64, &mut Testimony)) {
        for (canary, trials) in self.store.trials() {
            let (_, said) = self.store.testimonies.values_mut().find(|(node, _)| *node == canary).unwrap();
            say(trials[0].id, Arc::make_mut(said));
        }
        self.pass(1);
    }

    /// What all nodes have, how many canaries there are, and the condition's reason.
    fn state(&self) -> (Option<u32>, usize, String) {
        let conditions = self.store.statuses().flat_map(|(_, status)| &status.conditions);
        let reason = conditions
            .filter(|condition| condition.kind == "RolledOut")
            .map(|condition| condition.reason.as_str())
            .collect();
        (self.traffic.max_pending, self.store.trials().len(), reason)
    }
}

#[test]
fn a_change_needs_every_canary_and_they_are_a_tenth_of_its_callers() {
    let mut world = World::new();
    assert_eq!(world.state(), (Some(1), 0, "RolledOut".into()));
    world.steer(2, json!({}), None);
    assert_eq!(world.state(), (Some(1), 2, "Canary".into()));
    for (canary, trials) in world.store.trials() {
        assert!(canary.as_str()[1..].parse::<u8>().unwrap() < 20);
        assert_eq!(trials[0].traffic[0].2.as_ref().unwrap().max_pending, Some(2));
    }
    world.report(&[Ok(())]);
    assert_eq!(world.state(), (Some(1), 2, "Canary".into()));
    world.report(&[Ok(()), Ok(())]);
    assert_eq!(world.state(), (Some(2), 0, "RolledOut".into()));
}

#[test]
fn a_rollback_lasts_until_the_object_changes_and_never_undoes_a_limit() {
    let (mut world, limits) =
        (World::new(), json!({"failover": {"regions": []}, "tenantRouting": {"header": "x-tenant"}}));
    let is_limited =
        |world: &World| world.traffic.regions == Some(Vec::new()) && world.traffic.tenants.is_some();
    world.steer(2, limits.clone(), None);
    assert!(is_limited(&world));
    world.report(&[Ok(()), Err("errors".into())]);
    world.pass(1000);
    assert!(is_limited(&world) && world.state() == (Some(1), 0, "RolledBack".into()));
    assert!(world.store.events().any(|event| event.message.contains("errors")));

    world.steer(2, limits.clone(), Some("again"));
    assert_eq!(world.state().1, 2);
    world.pass(26);
    assert_eq!(world.state(), (Some(1), 0, "RolledBack".into()));
    world.steer(2, limits, Some("immediate"));
    assert_eq!(world.state(), (Some(2), 0, "RolledOut".into()));

    // A misspelling loses neither the last good version nor the fence.
    world.steer(3, json!({"tenantRoutng": {"header": "x-tenant"}}), None);
    assert!(is_limited(&world) && world.state().0 == Some(2));
}

#[test]
fn a_deletion_is_tried_like_any_other_change() {
    let mut world = World::new();
    world.store.remove(&Key {
        kind: Kind::TrafficPolicy,
        namespace: "shop".parse().unwrap(),
        name: "cart".parse().unwrap(),
    });
    world.pass(1);
    assert_eq!(world.state(), (Some(1), 2, String::new()));
    world.report(&[Ok(()), Ok(())]);
    assert!(world.state().0.is_none() && world.store.book.rollout(&"shop".parse().unwrap()).is_none());
}

#[test]
fn canaries_that_made_no_call_are_joined_by_others_until_one_has_or_none_is_left() {
    let (mut world, cart) = (World::new(), BTreeSet::from([("shop/cart".parse().unwrap(), None)]));
    let idle = |id, said: &mut Testimony| {
        (said.verdicts, said.untried) = ([(id, Ok(()))].into(), [(id, cart.clone())].into());
    };
    world.steer(2, json!({}), None);
    world.canaries_say(idle);
    assert_eq!(world.state(), (Some(1), 4, "Canary".into()));
    world.canaries_say(|id, said| drop(said.verdicts.insert(id, Ok(()))));
    assert_eq!(world.state(), (Some(2), 0, "RolledOut".into()));

    world.steer(3, json!({}), None);
    (0..9).for_each(|_| world.canaries_say(idle));
    assert_eq!(world.state(), (Some(2), 20, "Canary".into()));
    world.canaries_say(idle);
    assert_eq!(world.state(), (Some(3), 0, "RolledOut".into()));
}

#[test]
fn each_service_that_changes_is_tried_by_its_own_callers_a_tenth_of_the_nodes_at_a_time() {
    let mut world = World::new();
    // Each is called from a node of its own.
    let names = Vec::from_iter((20..30).map(|number| format!("till{number}")));
    for (number, name) in (20..).zip(&names) {
        let spec = json!({"clusterIP": format!("10.96.0.{number}"), "ports": [{"port": 80}]});
        world.put(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name, "namespace": "shop"}, "spec": spec}));
        let (_, said) = world.store.testimonies.get_mut(&number).unwrap();
        Arc::make_mut(said).calls.insert((format!("shop/{name}").parse().unwrap(), None));
    }
    let targets = Vec::from_iter(names.iter().map(|name| json!({"kind": "Service", "name": name})));
    let spec = json!({"targetRefs": targets, "circuitBreaker": {"maxPendingRequests": 2}});
    world.put(json!({"apiVersion": "causeway.mesh/v1alpha1", "kind": "TrafficPolicy", "metadata": {"name": "tills", "namespace": "shop"}, "spec": spec}));
    let all = BTreeSet::from_iter(names.iter().map(|name| (format!("shop/{name}").parse().unwrap(), None)));
    for canaries in [3, 6, 9, 10] {
        assert_eq!(world.state().1, canaries);
        world.canaries_say(|id, said| {
            (said.verdicts, said.untried) = ([(id, Ok(()))].into(), [(id, &all - &said.calls)].into());
        });
    }
    assert_eq!((world.state().1, world.state().2), (0, "RolledOutRolledOut".into()));
}

#[test]
fn a_canary_that_restarts_fails_the_change_and_one_that_is_upgraded_does_not() {
    let (mut world, start) = (World::new(), SystemTime::now());
    world.store.testimonies.values_mut().for_each(|(_, said)| Arc::make_mut(said).started = Some(start));
    // The last is a predecessor that serves again.
    let (later, earlier) = (start + Duration::from_secs(9), start - Duration::from_secs(9));
    for (pending, started, is_cold, reason) in [
        (2, later, true, "RolledBack"),
        (3, later + Duration::from_secs(9), false, "RolledOut"),
        (4, earlier, true, "RolledOut"),
    ] {
        world.steer(pending, json!({}), None);
        world.canaries_say(|id, said| {
            (said.started, said.is_cold, said.verdicts) = (Some(started), is_cold, [(id, Ok(()))].into());
        });
        assert_eq!(world.state().2, reason);
    }
}

#[test]
fn a_policy_that_fails_to_compile_says_why_and_holds_up_no_access_policy() {
    let mut world = World::new();
    world.store.compiles = true;
    world.steer(2, json!({}), None);
    let slow = world.store.take_batches(world.now).remove(0);

    let metadata = json!({"name": "deny", "namespace": "shop"});
    world.put(json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": {"podSelector": {}}}));
    let spec = json!({"clusterIP": "10.96.0.2", "ports": [{"port": 80}]});
    world.put(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "till", "namespace": "shop"}, "spec": spec}));
    let access = world.store.take_batches(world.now).remove(0);
    world.store.admit(access, vec![None], world.now);
    // The Service may be the TrafficPolicy's, so it goes on waiting.
    let delta = world.store.delta();
    assert_eq!((delta.namespaces.put[0].policies.len(), delta.services.put.len()), (1, 0));

    world.store.admit(slow, vec![Some((crate::compile::FAILED, "compiling it hung".into()))], world.now);
    assert_eq!(world.store.delta().services.put.len(), 1);
    let mut conditions = world.store.statuses().flat_map(|(_, status)| &status.conditions);
    let accepted = conditions.find(|condition| condition.kind == "Accepted").unwrap();
    assert!(accepted.reason == "CompileFailed" && accepted.message.contains("compiling it hung"));
    assert_eq!(world.traffic.max_pending, Some(1));
}
