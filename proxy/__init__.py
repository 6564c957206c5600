"""The recording proxy. `seamtap.proxy.server` runs it alone, and `seamtap.proxy.embedded` inside a program."""
