"""How each known agent is started: one TOML file each, with the keys of `spec.Recipe`."""
