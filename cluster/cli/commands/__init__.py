"""The subcommands and their options. Importing these modules imports nothing heavy."""
