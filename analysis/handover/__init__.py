"""A trained model in use: loading it, scoring files, new clients, and export."""
