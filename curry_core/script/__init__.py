"""What runs inside a script's own process under `curry check` and `curry watch`."""
