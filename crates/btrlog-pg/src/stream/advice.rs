//! What to change on a primary, so that it keeps the promise.

use std::fmt;

use crate::Result;
use crate::server::Server;

/// How many standbys a `synchronous_standby_names` waits for, and of which.
pub fn parse_list(setting: &str) -> (Option<usize>, Vec<&str>) {
    let (count, list) = match setting.split_once('(').filter(|(head, _)| !head.contains('"')) {
        Some((head, list)) => (head.trim_matches(|it: char| !it.is_ascii_digit()).parse().ok(), list),
        None => (Some(1), setting),
    };
    let list = list.trim_end().trim_end_matches(')');
    (count, list.split(',').map(|name| name.trim().trim_matches('"')).collect())
}

/// Whether every commit waits for the standby `name`, under this `synchronous_standby_names`.
pub fn always_waits_for(name: &str, setting: &str) -> bool {
    let (count, names) = parse_list(setting);
    count.is_some_and(|count: usize| count >= names.len())
        && !names.contains(&"*")
        && names.iter().any(|it| it.eq_ignore_ascii_case(name))
}

/// Whether commits wait for the same one standby under both settings.
pub fn waits_only_for(own: &str, setting: &str) -> bool {
    matches!((&*parse_list(own).1, parse_list(setting).1.len()), ([name], 1) if always_waits_for(name, setting))
}

#[derive(Debug)]
pub struct Advice {
    setting: &'static str,
    value: String,
    harm: &'static str,
    better: String,
}

#[derive(Debug, Default)]
pub struct Review {
    /// The reasons why commits do not wait for the bridge.
    pub lapses: Vec<Advice>,
    pub risks: Vec<Advice>,
}

impl Advice {
    pub fn remedy(&self) -> String {
        format!("ALTER SYSTEM SET {} = '{}'; SELECT pg_reload_conf();", self.setting, self.better)
    }
}

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is '{}', so {}. Run: {}", self.setting, self.value, self.harm, self.remedy())
    }
}

impl Review {
    pub fn of(server: &mut Server, bridge: &str) -> Result<Review> {
        let mut check = |setting, is_wrong: &dyn Fn(&str) -> bool, harm, better: &str| -> Result<Option<Advice>> {
            let value = server.show(setting).map_err(|error| error.about(&server.host))?;
            Ok(is_wrong(&value).then(|| Advice { setting, value, harm, better: better.into() }))
        };
        let unsafe_commits = "commits can be acknowledged before the log has them";
        let quoted = format!("\"{bridge}\"");
        let lapses = [
            check("synchronous_standby_names", &|value| !always_waits_for(bridge, value), unsafe_commits, &quoted)?,
            check("synchronous_commit", &|value| matches!(value, "off" | "local"), unsafe_commits, "on")?,
        ];
        let risks = [
            check(
                "max_slot_wal_keep_size",
                &|value| value == "-1",
                "WAL can fill the disk while the bridge is down",
                "20GB",
            )?,
            check("fsync", &|value| value == "off", "after a power cut the server no longer continues the log", "on")?,
        ];
        Ok(Review { lapses: lapses.into_iter().flatten().collect(), risks: risks.into_iter().flatten().collect() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_list_with_no_alternative_waits_for_the_log() {
        for setting in ["btrlog", "\"BtrLog\"", "FIRST 1 (btrlog)", "any 2(a, \"btrlog\" ) ", "2 (btrlog,b)"] {
            assert!(always_waits_for("btrlog", setting), "{setting}");
        }
        for setting in ["", "*", "other", "btrlog2", "btrlog, b", "ANY 1 (btrlog, b)", "FIRST 2 (btrlog, *)"] {
            assert!(!always_waits_for("btrlog", setting), "{setting}");
        }
    }
}
