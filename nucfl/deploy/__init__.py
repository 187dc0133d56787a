"""A real federation: kits, the server's link and a site's node, over Flower's gRPC Fleet API."""
