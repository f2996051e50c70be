"""One module for each subcommand of `accel`, named after it."""
