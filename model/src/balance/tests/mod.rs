mod world;

use std::assert_matches;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use proptest::prelude::*;

use self::world::*;
use super::*;
use crate::Readiness::{Draining, Ready, Unready};
use crate::fixtures::*;
use crate::{Delta, Evacuation, Mesh, Readiness, Service, Slice, Traffic};

const SECOND: Duration = Duration::from_secs(1);

fn places(names: &[&str]) -> Option<Vec<crate::Place>> {
    Some(names.iter().map(|name| (*name).into()).collect())
}

#[test]
fn envoys_documented_priority_table_comes_out_the_same() {
    for (healthy, expected) in [
        (&[100, 100][..], &[100, 0][..]),
        (&[72, 100], &[100, 0]),
        (&[72, 72], &[100, 0]),
        (&[71, 100], &[99, 1]),
        (&[71, 71], &[99, 1]),
        (&[50, 100], &[70, 30]),
        (&[50, 50], &[70, 30]),
        (&[25, 100], &[35, 65]),
        (&[0, 100], &[0, 100]),
        (&[25, 25], &[50, 50]),
        (&[5, 65], &[7, 93]),
        (&[71, 71, 100], &[99, 1, 0]),
        (&[50, 50, 100], &[70, 30, 0]),
        (&[25, 100, 100], &[35, 65, 0]),
        (&[25, 25, 100], &[35, 35, 30]),
        (&[25, 25, 20], &[36, 36, 28]),
    ] {
        let healths: Vec<_> = healthy.iter().map(|count| spill::health(*count as f32, 100)).collect();
        assert_eq!(spill::loads(&healths), expected, "{healthy:?}");
        // And connections really go that way.
        let slices =
            ["home", "east", "west"].iter().zip(healthy).map(|(cluster, ready)| pods(cluster, *ready, 100));
        World::new(Traffic::default(), slices.collect())
            .expect(20, std::array::from_fn(|at| *expected.get(at).unwrap_or(&0)));
    }
}

#[test]
fn neither_the_last_pod_of_thirty_nor_the_first_back_takes_all_the_load() {
    let mut world = World::even(Traffic::default(), 30);
    world.expect(1, [100, 0, 0]);
    world.run(5, |pod| !pod.starts_with('h') || pod == "h0");
    assert_matches!(world.run(5, |pod| !pod.starts_with('h') || pod == "h0"), [2..=7, _, 0]);

    for returning in [pods("home", 1, 30), Slice { pending: 29, ..pods("home", 1, 1) }] {
        world.put(pods("home", 0, 0));
        world.expect(1, [0, 100, 0]);
        world.put(returning);
        world.run(60, |_| true);
        world.expect(10, [4, 96, 0]);
    }
}

#[test]
fn a_zone_is_preferred_unless_it_has_too_few_pods() {
    let in_zone = |near: usize, of: usize| {
        let mut slice = pods("home", of, of);
        for (index, endpoint) in slice.endpoints.iter_mut().enumerate() {
            endpoint.zone = Some(if index < near { "zone-1" } else { "zone-2" }.into());
        }
        let (mut world, mut count) = (World::new(Traffic::default(), vec![slice, pods("east", 1, 1)]), 0);
        let served = world.run(10, |pod| {
            count += usize::from(pod[1..].parse::<usize>().unwrap() < near);
            true
        });
        assert_eq!(served, [100, 0, 0]);
        count / 20
    };
    assert_eq!([in_zone(1, 2), in_zone(5, 10)], [100, 100]);
    // Half the callers are here. At 28% of their load, the one pod has 1.4 times the average.
    assert!((25..=31).contains(&in_zone(1, 10)));
}

#[test]
fn other_regions_go_nearest_first_or_as_listed() {
    let with = |regions, east, west| {
        let mut world = World::new(
            Traffic { regions, ..Traffic::default() },
            vec![pods("east", 2, 2), pods("west", 2, 2)],
        );
        world.wires.milliseconds = [('e', east), ('w', west)].into();
        world.run(1, |_| true)
    };
    assert_eq!(with(None, 140, 82), [0, 0, 100]);
    assert_eq!(with(None, 85, 82), [0, 100, 0], "a tie goes by the order of peers");
    assert_eq!(with(places(&["west", "east"]), 10, 200), [0, 0, 100]);
    assert_eq!(with(places(&["home"]), 10, 10), [0, 0, 0]);

    let mut neighbour = pods("west", 1, 1);
    neighbour.endpoints[0].region = Some("home".into());
    World::new(
        Traffic { regions: places(&["east"]), ..Traffic::default() },
        vec![pods("east", 1, 1), neighbour],
    )
    .expect(1, [0, 0, 100]);
}

