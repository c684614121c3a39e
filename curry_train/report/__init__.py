"""Reporters render findings; they judge nothing."""
