"""Whether a site's file is usable, and what would leave the site, with no network."""
