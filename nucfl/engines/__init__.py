"""Where the apps run: inline, on Ray or under `flwr run`, and the launcher of every run."""
