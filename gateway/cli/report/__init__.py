"""`draftgate report`: what speculation has saved, for the terminal and as a page."""
