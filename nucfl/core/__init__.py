"""What the other packages are built on: requests, and the federation that answers them."""