#[test]
fn the_standbys_are_in_two_clusters() {
    let mut world = World::even(Traffic::default(), 3);
    world.expect(1, [100, 0, 0]);
    assert_eq!(*world.wires.warmed.borrow(), ['e', 'w'].into());
}

#[test]
fn a_split_follows_its_weights_and_their_health() {
    let split = Traffic { split: vec![("home".into(), 70), ("west".into(), 30)], ..Traffic::default() };
    let mut world = World::even(split.clone(), 4);
    world.expect(10, [70, 0, 30]);
    world.run(2, |pod| !pod.starts_with('w'));
    world.run(80, |_| true);
    world.expect(10, [70, 0, 30]);
    world.put(pods("home", 1, 4));
    world.expect(10, [45, 0, 55]);
    world.wires.suspect = ['h', 'w'].into();
    world.expect(1, [0, 100, 0]);

    let mut manual = World::even(Traffic { manual: true, ..split }, 4);
    assert_matches!(manual.run(10, |pod| !pod.starts_with('h')), [0, 0, 27..=33]);
}

#[test]
fn manual_mode_moves_only_by_evacuation() {
    let manual = Traffic { manual: true, regions: places(&["west", "east"]), ..Traffic::default() };
    let mut world = World::even(manual.clone(), 2);
    let mut random = fastrand::Rng::with_seed(1);
    assert_matches!(world.run(5, |_| random.f32() < 0.7), [_, 0, 0]);
    assert_eq!(world.run(1, |pod| !pod.starts_with('h')), [0, 0, 0]);
    world.put(pods("home", 0, 0));
    world.expect(1, [0, 0, 0]);
    let evacuations =
        vec![Evacuation { target: "home".into(), started: world.now.wall, over: Duration::ZERO }];
    world.set_traffic(Traffic { evacuations, ..manual });
    world.expect(1, [0, 0, 100]);
    world.put(pods("west", 0, 0));
    world.expect(1, [0, 0, 0]);
    assert!(!world.mesh.stranded_by("east", &[]).is_empty());
    world.put(pods("home", 1, 1));
    world.expect(1, [100, 0, 0]);
}

#[test]
fn an_evacuation_is_gradual_and_spares_the_last_endpoints() {
    let evacuation =
        Evacuation { target: "home".into(), started: SystemTime::UNIX_EPOCH, over: 100 * SECOND };
    let mut world = World::even(Traffic { evacuations: vec![evacuation.clone()], ..Traffic::default() }, 2);
    [[87, 13, 0], [62, 38, 0], [37, 63, 0], [12, 88, 0], [0, 100, 0]]
        .into_iter()
        .for_each(|shares| world.expect(25, shares));
    assert!(world.mesh.stranded_by("east", &[]).is_empty());

    // A peer can announce its own, and nobody else's.
    let of = |target: &str| Evacuation { target: target.into(), ..evacuation.clone() };
    world.put(Slice { evacuations: vec![of("east"), of("west")], ..pods("east", 2, 2) });
    world.expect(1, [0, 0, 100]);
    assert_eq!(world.mesh.stranded_by("west", &[]), [&service().name].into());
    world.put(pods("west", 0, 2));
    world.expect(1, [100, 0, 0]);
}

#[test]
fn a_host_is_ejected_tried_again_ever_later_and_brought_back_slowly() {
    let (mut world, mut attempts) = (World::new(Traffic::default(), vec![pods("home", 2, 2)]), Vec::new());
    let start = world.now.instant;
    for _ in 0..200 * 100 {
        let seconds = (world.now.instant - start).as_secs();
        world.call(&mut |pod| pod == "h0" || (attempts.push(seconds), false).1).unwrap();
    }
    assert_eq!(attempts, [0, 0, 0, 15, 45, 90]);

    let mut share_of = |seconds| {
        let mut count = 0;
        world.run(seconds, |pod| (count += u32::from(pod == "h1"), true).1);
        count / 2 / seconds
    };
    assert_matches!([share_of(50), share_of(2), share_of(8), share_of(5)], [0, 5..=18, 25..=45, 45..=55]);
}

