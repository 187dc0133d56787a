"""Reading a site's files, agreeing on one schema, and splitting data for a simulation."""
