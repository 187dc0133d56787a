"""Tables as people save them: every format becomes text cells, which one set of rules reads."""
