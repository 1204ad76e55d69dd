"""Which rows are held out, and which client has each of the others."""
