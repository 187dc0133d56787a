"""What every part needs from the machine: safe writes, derived randomness and devices."""
