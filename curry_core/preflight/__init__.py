"""Preflight: facts about a model and its first steps, and the rules that judge them."""
