//! Counting what runs go through.

macro_rules! stats {
    ($($field:ident),*) => {
        /// What runs went through, to show that they reach the rare paths.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct Stats {
            $(pub $field: u64,)*
        }

        impl Stats {
            pub fn add(&mut self, other: &Stats) {
                $(self.$field += other.$field;)*
            }

            pub fn fields(&self) -> Vec<(&'static str, u64)> {
                vec![$((stringify!($field), self.$field),)*]
            }
        }
    };
}

stats!(
    seeds,
    events,
    acknowledged,
    read,
    epochs,
    epochs_resumed,
    torn_writes,
    failed_syncs,
    damaged_journals,
    wipes,
    ambiguous_requests,
    busy_replies,
    forced_closes,
    moves,
    passed_on,
    slots,
    mode_changes,
    submitted,
    blobs,
    repeated_writes,
    drills,
    stray_nodes,
    forgotten_logs,
    snapshots,
    mishaps,
    batches,
    seeks,
    partial_reads,
    clock_jumps,
    fenced_trims,
    repacked_uploads,
    lease_reads,
    lease_drops,
    lease_failovers,
    lease_outages
);
