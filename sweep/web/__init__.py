"""The live pages of `sweep ui`, and the servers behind that command."""
