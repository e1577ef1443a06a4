"""`draftgate init`: writes the commented policy file that a pool starts from."""
