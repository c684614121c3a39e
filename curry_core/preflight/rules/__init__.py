"""One file a rule. Every rule in this folder runs; there is no list to keep."""
