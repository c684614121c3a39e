"""Handoffs: a tensor is three facts, and a crash starts where they left what was meant."""
