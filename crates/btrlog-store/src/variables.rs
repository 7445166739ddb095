//! The environment variables that configure a store.

use std::collections::BTreeMap;

/// Has no `Debug`, because it holds secrets.
pub(crate) struct Variables(BTreeMap<String, String>);

impl Variables {
    /// An empty variable counts as unset, which is how shells and CI systems commonly clear one. Line ends go,
    /// which a file of variables from Windows leaves on each. So do blanks around a value.
    pub fn new(variables: impl IntoIterator<Item = (String, String)>) -> Self {
        let trim = |(name, value): (_, String)| (name, value.trim().to_owned());
        Self(variables.into_iter().map(trim).filter(|(_, value)| !value.is_empty()).collect())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn is_true(&self, name: &str) -> bool {
        self.get(name).is_some_and(is_true)
    }

    pub fn starting_with(&self, prefix: &str) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter(move |(name, _)| name.starts_with(prefix)).map(|(name, value)| (&**name, &**value))
    }
}

/// The spellings that `object_store` accepts, so that we never read a switch differently.
pub(crate) fn is_true(value: &str) -> bool {
    ["1", "true", "on", "yes", "y"].iter().any(|spelling| value.eq_ignore_ascii_case(spelling))
}
