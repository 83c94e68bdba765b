"""What safeserve tells people and programs while it runs a server."""
