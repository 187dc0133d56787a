"""One module a learner. server/learner.py has their interface."""
