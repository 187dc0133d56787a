"""A site's own model as a folder, for a site of the run or a new one."""
