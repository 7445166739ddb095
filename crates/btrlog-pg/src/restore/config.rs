//! Looking into the configuration files of a backup.

use std::fs;
use std::path::Path;

const FILE_SIZE_MAX: usize = 16 << 20;
/// Includes may form a cycle.
const FILES_MAX: u32 = 1000;

/// Whether `postgresql.conf` in `directory` may name a data directory, which would be the old server's.
pub fn may_name_data_directory(directory: &Path) -> bool {
    Search { root: directory, files_left: FILES_MAX }.file(&directory.join("postgresql.conf"))
}

struct Search<'a> {
    root: &'a Path,
    files_left: u32,
}

impl Search<'_> {
    fn file(&mut self, path: &Path) -> bool {
        let Some(files_left) = self.files_left.checked_sub(1) else { return true };
        self.files_left = files_left;
        let Ok(bytes) = btrlog_io::read_small(path, FILE_SIZE_MAX) else { return path.exists() };
        String::from_utf8_lossy(&bytes).lines().any(|line| self.line(line, path.parent().unwrap_or(self.root)))
    }

    fn line(&mut self, line: &str, folder: &Path) -> bool {
        let is_gap = |it: char| it.is_whitespace() || it == '=';
        let Some((name, rest)) = line.trim_start().split_once(is_gap) else { return false };
        let value = rest.trim_start_matches(is_gap).trim_start_matches('\'');
        let path = folder.join(value.split(['\'', '#']).next().unwrap_or_default().trim_end());
        // What lies outside is not from the backup, and may be anything by the time that the server starts.
        let is_outside = || !path.starts_with(self.root) || path.iter().any(|part| part == "..");
        match &*name.to_ascii_lowercase() {
            "data_directory" => true,
            "include" | "include_if_exists" => is_outside() || self.file(&path),
            "include_dir" => {
                is_outside() || fs::read_dir(&path).into_iter().flatten().flatten().any(|it| self.file(&it.path()))
            }
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_setting_is_found_through_includes() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("conf.d")).unwrap();
        fs::write(root.path().join("conf.d/a.conf"), "\tData_Directory='/old'\r\n").unwrap();
        fs::write(root.path().join("base.conf"), "port = 1\n#data_directory = 'ConfigDir'\n").unwrap();
        let cases = [
            ("include 'base.conf' # first\ninclude_if_exists = 'none.conf'", false),
            ("data_directory '/old'", true),
            ("include_dir = 'conf.d'", true),
            ("include 'conf.d/a.conf'", true),
            ("include '/etc/elsewhere.conf'", true),
            ("include '../elsewhere.conf'", true),
        ];
        for (text, expected) in cases {
            fs::write(root.path().join("postgresql.conf"), text).unwrap();
            assert_eq!(may_name_data_directory(root.path()), expected, "{text}");
        }
    }
}
