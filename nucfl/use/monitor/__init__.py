"""Whether a finished model has stopped being right, judged on new rows."""
