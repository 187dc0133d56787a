"""The server's side: the sites that take part, adding their answers, and the steps of a run."""
