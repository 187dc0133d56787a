"""What is done with files and finished models: check, predict, adapt, monitor and audit."""
