"""The round: the clients' local steps and the server's weighted average."""
