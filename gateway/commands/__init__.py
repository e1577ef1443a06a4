"""One module for each `draftgate` command."""
