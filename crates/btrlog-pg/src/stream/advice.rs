//! What to change on a primary, so that it keeps the promise.

use std::collections::BTreeSet;

use crate::Result;

/// Whether every commit waits for the standby `name`, under this `synchronous_standby_names`.
pub fn always_waits_for(name: &str, setting: &str) -> bool {
    let (count, list) = match setting.split_once('(').filter(|(head, _)| !head.contains('"')) {
        Some((head, list)) => (head.trim_matches(|it: char| !it.is_ascii_digit()).parse().ok(), list),
        None => (Some(1), setting),
    };
    let list = list.trim_end().trim_end_matches(')');
    let names: Vec<_> = list.split(',').map(|name| name.trim().trim_matches('"')).collect();
    count.is_some_and(|count: usize| count >= names.len())
        && !names.contains(&"*")
        && names.iter().any(|it| it.eq_ignore_ascii_case(name))
}

/// Quotes and case aside.
pub fn is_same_list(one: &str, other: &str) -> bool {
    one.replace('"', "").eq_ignore_ascii_case(&other.replace('"', ""))
}

pub fn of(application: &str, mut show: impl FnMut(&str) -> Result<String>) -> Result<BTreeSet<String>> {
    let mut advice = BTreeSet::new();
    let mut check = |setting: &str, is_wrong: &dyn Fn(&str) -> bool, harm: &str, better: &str| -> Result<()> {
        let value = show(setting)?;
        if is_wrong(&value) {
            let remedy = format!("ALTER SYSTEM SET {setting} = '{better}'; SELECT pg_reload_conf();");
            advice.insert(format!("{setting} is '{value}', so {harm}. Run: {remedy}"));
        }
        Ok(())
    };
    let unsafe_commits = "commits can be acknowledged before the log has them";
    let quoted = format!("\"{application}\"");
    check("synchronous_standby_names", &|value| !always_waits_for(application, value), unsafe_commits, &quoted)?;
    check("synchronous_commit", &|value| matches!(value, "off" | "local"), unsafe_commits, "on")?;
    check("synchronous_commit", &|value| value == "remote_apply", "commits hang: the log applies nothing", "on")?;
    check("max_slot_wal_keep_size", &|value| value == "-1", "WAL can fill the disk while the bridge is down", "20GB")?;
    check("fsync", &|value| value == "off", "after a power cut the server no longer continues the log", "on")?;
    Ok(advice)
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
