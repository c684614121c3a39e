"""Health: statistics go into a record, and a flag is an opinion about them at a threshold."""
