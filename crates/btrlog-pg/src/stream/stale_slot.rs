//! A primary that has become a standby still has the bridge's slot, which would keep its WAL for ever.

use super::admit::check_origin;
use crate::archive::Archive;
use crate::server::Server;
use crate::{Event, Observer, Result, Source};

/// This differs from the bridge's name, since the server may be a primary by now.
const APPLICATION: &str = "btrlog slot";

pub fn drop_stale_slots(archive: &Archive, source: &Source, slot: &str, observe: Observer<'_>) -> Result<()> {
    for mut server in Server::standbys_among(source, APPLICATION) {
        if server.slot_position(slot)?.is_none() {
            continue;
        }
        // Read after the slot, since a promotion makes its reservation first and then a slot.
        let catalog = archive.catalog()?;
        check_origin(archive, &catalog, &server.identify()?)?;
        if catalog.reservation.is_none() && server.show("in_hot_standby")? == "on" {
            server.drop_slot(slot)?;
            observe(Event::Warning(format!("{} is a standby now, so its slot {slot} was dropped", server.host)));
        }
    }
    Ok(())
}
