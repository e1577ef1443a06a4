"""`draftgate status`: the dashboard for a terminal, or what engines show by themselves."""
