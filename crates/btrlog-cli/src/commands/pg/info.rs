//! `pg info`.

use btrlog_pg::{Backup, End, Pin, Standby, Timeline};
use serde_json::{Value, json};

use crate::failure::Result;
use crate::options::Global;
use crate::{output, units};

pub fn of_backup(backup: &Backup) -> Value {
    let Backup { id, timeline, start, end, finished_at, size, .. } = backup;
    json!({"backup": id, "timeline": timeline, "start": start, "end": end, "finished_at": finished_at.to_string(), "bytes": size, "uploaded_bytes": backup.uploaded(), "from_standby": backup.is_from_standby()})
}

fn of_pin(pin: &Pin) -> Value {
    let kind = if pin.is_of_backup() { "backup" } else { "restore" };
    json!({"kind": kind, "backup": pin.backup, "expires_at": pin.expires_at.to_string()})
}

fn show_end(end: &End) -> String {
    format!("{}{}", end.position, if end.is_certain { "" } else { " or later" })
}

pub fn run(global: &Global, name: &str) -> Result<()> {
    let archive = super::archive(global, name)?;
    let catalog = archive.catalog()?;
    let with_end = |timeline| Ok((timeline, archive.end_of(timeline)?));
    let timelines: Vec<(&Timeline, End)> = catalog.timelines.iter().map(with_end).collect::<Result<_>>()?;
    let system = &catalog.system;
    let reserved = catalog.reservation.as_ref().map(|it| it.timeline);
    let standbys = archive.standbys(&catalog)?;
    let seen_at = |it: &Standby| humantime::format_rfc3339_seconds(it.seen_at).to_string();
    if global.json {
        let of_standby = |it: &Standby| json!({"consumer": it.name, "timeline": it.timeline, "position": it.position, "seen_at": seen_at(it)});
        let of_timeline = |(it, end): &(&Timeline, End)| json!({"timeline": it.id, "start": it.start, "end": end.position, "complete": end.is_certain, "started_at": it.started_at.to_string()});
        return output::line(json!({
            "name": name,
            "system_id": system.id,
            "major_version": system.major_version,
            "timelines": timelines.iter().map(of_timeline).collect::<Vec<_>>(),
            "backups": catalog.backups.iter().map(of_backup).collect::<Vec<_>>(),
            "standbys": standbys.iter().map(of_standby).collect::<Vec<_>>(),
            "pins": catalog.pins.iter().map(of_pin).collect::<Vec<_>>(),
            "reserved_timeline": reserved,
        }));
    }
    output::line(output::printable(&format!("PostgreSQL {}, system {}", system.major_version, system.id)))?;
    if let Some(timeline) = reserved {
        output::line(format_args!(
            "a restore or a promotion has reserved timeline {timeline}, whose server has not been streamed yet"
        ))?;
    }
    for pin in &catalog.pins {
        let user = match pin.backup {
            Some(backup) if !pin.is_of_backup() => format!("a restore of backup {backup}"),
            _ => format!("backup {}, which has not finished,", pin.id),
        };
        output::line(format_args!("{user} keeps what it needs until {}, or while it runs", pin.expires_at))?;
    }
    let mut rows = vec![["timeline", "from", "to", "started"].map(String::from)];
    rows.extend(
        timelines
            .iter()
            .map(|(it, end)| [it.id.to_string(), it.start.to_string(), show_end(end), it.started_at.to_string()]),
    );
    output::line("").and_then(|()| output::table(&rows)).and_then(|()| output::line(""))?;
    if !standbys.is_empty() {
        let mut rows = vec![["standby", "timeline", "needs from", "seen"].map(String::from)];
        rows.extend(
            standbys.iter().map(|it| [it.name.clone(), it.timeline.to_string(), it.position.to_string(), seen_at(it)]),
        );
        output::table(&rows).and_then(|()| output::line(""))?;
    }
    if catalog.backups.is_empty() {
        return output::line("no backup, so nothing can be restored yet: run `btrlog pg backup`");
    }
    let mut rows = vec![["backup", "timeline", "up to", "size", "uploaded", "finished", ""].map(String::from)];
    rows.extend(catalog.backups.iter().map(|it| {
        let note = if catalog.leads_to(it, catalog.current()) { "" } else { "on an abandoned branch" };
        let size = units::show_size(it.size);
        let uploaded = it.uploaded().map_or("all".into(), units::show_size);
        let time = it.finished_at.to_string();
        [it.id.to_string(), it.timeline.to_string(), it.end.to_string(), size, uploaded, time, note.into()]
    }));
    output::table(&rows)
}
