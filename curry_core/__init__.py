"""The part of curry that judges. It imports no framework."""
