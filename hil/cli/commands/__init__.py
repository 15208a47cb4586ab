"""The subcommands of `hil`."""
