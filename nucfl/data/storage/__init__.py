"""Where rows are kept: in memory, or on the disk to be read a batch at a time."""