#[test]
fn a_half_open_host_gets_one_connection_at_a_time() {
    let mut world = World::new(Traffic::default(), vec![pods("home", 2, 2)]);
    world.run(1, |pod| pod == "h0");
    world.pass(15 * SECOND);
    let open = |world: &mut World| {
        let mut search = world.search();
        world.pick(&mut search).unwrap()
    };
    let (pod, trial) = open(&mut world);
    assert_eq!((&*pod, trial.purpose()), ("h1", Purpose::Trial));
    world.balancer.health.connected(&trial, world.now.instant);
    assert!((0..50).all(|_| open(&mut world).0 == "h0"));
    // A server that never speaks passes by not resetting.
    world.pass(11 * SECOND);
    open(&mut world);
    world.pass(11 * SECOND);
    assert_eq!(open(&mut world).0, "h1");
}

#[test]
fn a_host_that_fails_every_other_call_is_an_outlier_among_two_or_ten() {
    for hosts in [2, 10] {
        let (mut world, mut fails) =
            (World::new(Traffic::default(), vec![pods("home", hosts, hosts)]), false);
        world.run(5, |pod| pod != "h1" || std::mem::replace(&mut fails, false) || (fails = true, false).1);
        let news = world.balancer.health.take_news();
        assert!(
            matches!(&news[..], [only] if only.host.contains("pod h1 ") && only.why.contains("less often")),
            "{news:?}"
        );
    }
}

#[test]
fn with_nothing_healthy_the_nearest_is_tried_within_the_retry_budget() {
    let (mut world, mut attempts) = (World::even(Traffic::default(), 3), 0);
    world.run(10, |_| (attempts += 1, false).1);
    assert!((2000..=2000 * 12 / 10 + 100 + 100 + 27).contains(&attempts), "{attempts}");
    world.expect(1, [100, 0, 0]);

    let mut world =
        World::new(Traffic::default(), vec![slice("home", &[("h-old", Draining)]), pods("east", 1, 1)]);
    world.expect(1, [0, 100, 0]);
    world.wires.suspect = ['e'].into();
    world.expect(1, [100, 0, 0]);
    world.put(pods("home", 0, 0));
    world.expect(1, [0, 100, 0]);
}

#[test]
fn overflow_goes_to_another_host_then_waits_then_fails_and_ejects_nobody() {
    let limits = Traffic { max_connections_per_host: Some(2), max_pending: Some(1), ..Traffic::default() };
    let mut world = World::new(limits, vec![pods("home", 2, 2), pods("east", 1, 1)]);
    let mut searches: Vec<_> = (0..9).map(|_| world.search()).collect();
    let picks: Vec<_> = searches[..8].iter_mut().map(|search| world.pick(search)).collect();
    let outcomes: Vec<_> = picks
        .iter()
        .map(|pick| pick.as_ref().map_or_else(|error| &error[..], |(pod, _)| &pod[..1]))
        .collect();
    assert_eq!(outcomes, ["h", "h", "h", "h", "e", "e", "Wait", "QueueFull"]);

    let (freed, ticket) = picks[0].as_ref().unwrap();
    world.balancer.health.release(ticket, world.now.instant);
    assert_eq!(world.pick(&mut searches[8]).unwrap_err(), "QueueFull", "nobody jumps the queue");
    assert_eq!(world.pick(&mut searches[6]).unwrap().0, *freed);
    assert!(!world.balancer.has_queue() && world.balancer.health.take_news().is_empty());
}

#[test]
fn the_less_loaded_of_two_hosts_is_chosen() {
    let (mut world, mut held) =
        (World::new(Traffic::default(), vec![pods("home", 10, 10)]), BTreeMap::<_, u32>::new());
    for _ in 0..10_000 {
        let mut search = world.search();
        *held.entry(world.pick(&mut search).unwrap().0).or_default() += 1;
    }
    assert!(
        held.values().all(|count| count.abs_diff(1000) < 8),
        "at random they would be 30 apart: {held:?}"
    );
}

