"""Where the apps run: inline, on Ray, under `flwr run`, or as a real federation."""
