"""`draftgate train`: from captured traffic to a drafter that is on trial."""
