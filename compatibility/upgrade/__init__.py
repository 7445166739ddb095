"""The upgrade drill. `compatibility/check-upgrade --help` describes it."""
