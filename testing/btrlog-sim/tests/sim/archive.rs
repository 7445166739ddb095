//! What reaches the store, when, and at what cost.

use btrlog_proto::admin::{DeleteLog, Verify};
use btrlog_proto::format::keys;
use btrlog_proto::format::settings::Mode;
use btrlog_proto::tidy::Tidy;
use btrlog_proto::{Epoch, Lsn, Nonce};

use crate::scene::{MOMENT, SECOND, Stage, is_append, play};

#[test]
fn a_segment_costs_one_upload_and_a_check_by_each_holder_when_nothing_fails() {
    Stage::segments_of(10 * 108).play(|mut scene| {
        let requests = scene.world.store.requests;
        (0..100).for_each(|_| _ = scene.commit(5));
        scene.world.run_for(60 * SECOND);
        // The members and the writer read the manifest, and all but the uploader list the segment.
        assert_eq!(scene.world.store.creates, 50);
        assert!(scene.world.store.requests - requests <= 50 * 8);
        scene.commit(25);
        scene.world.close(scene.writer);
        scene.world.expect("it has closed", |world| world.writer(scene.writer).is_finished());
        assert_eq!(scene.world.store.creates, 53);
    });
}

#[test]
fn a_slow_upload_is_not_repeated_by_the_other_members() {
    Stage::segments_of(10 * 108).play(|mut scene| {
        scene.world.store.upload_latency = 10 * SECOND;
        scene.commit(10);
        scene.world.run_for(60 * SECOND);
        assert_eq!((scene.floor(scene.nodes[0]), scene.world.store.creates), (Lsn(10), 1));
    });
}

#[test]
fn a_restored_older_manifest_makes_no_node_drop_its_records() {
    play(|mut scene| {
        let key = keys::manifest(&scene.log.name);
        let older = scene.world.store.documents[&key].clone();
        scene.writer = scene.world.take_over(scene.old, &scene.log);
        let end = scene.commit(5);
        scene.world.crash(scene.old);
        let newest = scene.world.store.documents.insert(key.clone(), older).unwrap();
        scene.world.run_for(60 * SECOND);
        scene.world.store.documents.insert(key, newest);
        assert_eq!((scene.fence(), scene.count()), (Ok(end), 5));
    });
}

#[test]
fn a_failure_that_leaves_no_margin_makes_one_survivor_flush() {
    play(|mut scene| {
        let ([a, b, c], end) = (scene.abc(), scene.commit(5));
        scene.world.run_for(5 * SECOND);
        assert_eq!(scene.world.store.creates, 0);
        scene.world.crash(a);
        scene.world.run_for(4 * SECOND);
        assert_eq!((scene.floor(b), scene.floor(c), scene.world.store.creates), (end, end, 1));
        // It is a level, not an edge: later records do not wait for their segment either.
        let end = scene.commit(5);
        scene.world.run_for(3 * SECOND);
        assert_eq!((scene.floor(b), scene.floor(c)), (end, end));
    });
}

#[test]
fn an_idle_log_is_archived_by_age() {
    Stage { seeds: 2, ..Stage::default() }.play(|mut scene| {
        let (end, age) = (scene.commit(5), scene.world.config.node.flush_age);
        scene.world.run_for(age - SECOND);
        assert_eq!(scene.world.store.creates, 0);
        scene.world.run_for(30 * SECOND);
        assert_eq!((scene.abc().map(|node| scene.floor(node)), scene.world.store.creates), ([end; 3], 1));
    });
}

#[test]
fn a_segment_that_no_node_holds_whole_is_archived_in_pieces() {
    let mut stage = Stage::segments_of(12 * 108);
    // A writer that keeps nothing cannot fill the holes.
    stage.config.client.tail_size = 0;
    stage.play(|mut scene| {
        for missing in scene.abc() {
            scene.world.network.filter = Some(Box::new(move |_, to, body| to == missing && is_append(body)));
            scene.commit(4);

            scene.world.run_for(SECOND / 2);
        }
        scene.world.network.filter = None;
        scene.commit(12);
        scene.world.run_for(60 * SECOND);
        assert_eq!(scene.abc().map(|node| scene.floor(node)), [Lsn(24); 3]);
        assert!(scene.world.store.objects.len() > 2, "the first segment had holes everywhere");
    });
}

