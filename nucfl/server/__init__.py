"""The ServerApp: rounds, quorum, evaluation and post-hoc fitting."""
