"""jaxtyping annotations as checked signatures."""