#[test]
fn the_manifest_and_the_objects_stay_few_after_100_000_opens() {
    Stage { seeds: 1, ..Stage::default() }.play(|mut scene| {
        // The checker's look at the whole store on every swap would take too long. The final scan makes up for it.
        scene.world.distrust_store();
        let (key, mut size_max) = (keys::manifest(&scene.log.name), 0);
        for count in 1..=100_000 {
            scene.commit(1);
            // Every tenth writer vanishes before its watermark is out, which leaves a tail.
            if count % 10 != 0 {
                scene.world.close(scene.writer);
                scene.world.expect("it has closed", |world| world.writer(scene.writer).is_finished());
            }
            scene.world.abandon(scene.writer);
            scene.writer = scene.world.take_over(scene.old, &scene.log);
            size_max = size_max.max(scene.world.store.documents[&key].len());
        }
        scene.world.run_for(30 * SECOND);
        let (size, objects) = (scene.world.store.documents[&key].len(), scene.world.store.objects.len());
        println!("the manifest has {size} bytes, and had {size_max} at most; there are {objects} objects");
        assert!(size < 2048 && size_max < 16 << 10 && objects < 60);
        assert_eq!(scene.count(), 100_000);
    });
}

#[test]
fn orphans_are_collected() {
    Stage::segments_of(1024).play(|mut scene| {
        scene.commit(30);
        scene.world.run_for(SECOND);
        let (key, object) =
            scene.world.store.objects.first_key_value().map(|(key, object)| (key.clone(), object.clone())).unwrap();
        let (lost_tail, foreign) = (scene.log.tail(Epoch(1), Nonce(1)), keys::folder(&scene.log.name) + "notes.txt");
        scene.world.store.objects.extend([(lost_tail.clone(), object.clone()), (foreign.clone(), object.clone())]);
        let tidy = |scene: &mut crate::scene::Scene| {
            scene.world.finish(scene.new, Tidy::new(scene.log.name.clone())).unwrap().removed
        };
        assert_eq!(tidy(&mut scene), 0, "a swap may still name that tail");
        scene.fence().unwrap();
        assert_eq!(tidy(&mut scene), 1);

        // An upload lands long after its log was deleted and created again.
        scene.world.finish(scene.new, DeleteLog::new(scene.log.clone())).unwrap();
        scene.world.run_for(MOMENT);
        scene.log = scene.world.create(scene.new, "log", Default::default());
        scene.world.store.objects.insert(key, object);
        assert_eq!(tidy(&mut scene), 1);
        assert!(scene.world.store.objects.keys().eq([&foreign]));
    });
}

#[test]
fn tidying_removes_the_first_blob_of_a_link_that_was_uploaded_twice() {
    let mut stage = Stage::default();
    (stage.settings.mode, stage.config.client.inline_size) = (Mode::Chain, 10);
    stage.play(|mut scene| {
        scene.commit(1);
        let link = scene.world.manifest(&scene.log.name).links[0].clone();
        let (first, named) = (scene.log.blob(0, link.id), scene.log.blob_of(&link).unwrap());
        let objects = &mut scene.world.store.objects;
        objects.insert(first, objects[&named].clone());
        scene.world.finish(scene.new, Tidy::new(scene.log.name.clone())).unwrap();
        assert!(scene.world.store.objects.keys().eq([&named]));
    });
}

#[test]
fn verify_names_each_bad_range() {
    Stage::segments_of(10 * 108).play(|mut scene| {
        scene.commit(55);
        scene.world.run_for(SECOND);
        let verified = scene.world.finish(scene.new, Verify::new(scene.log.clone())).unwrap();
        assert_eq!((verified.lsns, verified.objects, verified.problem_count), (Lsn(1)..Lsn(56), 5, 0));

        scene.world.distrust_store();
        let objects = &mut scene.world.store.objects;
        let keys: Vec<_> = objects.keys().cloned().collect();
        objects.insert(keys[1].clone(), objects[&keys[0]].clone());
        objects.remove(&keys[3]);
        let verified = scene.world.finish(scene.new, Verify::new(scene.log.clone())).unwrap();
        let ranges: Vec<_> = verified.problems.into_iter().map(|(lsns, _)| lsns).collect();
        assert_eq!(ranges, [Lsn(11)..Lsn(21), Lsn(31)..Lsn(41)]);
    });
}
