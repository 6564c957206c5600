"""The parts of `publish` and `check`. `seamtap.analyze.audit` puts them together."""
