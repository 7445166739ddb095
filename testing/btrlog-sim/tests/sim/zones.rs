//! Six nodes in three zones, with the client in the first.

use btrlog_proto::format::settings::LogSettings;

use crate::scene::{MOMENT, SECOND, Stage};

fn six_nodes(seeds: u64) -> Stage {
    let settings = LogSettings { replicas: 6, write_quorum: 4, ..LogSettings::default() };
    Stage { settings, zones: ["a", "a", "b", "b", "c", "c"].map(Some).to_vec(), seeds, ..Stage::default() }
}

#[test]
fn any_two_nodes_may_die_relays_and_whole_zones_among_them() {
    for pair in (0..6).flat_map(|first| (0..first).map(move |second| [first, second])) {
        six_nodes(3).play(|mut scene| {
            scene.commit(10);
            pair.into_iter().for_each(|index| scene.world.crash(scene.nodes[index]));
            let began = scene.world.now();
            (0..50).for_each(|_| _ = scene.commit(1));
            assert!(scene.world.now().since(began) < 2 * MOMENT, "without {pair:?}, in simulated time");
            assert_eq!(scene.epoch(), 1);
        });
    }
}

#[test]
fn every_acknowledged_record_survives_a_zone_and_one_more_node() {
    for (zone, extra) in
        (0..3).flat_map(|zone| (0..6).map(move |extra| (zone, extra))).filter(|(zone, extra)| extra / 2 != *zone)
    {
        six_nodes(3).play(|mut scene| {
            let lost = [2 * zone, 2 * zone + 1, extra];
            // The worst case: of the four nodes that have the records, one survives.
            for index in (0..6).filter(|index| !lost.contains(index)).skip(1) {
                scene.world.pause(scene.nodes[index]);
            }
            let end = scene.commit(10);
            scene.world.crash(scene.old);
            lost.into_iter().for_each(|index| scene.world.wipe(scene.nodes[index]));
            (0..6).filter(|index| !lost.contains(index)).for_each(|index| scene.restart(scene.nodes[index]));
            assert_eq!((scene.fence(), scene.count()), (Ok(end), end.0));
        });
    }
}

#[test]
fn relaying_halves_the_bytes_that_cross_zones() {
    let crossing = |relays| {
        let mut sizes = Vec::new();
        let mut stage = Stage { relays, ..six_nodes(7) };
        stage.config.journal_size = 16 << 20;
        stage.play(|mut scene| {
            let before = scene.world.network.cross_zone_size;
            (0..40).for_each(|_| _ = scene.world.commit(scene.writer, 50, 1000));
            scene.world.run_for(SECOND);
            sizes.push(scene.world.network.cross_zone_size - before);
        });
        // The median, since a slow disk write now and then makes a writer send records again.
        sizes.sort_unstable();
        sizes[3] as f64
    };
    let (direct, relayed, appended) = (crossing(false), crossing(true), 2e6);
    println!(
        "bytes across zones per byte appended: {:.2} direct, {:.2} relayed",
        direct / appended,
        relayed / appended
    );
    // What is sent again goes direct. If either zone had no relay, it would be three quarters.
    assert!(direct >= 4.0 * appended && relayed <= 0.65 * direct, "{relayed} of {direct}");
}