#[test]
fn affinity_holds_while_its_host_is_healthy() {
    let mut world = World::even(Traffic::default(), 3);
    let prefers = route(&world.mesh).tiers[1]
        .ready(0)
        .map(|member| (member.rank, label(member.target())))
        .next()
        .unwrap();
    let pick = |world: &mut World| {
        let mut search = Search { prefers: Some(prefers.0), ..world.search() };
        world.pick(&mut search).unwrap().0
    };
    assert_eq!(pick(&mut world), prefers.1);
    world.wires.suspect = ['e'].into();
    assert!(pick(&mut world).starts_with('h'));
}

#[test]
fn failback_waits_ramps_and_waits_longer_for_a_region_that_flaps() {
    let mut world = World::even(Traffic::default(), 3);
    world.expect(1, [100, 0, 0]);
    let mut flap = |up_for| {
        world.wires.suspect = ['h'].into();
        world.expect(1, [0, 100, 0]);
        world.wires.suspect.clear();
        let held_down = (0..).take_while(|_| world.run(1, |_| true)[0] == 0).count();
        world.run(14, |_| true);
        assert!((40..=62).contains(&world.run(1, |_| true)[0]));
        world.run(up_for, |_| true);
        world.expect(1, [100, 0, 0]);
        held_down / 5 * 5
    };
    assert_eq!([flap(16), flap(16), flap(1200), flap(16)], [10, 20, 40, 10]);
}

/// Each region serves 200 connections a second, and fails the excess at random. Five nodes, each of which
/// decides for itself, offer 150 and then 320.
#[test]
fn a_surge_settles_instead_of_swinging_between_regions() {
    for seed in 0..4 {
        let mut nodes: Vec<_> = (0..5)
            .map(|_| World::new(Traffic::default(), vec![pods("home", 10, 10), pods("east", 10, 10)]))
            .collect();
        let (mut random, mut recent) = (fastrand::Rng::with_seed(seed), BTreeMap::<String, f32>::new());
        let mut second = |rate: u32| {
            let mut served = [0; 2];
            for _ in 0..rate {
                let gap = SECOND / rate;
                nodes.iter_mut().for_each(|node| node.pass(gap));
                // What each pod has been asked for in about the last second.
                recent.values_mut().for_each(|load| *load *= 1.0 - gap.as_secs_f32());
                let node = &mut nodes[random.usize(..5)];
                (node.now.instant, node.seed) = (node.now.instant - GAP, random.u64(..u64::MAX));
                let outcome = node.call(&mut |pod| {
                    let load = recent.entry(pod.into()).or_default();
                    *load += 1.0;
                    random.f32() * *load < 20.0
                });
                outcome.into_iter().for_each(|pod| served[usize::from(pod.starts_with('e'))] += 1);
            }
            served
        };
        assert!((0..30).map(|_| second(150)).skip(5).all(|[home, _]| home >= 140));
        let surge: Vec<_> = (0..400).map(|_| second(320)).collect();
        let settled = &surge[60..];
        let (least, most) = settled
            .iter()
            .fold((u32::MAX, 0), |(least, most), [home, _]| (least.min(*home), most.max(*home)));
        assert!(least >= 110 && most <= 220, "home served between {least} and {most} a second");
        assert!(surge.iter().all(|[home, _]| *home >= 60), "{:?}", &surge[..60]);
        let failed: u32 = surge.iter().map(|[home, east]| 320 - home - east).sum();
        assert!(failed < 400 * 320 / 100, "{failed} failed");
    }
}

