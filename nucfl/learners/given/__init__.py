"""Validating and recalibrating a model that exists, with no training.

`source` opens a finished model, `learner` is the server's half and `site` a site's, and `overlap`
looks for the rows that the model was trained on.
"""
