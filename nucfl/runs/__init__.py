"""The run folder: history, checkpoint and the finished model."""