proptest! {
    #[test]
    fn load_sums_to_100_percent(healths in prop::collection::vec(prop_oneof![Just(0.0), 0.0..=100.0_f32], 1..8)) {
        let loads = spill::loads(&healths);
        prop_assert_eq!(loads.iter().sum::<u32>(), if healths.iter().any(|health| *health > 0.0) { 100 } else { 0 });
        prop_assert!(healths.iter().zip(loads).all(|(health, load)| *health > 0.0 || load == 0));
    }

    #[test]
    fn no_call_leaves_the_allowed_regions_or_reaches_an_ejected_host_while_a_healthy_one_is_allowed(
        regions in prop::option::of(prop::sample::subsequence(vec!["east", "west"], 0..=2)),
        weights in prop::option::of([0..3_u32, 0..3, 1..3]),
        evacuated in prop::option::of(prop::sample::select(vec!["home", "east"])),
        phases in prop::collection::vec(([0..40_usize, 0..4, 0..4], any::<u64>(), 0..40_u64), 1..6),
    ) {
        let is_allowed = |pod: &str| pod.starts_with('h') || regions.as_ref().is_none_or(|all| all.iter().any(|region| region[..1] == pod[..1]));
        let mut world = World::new(Traffic {
            regions: regions.as_deref().and_then(places),
            split: ["home", "east", "west"].into_iter().map(Into::into).zip(weights.into_iter().flatten()).collect(),
            evacuations: evacuated.iter().map(|target| Evacuation { target: (*target).into(), started: SystemTime::UNIX_EPOCH, over: 20 * SECOND }).collect(),
            ..Traffic::default()
        }, Vec::new());
        // Worked out from the news alone: when each ejection ends.
        let mut ejected = BTreeMap::new();
        for (ready, dead, pause) in phases {
            let slices: Vec<_> = ["home", "east", "west"].into_iter().zip(ready).map(|(cluster, ready)| pods(cluster, ready, ready + 1)).collect();
            let names = ["h", "e", "w"].into_iter().zip(ready).flat_map(|(cluster, ready)| (0..ready).map(move |n| format!("{cluster}{n}")));
            let allowed: Vec<_> = names.filter(|pod| is_allowed(pod)).collect();
            slices.into_iter().for_each(|slice| world.put(slice));
            world.pass(Duration::from_secs(pause));
            for _ in 0..150 {
                world.pass(GAP);
                let (mut search, now) = (world.search(), world.now.instant);
                let picked = world.pick(&mut search);
                prop_assert_eq!(picked.is_err(), allowed.is_empty());
                let Ok((pod, mut ticket)) = picked else { continue };
                prop_assert!(allowed.contains(&pod));
                let any_healthy = allowed.iter().any(|pod| !ejected.contains_key(pod));
                prop_assert!(!any_healthy || ejected.get(&pod).is_none_or(|until| *until <= now), "{}", pod);

                let served = !crate::spread((&pod, dead)).is_multiple_of(3) && !dead.is_multiple_of(4);
                if served {
                    ejected.remove(&pod);
                }
                world.balancer.health.record(&mut ticket, served, now);
                world.balancer.health.release(&ticket, now);
                for Ejection { host, time, .. } in world.balancer.health.take_news() {
                    ejected.insert(host.split(' ').nth(4).unwrap().to_owned(), now + time);
                }
            }
        }
    }
}

#[test]
fn a_new_caller_waits_a_second_for_its_own_cluster_to_hear_of_it() {
    let mut world = World::even(Traffic::default(), 1);
    let mut search = world.search();
    assert_eq!(world.pick(&mut search).unwrap().0, "h0");
    search.came_too_early(world.now.instant);
    assert_eq!(world.pick(&mut search).unwrap_err(), "Nothing");
    world.pass(SECOND);
    assert_ne!(world.pick(&mut search).unwrap().0, "h0");
}

#[test]
fn a_new_caller_that_has_been_heard_of_fails_over_at_once() {
    let mut world = World::even(Traffic::default(), 1);
    let mut search = world.search();
    world.pick(&mut search).unwrap();
    search.came_too_early(world.now.instant);
    search.start_over();
    assert_eq!(world.pick(&mut search).unwrap().0, "h0");
    assert_ne!(world.pick(&mut search).unwrap().0, "h0");
}

#[test]
fn a_new_caller_waits_for_news_before_it_takes_a_last_resort() {
    let mut world = World::new(Traffic::default(), vec![slice("home", &[("h0", Ready), ("silent", Ready)])]);
    world.wires.suspect.insert('s');
    let mut search = world.search();
    assert_eq!(world.pick(&mut search).unwrap().0, "h0");
    search.came_too_early(world.now.instant);
    assert_eq!(world.pick(&mut search).unwrap_err(), "Nothing");
    world.pass(SECOND);
    assert_eq!(world.pick(&mut search).unwrap().0, "silent");
}
