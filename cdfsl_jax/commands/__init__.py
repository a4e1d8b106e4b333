"""The subcommands of `cdfsl`, one in each module."""
